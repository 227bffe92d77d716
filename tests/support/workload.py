"""Requests of every kind, each with the output that an engine gives when nothing fails."""

from baton import SamplingParams
from tests.support.results import chosen
from tests.support.templates import TOOLS

_WORD = {"type": "string", "minLength": 20, "maxLength": 30}
_SCHEMA = {"type": "object", "properties": {"a": _WORD, "b": {"type": "boolean"}}, "required": ["a", "b"]}


def request_kinds():
    """Returns functions that each take a seed and give the sampling fields of one kind of request."""
    free = {"max_tokens": 60, "ignore_eos": True}
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "min_tokens": 30}
    kinds = [
        {"temperature": 0, **free},
        {"top_p": 0.9, **free},
        {"n": 3, **free},
        {"max_tokens": 60, **penalties},
        {"max_tokens": 200, "structured_outputs": {"json": _SCHEMA}},
        {"max_tokens": 200, "tools": TOOLS, "tool_choice": "required"},
    ]
    return [lambda seed, kind=kind: kind | {"seed": seed} for kind in kinds]


def join_stream(events):
    """Returns each choice's tokens and their logprobs, and checks that every choice finishes exactly once."""
    assert events[-1] == "[DONE]"
    choices = {}
    endings = []
    for event in events[:-1]:
        assert "error" not in event, event
        for choice in (choice for choice in event["choices"] if choice["logprobs"]):
            tokens, logprobs = choices.setdefault(choice["index"], ([], []))
            tokens += choice["token_ids"]
            if "token_logprobs" in choice["logprobs"]:
                logprobs += choice["logprobs"]["token_logprobs"]
            else:
                logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
            if choice["finish_reason"]:
                endings.append(choice["index"])
    assert sorted(endings) == sorted(choices)
    return [choices[index] for index in sorted(choices)]


class Call:
    """One request, which can be sent to a cluster or run on an `LLM`. One with tools is sent as a chat."""

    def __init__(self, fields, prompt, placement):
        self.fields = fields
        self.prompt = prompt
        self.placement = placement
        self.tokens_seen = 0
        self._messages = [{"role": "user", "content": str(prompt[:20])}] if "tools" in fields else None

    def send(self, api, *, streamed=True, hang_up_after=None):
        """Returns the output in the form of `join_stream`, or None if it hung up first."""
        chat = {"path": "/v1/chat/completions", "messages": self._messages, "logprobs": True}
        body = (chat if self._messages else {"prompt": self.prompt, "logprobs": 0}) | self.fields
        body |= {"return_token_ids": True, "placement": self.placement}
        if not streamed:
            return join_stream([api.post(**body).json(), "[DONE]"])
        events = []
        with api.stream(**body) as response:
            for self.tokens_seen, event in enumerate(response.events):
                if self.tokens_seen == hang_up_after:
                    return None
                events.append(event)
        return join_stream(events)

    def expected(self, llm):
        tools = {name: value for name, value in self.fields.items() if name.startswith("tool")}
        params = SamplingParams(logprobs=0, **{name: self.fields[name] for name in self.fields.keys() - tools.keys()})
        if self._messages:
            # A chat's logprobs cover only its content, and a forced tool call has none.
            return [(tokens, []) for tokens, _ in chosen(llm.chat(self._messages, params, use_tqdm=False, **tools)[0])]
        return chosen(llm.generate([self.prompt], params, use_tqdm=False)[0])
