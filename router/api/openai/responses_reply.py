"""Builds a response of /v1/responses item by item. A stream ends with the same object that is otherwise sent whole."""

import itertools
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

from common_engine.frontend.output.choice import ChoiceDelta
from common_engine.frontend.output.parser import MessageDelta, new_call_id
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import RequestError
from router.api.conversation import version_tag
from router.api.interface import Json, StoredTurn
from router.api.lazy_json import json_parts, server_sent_event
from router.api.openai.protocol import token_logprobs
from router.api.openai.responses_tools import CustomInputParser, ToolName
from router.http.memory import PackedList
from router.streams.stats import Usage

# This is an event's type and its other fields.
_Event = tuple[str, Json]
_BYTES_PER_DESCRIBED_TOKEN = 400


class _Item(ABC):
    """One output item. Its text arrives in `<text_event>.delta` events."""

    id_prefix: ClassVar[str]
    text_event: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.id = f"{self.id_prefix}_{secrets.token_hex(16)}"
        self.index = index
        self.status = "in_progress"
        self._texts: list[str] = []
        self._location: Json = {"item_id": self.id, "output_index": index}

    @abstractmethod
    def describe(self) -> Json: ...

    @abstractmethod
    def _done_events(self) -> list[_Event]: ...

    def open(self) -> list[_Event]:
        return [("response.output_item.added", {"output_index": self.index, "item": self.describe()})]

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        self._texts.append(text)
        return [(f"{self.text_event}.delta", self._location | {"delta": text})]

    def close(self, status: str) -> list[_Event]:
        self.status = status
        return [
            *self._done_events(),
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

    def _done_events(self) -> list[_Event]:
        return [(f"{self.text_event}.done", self._location | {"name": self._name, "arguments": "".join(self._texts)})]

    def close(self, status: str) -> list[_Event]:
        return super().close(status if self._is_complete() else "incomplete")

    def _is_complete(self) -> bool:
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
        self._input = CustomInputParser()

    def _is_complete(self) -> bool:
        return True  # Its grammar lets only a limit cut it short.

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        new_input = self._input.add(text)
        return super().add(new_input, logprobs) if new_input else []

    def describe(self) -> Json:
        return {"type": "custom_tool_call", **self._call, "status": self.status, "input": "".join(self._texts)}

    def _done_events(self) -> list[_Event]:
        return [(f"{self.text_event}.done", self._location | {"input": "".join(self._texts)})]


class _TextItem(_Item):
    """An item whose text is its one content part."""

    fields: ClassVar[Json]

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._location["content_index"] = 0

    def describe(self) -> Json:
        return self.fields | {"id": self.id, "status": self.status, "content": [self._part()] if self._texts else []}

    def open(self) -> list[_Event]:
        return [*super().open(), ("response.content_part.added", self._location | {"part": self._part()})]

    @abstractmethod
    def _part(self) -> Json: ...

    def _done_events(self) -> list[_Event]:
        text = {key: value for key, value in self._part().items() if key in ("text", "logprobs")}
        return [
            (f"{self.text_event}.done", self._location | text),
            ("response.content_part.done", self._location | {"part": self._part()}),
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
        self._num_logprobs = 0

    def add(self, text: str, logprobs: list[Json]) -> list[_Event]:
        for entry in logprobs:
            self._logprobs.append(entry, _BYTES_PER_DESCRIBED_TOKEN * (len(entry["top_logprobs"]) + 1))
        self._num_logprobs += len(logprobs)
        return [(event_type, fields | {"logprobs": logprobs}) for event_type, fields in super().add(text, logprobs)]

    def _part(self) -> Json:
        return {
            "type": "output_text",
            "text": "".join(self._texts),
            "annotations": [],
            "logprobs": itertools.islice(self._logprobs, self._num_logprobs),
        }


class ResponsesReply:
    """Implements `Reply` and `StorableReply`. A response has one choice, so the index of a delta is always 0."""

    def __init__(
        self,
        *,
        model: str,
        version: str,
        tokenizer: Tokenizer,
        echoed_fields: Json,
        tool_names: dict[str, ToolName],
        num_top_logprobs: int | None,
        input_to_store: bytes | None = None,
    ) -> None:
        self.model = model
        self.is_stored = input_to_store is not None
        self._input_to_store = input_to_store
        # Every token is kept, since the last event repeats the whole response.
        self.bytes_kept_per_token = 80
        if num_top_logprobs is not None:
            self.bytes_kept_per_token += 50 * (num_top_logprobs + 1)
        self._tokenizer = tokenizer
        self._tool_names = tool_names
        self._head: Json = {
            "id": f"resp_{secrets.token_hex(16)}{version_tag(version)}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "truncation": "disabled",
            **echoed_fields,
        }
        self._items: list[_Item] = []
        self._status = "in_progress"
        self._num_events = 0

    def start_stream(self, usage: Usage) -> Iterator[bytes]:
        fields = {"response": self._response(usage)}
        return self._encode([("response.created", fields), ("response.in_progress", fields)])

    def stream(self, index: int, delta: ChoiceDelta, usage: Usage) -> Iterator[bytes]:
        return self._encode(self._add_delta(delta))

    def relay(self, try_write: Callable[[bytes], bool], index: int, delta: ChoiceDelta) -> bool:
        return False  # Every event changes the reply's state, which a failed write could not undo.

    def end_stream(self, usage: Usage) -> Iterator[bytes]:
        return self._encode([(f"response.{self._status}", {"response": self._response(usage)})])

    def fail_stream(self, error: RequestError, usage: Usage) -> Iterator[bytes]:
        self._status = "failed"
        self.is_stored = False
        code = "invalid_prompt" if error.status == 400 else "server_error"
        response = self._response(usage) | {"error": {"code": code, "message": str(error)}}
        # Clients raise an exception on the `error` key, and would take the second event alone for a success.
        fields = {"code": code, "message": str(error), "param": error.param}
        return self._encode([("error", fields | {"error": fields}), ("response.failed", {"response": response})])

    def whole(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> Json:
        self._add_choices(choices)
        return self._response(usage)

    def turn(self, choices: Sequence[PackedList[ChoiceDelta]], usage: Usage) -> StoredTurn:
        assert self._input_to_store
        self._add_choices(choices)
        return StoredTurn(
            id=self._head["id"],
            previous_id=self._head["previous_response_id"] or None,
            input_items=self._input_to_store,
            output_items=b"".join(json_parts([item.describe() for item in self._items])),
            response=b"".join(json_parts(self._response(usage))),
        )

    def _add_choices(self, choices: Sequence[PackedList[ChoiceDelta]]) -> None:
        if self._status == "in_progress":
            for delta in choices[0]:
                self._add_delta(delta)

    def _add_delta(self, delta: ChoiceDelta) -> list[_Event]:
        logprobs = [token_logprobs(entry, self._tokenizer) for entry in delta.content_logprobs]
        events = []
        for part in delta.parts:
            if part.kind == "content":
                events += self._add_part(part, logprobs)
                logprobs = []  # They all go with the delta's first content.
            else:
                events += self._add_part(part, logprobs=[])
        if delta.finish_reason:
            self._status = "incomplete" if delta.finish_reason == "length" else "completed"
            if not self._items:
                events += self._add_part(MessageDelta("content", ""), logprobs)
            events += self._items[-1].close(self._status)
        return events

    def _add_part(self, part: MessageDelta, logprobs: list[Json]) -> list[_Event]:
        if part.kind == "call":
            name = self._tool_names.get(part.text, ToolName(part.text))
            call_type = _CustomCall if name.is_custom else _Call
            return self._open(call_type(len(self._items), name))
        events = []
        if part.kind != "arguments":
            item_type = _Message if part.kind == "content" else _Reasoning
            if not self._items or type(self._items[-1]) is not item_type:
                events = self._open(item_type(len(self._items)))
        return events + self._items[-1].add(part.text, logprobs)

    def _open(self, item: _Item) -> list[_Event]:
        events = self._items[-1].close("completed") if self._items else []
        self._items.append(item)
        return events + item.open()

    def _response(self, usage: Usage) -> Json:
        response = self._head | {
            "status": self._status,
            "store": self.is_stored,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [item.describe() for item in self._items],
        }
        if self._status != "in_progress":
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            }
        return response

    def _encode(self, events: list[_Event]) -> Iterator[bytes]:
        for event_type, fields in events:
            yield f"event: {event_type}\n".encode()
            yield from server_sent_event({"type": event_type, "sequence_number": self._num_events, **fields})
            self._num_events += 1
