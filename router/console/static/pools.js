// Shows each model's latencies against its SLO, and the nodes of its pools.

import { bar, byId, element, formatBytes, formatPercent, formatTime, updateList } from "./dom.js";

const ROLES = ["encode", "prefill", "decode"];
// With fewer nodes than this, all of them are in sight, so there is nothing to find.
const NODES_FOR_FILTER = 12;

export function showPools(state) {
  const numNodes = state.models.reduce((sum, model) => sum + model.nodes.length, 0);
  const filter = byId("filter").value.trim().toLowerCase();
  byId("filter-label").hidden = numNodes < NODES_FOR_FILTER && !filter;
  byId("no-models").hidden = state.models.length > 0;
  const models = state.models.map((model) => ({ ...model, filter, windowSeconds: state.window_seconds }));
  updateList(byId("models"), models, {
    key: (model) => model.title,
    create: () => element("article.card.model", element("h3"), element("div.figures"), element("div.model-pools")),
    update: showModel,
  });
}

function showModel(card, model) {
  const [heading, figures, pools] = card.children;
  heading.replaceChildren(model.title, " ", badge(model.is_ready ? "ready" : "no decode node", model.is_ready));
  const hasSlo = model.slo_ttft_ms || model.slo_tpot_ms;
  const attainment = model.attainment === null ? "no requests" : `${formatPercent(model.attainment)} ${hasSlo ? "met the SLO" : "served"}`;
  figures.replaceChildren(
    figure("Goodput", `${model.goodput.toFixed(2)} /s`, `${attainment} in ${model.windowSeconds} s`),
    latency("TTFT", model.ttft_ms, model.slo_ttft_ms, model.slo_ttft_ms_per_1k_tokens),
    latency("TPOT", model.tpot_ms, model.slo_tpot_ms),
  );
  const byRole = ROLES.map((role) => ({ role, filter: model.filter, nodes: model.nodes.filter((node) => node.role === role) }));
  updateList(pools, byRole.filter((pool) => pool.nodes.length), { key: (pool) => pool.role, create: createPool, update: showPool });
}

const badge = (text, isGood) => element(`span.badge.${isGood ? "good" : "bad"}`, text);

function figure(name, value, note, gauge) {
  return element("div.figure", element("span.muted", name), element("strong", value), gauge, element("span.muted", note));
}

function latency(name, percentiles, limit, limitPer1kTokens) {
  const allowance = limitPer1kTokens ? ` + ${formatTime(limitPer1kTokens)} per 1k tokens` : "";
  const slo = limit ? `SLO ${formatTime(limit)}${allowance}` : "no SLO";
  if (!percentiles) return figure(`${name}, median`, "–", slo);
  const share = percentiles.p90 / limit;
  // The limit of a long prompt is higher, so being above the base limit is no miss.
  const kind = share > 1 && !limitPer1kTokens ? "over" : "within";
  const gauge = limit && bar(`The 90th percentile is ${formatPercent(share)} of the SLO.`, [[kind, Math.min(share, 1)]]);
  return figure(`${name}, median`, formatTime(percentiles.p50), `p90 ${formatTime(percentiles.p90)}, ${slo}`, gauge);
}

function createPool(pool) {
  const list = element("ul.nodes");
  list.tabIndex = 0; // A long list scrolls, also by the keyboard.
  list.ariaLabel = `The ${pool.role} nodes`;
  return element(`section.pool.${pool.role}`, element("h4"), list);
}

function showPool(section, { role, filter, nodes }) {
  const [heading, list] = section.children;
  const numReady = nodes.filter((node) => node.state === "ready").length;
  const total = (field) => nodes.reduce((sum, node) => sum + (node.state === "unreachable" ? 0 : node[field]), 0);
  const load = nodes.length >= NODES_FOR_FILTER ? `, ${total("running")} running, ${total("waiting")} waiting` : "";
  heading.replaceChildren(`${role} pool `, element("span.muted", `${numReady} of ${nodes.length} ready${load}`));
  const shown = nodes.filter((node) => `${node.id} ${node.state}`.toLowerCase().includes(filter));
  // The nodes that need attention come first.
  shown.sort((a, b) => (a.state === "ready") - (b.state === "ready") || a.id.localeCompare(b.id, "en", { numeric: true }));
  updateList(list, shown, { key: (node) => node.start_id, create: () => element("li.node"), update: showNode });
}

function showNode(item, node) {
  const held = node.blocks_held / (node.blocks_total || 1);
  const cached = node.blocks_cached / (node.blocks_total || 1);
  const cache = `KV ${formatPercent(held)} in use, ${formatPercent(cached)} cached`;
  const failures = node.kv_fetch_failures ? `, ${node.kv_fetch_failures} failed` : "";
  const transfers = `${formatBytes(node.kv_bytes_sent)} sent, ${formatBytes(node.kv_bytes_received)} received${failures}`;
  const title = element("div.node-title", element("strong", node.id), badge(node.state, node.state === "ready"));
  if (node.state === "unreachable" || node.reason) {
    item.replaceChildren(title, element("div.muted", node.reason ?? "It does not answer, and gets no requests."));
    return;
  }
  item.replaceChildren(
    title,
    element("div", `${node.running} running, ${node.waiting} waiting`),
    bar(cache, [["held", held], ["cached", cached]]),
    element("div.muted", cache),
    element("div.muted", transfers),
  );
}
