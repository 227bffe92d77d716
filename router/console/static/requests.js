// Shows where a request ran, why, and where its time went.

import { bar, byId, definitions, element, formatTime, updateList } from "./dom.js";

const PHASES = ["queue", "prefill", "transfer", "decode"];
const PLANS = {
  remote: "A prefill node computed the prompt, and handed its KV over.",
  local: "The decode node computed the prompt.",
  peer: "The decode node fetched a cached prefix from another node.",
  store: "The decode node fetched a cached prefix from the KV store.",
};
const REASONS = {
  cheapest: "This placement added the least latency.",
  keeps_slo: "A cheaper placement would have missed an SLO.",
  nearest_to_slo: "Every placement would have missed an SLO, and this one by the least.",
  spares_pool: "The cheapest placement was in the fuller pool.",
  idle_prefill_node: "The decode pool was full, and a prefill node was idle.",
  asked_local: "The request or the router's settings asked for it.",
  asked_remote: "The request or the router's settings asked for it.",
};
const CAUSES = { loss: "was lost", drain: "was draining", role: "joined the prefill pool" };
const CLIENT_LEFT = 499;

export function showRequests(requests) {
  byId("no-requests").hidden = requests.length > 0;
  updateList(byId("request-list"), requests, {
    key: (request) => request.arrival,
    create: () => element("details.request", element("summary"), element("div")),
    update(details, request) {
      const [summary, body] = details.children;
      const time = new Date(1000 * request.arrived_at).toLocaleTimeString([], { hour12: false });
      summary.replaceChildren(
        element("span.muted", time),
        element("span.route", route(request)),
        timeline(request),
        element("span.duration", formatTime(request.ms)),
        outcome(request),
      );
      body.replaceChildren(definitions([...placement(request), ...identity(request)]));
    },
  });
}

// This is what the chat box shows beside a reply.
export function describeRequest(request) {
  return [timeline(request), definitions(placement(request))];
}

function route(request) {
  const nodes = [request.prefill, request.decode].filter(Boolean).join(" → ") || request.route;
  return nodes + request.failovers.map((failover) => ` ⇢ ${failover.to ?? "…"}`).join("");
}

function outcome(request) {
  if (!request.has_ended) return element("span.badge", "running");
  if (request.status === CLIENT_LEFT) return element("span.badge", "client left");
  if (request.status !== 200) return element("span.badge.bad", request.outcome ?? `status ${request.status}`);
  if (request.outcome === "missed") return element("span.badge.bad", "missed SLO");
  return element("span.badge.good", request.failovers.length ? "failed over" : "done");
}

function phases(request) {
  if (request.queue_ms === undefined) return "";
  return PHASES.map((phase) => `${phase} ${formatTime(request[`${phase}_ms`])}`).join(", ");
}

function timeline(request) {
  const total = Math.max(request.ms, 1);
  // A node reports the first three phases with the first token.
  const made = bar(phases(request) || "No token has come.", PHASES.map((phase) => [phase, (request[`${phase}_ms`] ?? 0) / total]));
  for (const failover of request.failovers) {
    const mark = element("span.failover");
    mark.style.left = `${(100 * failover.at_ms) / total}%`;
    made.append(mark);
  }
  return made;
}

function placement(request) {
  const ttft = request.queue_ms + request.prefill_ms + request.transfer_ms;
  const predicted = request.predicted_ttft_ms === undefined ? "" : `predicted ${formatTime(request.predicted_ttft_ms)}`;
  const tokens = `${request.prompt_tokens} in the prompt (${request.cached_tokens} cached), ${request.completion_tokens} out`;
  return [
    ["Timeline", phases(request)],
    ["Nodes", request.decode && route(request)],
    ["Placement", PLANS[request.plan]],
    ["Reason", REASONS[request.why] ?? request.why],
    ...request.failovers.map((failover) => ["Failover", describeFailover(failover)]),
    ["TTFT", [!Number.isNaN(ttft) && formatTime(ttft), predicted].filter(Boolean).join(", ")],
    ["Tokens", request.prompt_tokens && tokens],
    ["Error", request.error],
  ];
}

function describeFailover(failover) {
  const sequel = failover.to ? `The stream went on at ${failover.to}.` : "The stream had no node yet.";
  return `After ${formatTime(failover.at_ms)}, ${failover.from} ${CAUSES[failover.cause]}. ${sequel}`;
}

function identity(request) {
  return [
    ["Model", [request.model, request.version].filter(Boolean).join("@")],
    ["Route", request.route],
    ["Key", request.key],
    ["Id", request.id],
  ];
}
