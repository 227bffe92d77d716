// The chat box. It is an ordinary client of the API, and finds each reply's timeline by the request's id.

import { call } from "./api.js";
import { byId, element, updateList } from "./dom.js";
import { describeRequest } from "./requests.js";

let models = [];
let messages = [];
let abortController = null;
// This maps a request's id to the element beside its reply, until that request has been seen to end.
const timelines = new Map();

export function startChat(refresh) {
  byId("chat-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (abortController) return;
    await send(byId("message").value);
    refresh();
  });
  byId("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    byId("chat-form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => abortController?.abort());
  byId("new-chat").addEventListener("click", () => {
    abortController?.abort();
    messages = [];
    timelines.clear();
    byId("transcript").replaceChildren();
    byId("message").focus();
  });
}

export function updateChat(state) {
  models = state.models.filter((model) => model.can_generate);
  byId("chat").hidden = models.length === 0;
  updateList(byId("model"), models.map((model) => model.title), {
    key: (title) => title,
    create: (title) => new Option(title, title),
    update() {},
  });
  for (const request of state.requests) {
    keepingScrolled(() => timelines.get(request.id)?.replaceChildren(...describeRequest(request)));
    if (request.has_ended) timelines.delete(request.id);
  }
}

async function send(text) {
  const conversation = messages;
  const question = { role: "user", content: text };
  const id = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(16)}`;
  const reasoning = element("div.reasoning");
  const answer = element("div.answer");
  const reply = element("div.reply", reasoning, answer);
  timelines.set(id, element("div.reply-timeline"));
  byId("transcript").append(element("div.question", text), element("div.turn", reply, timelines.get(id)));
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
  byId("message").value = "";
  setBusy(new AbortController());
  try {
    for await (const choice of streamChoices([...conversation, question], id)) {
      keepingScrolled(() => {
        reasoning.append(choice.delta?.reasoning ?? "");
        answer.append(choice.delta?.content ?? choice.text ?? "");
      });
    }
  } catch (error) {
    if (error.name !== "AbortError") reply.append(element("div.error", error.message));
  }
  setBusy(null);
  if (answer.textContent) conversation.push(question, { role: "assistant", content: answer.textContent });
}

function setBusy(controller) {
  abortController = controller;
  // Otherwise the keyboard's focus would be lost with the button that is hidden.
  if (["send", "stop"].includes(document.activeElement.id)) byId("message").focus();
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("transcript").ariaBusy = String(Boolean(controller));
}

// The transcript follows a growing reply, unless the user has scrolled up.
function keepingScrolled(change) {
  const transcript = byId("transcript");
  const isAtEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (isAtEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function* streamChoices(conversation, id) {
  const model = byId("model").value;
  const placement = byId("placement").value;
  const isChat = models.find((each) => each.title === model)?.has_chat_template;
  const input = isChat ? { messages: conversation } : { prompt: conversation.at(-1).content };
  const response = await call(isChat ? "v1/chat/completions" : "v1/completions", {
    method: "POST",
    headers: { "content-type": "application/json", "x-request-id": id, ...(placement && { "x-baton-placement": placement }) },
    body: JSON.stringify({ model, ...input, max_tokens: byId("max-tokens").valueAsNumber, stream: true }),
    signal: abortController.signal,
  });
  for await (const line of readLines(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield* chunk.choices;
  }
  throw new Error("The connection closed before the reply had ended.");
}

async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
