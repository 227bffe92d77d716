// Builds the page's elements. Strings only ever become text nodes, so nothing that a user wrote can become markup.

export const byId = (id) => document.getElementById(id);

// The name may have classes, as in "div.card.wide". Children that are false, null or undefined are left out.
export function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child !== false && child != null));
  return made;
}

// Gives `parent` one child for each item. A child is kept for as long as its key is there, and with it the focus,
// the scroll position and whether it is open. `update` is called only for an item that has changed.
export function updateList(parent, items, { key, create, update }) {
  const keys = new Set(items.map(key));
  const children = new Map();
  for (const child of [...parent.children]) {
    if (keys.has(child.dataset.key)) children.set(child.dataset.key, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const child = children.get(key(item)) ?? create(item);
    child.dataset.key = key(item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    const state = JSON.stringify(item);
    if (child.shownState !== state) update(child, item);
    child.shownState = state;
  });
}

// Each part is a class and a share of the width.
export function bar(label, parts) {
  const made = element("span.bar");
  made.role = "img";
  made.ariaLabel = label;
  for (const [kind, share] of parts.filter(([, share]) => share > 0)) {
    const part = element(`span.${kind}`);
    part.style.width = `${100 * share}%`;
    made.append(part);
  }
  return made;
}

export function definitions(pairs) {
  const shown = pairs.filter(([, value]) => value);
  return element("dl", shown.flatMap(([term, value]) => [element("dt", term), element("dd", value)]));
}

export const formatPercent = (share) => `${Math.round(100 * share)}%`;

export function formatTime(milliseconds) {
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(milliseconds < 10000 ? 2 : 0)} s`;
  return `${Math.round(milliseconds)} ms`;
}

export function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${value.toFixed(power && value < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
