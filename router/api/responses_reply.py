"""A response of /v1/responses, built item by item. The whole form is what the streamed form ends with."""

import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.message import MessageDelta, new_call_id
from common_engine.support.errors import RequestError
from router.api.endpoint import Json, ServedModel, event, token_logprobs
from router.api.responses_tools import CustomInput, ToolName
from router.streams.packed_list import PackedList
from router.streams.usage import Usage

_Event = tuple[str, Json]
_BYTES_PER_DESCRIBED_TOKEN = 400


def kept_bytes(top_logprobs: int | None) -> int:
    """About how much a reply keeps of each token, since the last event repeats the whole response."""
    return 80 + (0 if top_logprobs is None else 50 * (top_logprobs + 1))


class _Item(ABC):
    """One output item. Its text arrives in `<text_event>.delta` events."""

    id_prefix: ClassVar[str]
    text_event: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self.index = index
        self.status = "in_progress"
        self._texts: list[str] = []
        self._place: Json = {"item_id": self.id, "output_index": index}

    @abstractmethod
    def describe(self) -> Json: ...

    @abstractmethod
    def _text_done(self) -> list[_Event]: ...

    def open(self) -> list[_Event]:
        return [("response.output_item.added", {"output_index": self.index, "item": self.describe()})]

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        self._texts.append(text)
        return [(f"{self.text_event}.delta", self._place | {"delta": text})]

    def close(self, status: str) -> list[_Event]:
        self.status = status
        return [
            *self._text_done(),
            ("response.output_item.done", {"output_index": self.index, "item": self.describe()}),
        ]


class _Call(_Item):
    id_prefix = "fc"
    text_event = "response.function_call_arguments"

    def __init__(self, index: int, name: ToolName) -> None:
        super().__init__(index)
        self._name = name.name
        self._call = {"id": self.id, "call_id": new_call_id(), "name": name.name}
        if name.namespace:
            self._call["namespace"] = name.namespace

    def describe(self) -> Json:
        return {"type": "function_call", **self._call, "status": self.status, "arguments": "".join(self._texts)}

    def _text_done(self) -> list[_Event]:
        return [(f"{self.text_event}.done", self._place | {"name": self._name, "arguments": "".join(self._texts)})]

    def close(self, status: str) -> list[_Event]:
        return super().close(status if self._is_whole() else "incomplete")

    def _is_whole(self) -> bool:
        """A stream may have begun a call that the model then broke off."""
        try:
            json.loads("".join(self._texts))
        except (ValueError, RecursionError):
            return False
        return True


class _CustomCall(_Call):
    id_prefix = "ctc"
    text_event = "response.custom_tool_call_input"

    def __init__(self, index: int, name: ToolName) -> None:
        super().__init__(index, name)
        self._input = CustomInput()

    def _is_whole(self) -> bool:
        return True  # Its grammar lets only a limit cut it short.

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        new_input = self._input.add(text)
        return super().add(new_input, logprobs) if new_input else []

    def describe(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "status": self.status, "input": "".join(self._texts)}

    def _text_done(self) -> list[_Event]:
        return [(f"{self.text_event}.done", self._place | {"input": "".join(self._texts)})]


class _TextItem(_Item):
    """Its text is its one content part."""

    fields: ClassVar[Json]

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0

    def describe(self) -> Json:
        return self.fields | {"id": self.id, "status": self.status, "content": [self._part()] if self._texts else []}

    def open(self) -> list[_Event]:
        return [*super().open(), ("response.content_part.added", self._place | {"part": self._part()})]

    @abstractmethod
    def _part(self) -> Json: ...

    def _text_done(self) -> list[_Event]:
        text = {key: value for key, value in self._part().items() if key in ("text", "logprobs")}
        return [
            (f"{self.text_event}.done", self._place | text),
            ("response.content_part.done", self._place | {"part": self._part()}),
        ]


class _Reasoning(_TextItem):
    id_prefix = "rs"
    text_event = "response.reasoning_text"
    fields: ClassVar[Json] = {"type": "reasoning", "summary": []}

    def _part(self) -> Json:
        return {"type": "reasoning_text", "text": "".join(self._texts)}


class _Message(_TextItem):
    id_prefix = "msg"
    text_event = "response.output_text"
    fields: ClassVar[Json] = {"type": "message", "role": "assistant"}

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._logprobs = PackedList[Json]()
        self._logprob_count = 0

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        for entry in logprobs:
            self._logprobs.append(entry, _BYTES_PER_DESCRIBED_TOKEN * (len(entry["top_logprobs"]) + 1))
        self._logprob_count += len(logprobs)
        return [(kind, fields | {"logprobs": logprobs}) for kind, fields in super().add(text, logprobs)]

    def _part(self) -> Json:
        return {
            "type": "output_text",
            "text": "".join(self._texts),
            "annotations": [],
            "logprobs": itertools.islice(self._logprobs, self._logprob_count),
        }


class ResponsesReply:
    def __init__(
        self,
        model: ServedModel,
        asked: str | None,
        request_fields: Json,
        prompt_tokens: int,
        tool_names: dict[str, ToolName],
    ) -> None:
        self._tool_names = tool_names
        self._tokenizer = model.frontend.tokenizer
        identity = {"id": f"resp_{secrets.token_hex(16)}", "object": "response", "created_at": int(time.time())}
        stateless = {"store": False, "previous_response_id": None, "truncation": "disabled"}
        self.model = model.name_in_reply(asked)
        self._head = identity | {"model": self.model} | stateless | request_fields
        self._usage = Usage(prompt_tokens)
        self._items: list[_Item] = []
        self._logprobs: list[Json] = []  # of tokens whose text is still held back
        self._status = "in_progress"
        self._events_sent = 0

    def start_stream(self) -> Iterator[bytes]:
        response = {"response": self._response()}
        return self._encode([("response.created", response), ("response.in_progress", response)])

    def stream(self, index: int, piece: ChoiceDelta) -> Iterator[bytes]:
        return self._encode(self._add_piece(piece))

    def relay(self, write: Callable[[bytes], bool], index: int, piece: ChoiceDelta) -> bool:
        return False  # every event changes its state

    def end_stream(self) -> Iterator[bytes]:
        return self._encode([(f"response.{self._status}", {"response": self._response()})])

    def fail_stream(self, error: RequestError) -> Iterator[bytes]:
        self._status = "failed"
        code = "invalid_prompt" if error.status == 400 else "server_error"
        failed = self._response() | {"error": {"code": code, "message": str(error)}}
        # Clients raise on the `error` key, and would take the second event alone for an answer.
        fields = {"code": code, "message": str(error), "param": error.param}
        return self._encode([("error", fields | {"error": fields}), ("response.failed", {"response": failed})])

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        for piece in choices[0]:
            self._add_piece(piece)
        return self._response()

    def _add_piece(self, piece: ChoiceDelta) -> list[_Event]:
        self._usage.count(piece)
        self._logprobs = [token_logprobs(entry, self._tokenizer) for entry in piece.content_logprobs]
        events = [each for part in piece.parts for each in self._add_part(part)]
        if piece.finish_reason:
            self._status = "incomplete" if piece.finish_reason == "length" else "completed"
            events += [] if self._items else self._add_part(MessageDelta("content", ""))
            events += self._items[-1].close(self._status)
        return events

    def _add_part(self, part: MessageDelta) -> list[_Event]:
        if part.kind == "call":
            name = self._tool_names.get(part.text, ToolName(part.text))
            return self._open((_CustomCall if name.is_custom else _Call)(len(self._items), name))
        kind = _Message if part.kind == "content" else _Reasoning
        is_open = part.kind == "arguments" or (self._items and type(self._items[-1]) is kind)
        events = [] if is_open else self._open(kind(len(self._items)))
        logprobs: list[Json] = []
        if part.kind == "content":
            logprobs = self._logprobs
            self._logprobs = []
        return events + self._items[-1].add(part.text, logprobs)

    def _open(self, item: _Item) -> list[_Event]:
        events = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return events + item.open()

    def _response(self) -> Json:
        cut_short = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        response = self._head | {"status": self._status, "error": None, "incomplete_details": cut_short}
        response["output"] = [item.describe() for item in self._items]
        if self._status != "in_progress":
            usage = self._usage
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            }
        return response

    def _encode(self, events: list[_Event]) -> Iterator[bytes]:
        for kind, fields in events:
            yield f"event: {kind}\n".encode()
            yield from event({"type": kind, "sequence_number": self._events_sent, **fields})
            self._events_sent += 1
