// Polls the router, and passes its state to each part of the page.

import { getJson } from "./api.js";
import { startChat, updateChat } from "./chat.js";
import { byId } from "./dom.js";
import { showPools } from "./pools.js";
import { showRequests } from "./requests.js";

const POLL_MS = 1000;

let shownState = null;
let isPaused = false;
let pollNow = () => {};

async function refresh() {
  const state = await getJson("console/state", "an operator's API key");
  updateChat(state);
  if (isPaused) return;
  shownState = state;
  byId("cluster").textContent = state.cluster === "baton" ? "" : state.cluster;
  showPools(state);
  showRequests(state.requests);
}

byId("pause").addEventListener("click", () => {
  isPaused = !isPaused;
  byId("pause").ariaPressed = String(isPaused);
});
byId("filter").addEventListener("input", () => showPools(shownState));
startChat(() => pollNow());

for (;;) {
  try {
    if (!document.hidden) await refresh();
    byId("connection").textContent = "";
  } catch (error) {
    byId("connection").textContent = `The router does not answer, so this is out of date. (${error.message})`;
  }
  await new Promise((resolve) => {
    pollNow = resolve;
    setTimeout(resolve, POLL_MS);
  });
}
