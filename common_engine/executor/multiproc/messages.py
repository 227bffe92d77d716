"""The messages between a node and its workers, and their encoding.

A worker may be on another host, and loading a pickle runs code. So a message is JSON followed by raw buffers, and can
hold only plain values, arrays and the classes that `wire_type` has been given.
"""

import dataclasses
import json
import struct
from typing import Any, NamedTuple, TypeVar

import numpy as np

from common_engine.kernels.sampling_row import PenaltyRows
from common_engine.sampling.metadata import LogitBias, Penalties, SamplingMetadata
from common_engine.sampling.token_counts import TokenCountUpdate
from common_engine.scheduler.output import PromptLogprobsRange
from common_engine.support.errors import StartupError, first_line
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.prompt_inputs import MediaInputs, PromptInputs

T = TypeVar("T", bound=type)

_JSON_SIZE = struct.Struct("<Q")
_ALIGNMENT = 8
_STEP_TYPES = (InputBatch, PromptInputs, MediaInputs)
_SAMPLING_TYPES = (SamplingMetadata, LogitBias, Penalties, PenaltyRows, TokenCountUpdate, PromptLogprobsRange)
_TYPES: dict[str, type] = {kind.__name__: kind for kind in (*_STEP_TYPES, *_SAMPLING_TYPES)}


def wire_type(kind: T) -> T:
    """Allows a named tuple or a dataclass in messages."""
    _TYPES[kind.__name__] = kind
    return kind


@wire_type
class Call(NamedTuple):
    """A method call from the node. `WorkerClient` builds it from a typed method, and nothing else should."""

    id: int | None  # A call without an id gets no reply.
    to_extension: bool  # Whether the method belongs to the worker's extension rather than to the worker itself.
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@wire_type
class Reply(NamedTuple):
    """What a call returned or raised. Any error but a StartupError arrives as a RuntimeError."""

    id: int
    value: Any = None
    error: BaseException | None = None


@wire_type
class StepFailure(NamedTuple):
    """A step has failed in one worker, and the others may be waiting for it in a collective. All must connect anew."""

    epoch: int  # This counts how often they have done that already.
    step_index: int  # among the steps of that epoch
    message: str


@wire_type
class Crash(NamedTuple):
    """A worker cannot go on."""

    message: str
    traceback: str  # This is empty if the message says all that the user needs.


def encode(message: object) -> bytes:
    buffers = _BufferList()
    text = json.dumps(_to_json(message, buffers), separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return b"".join([_JSON_SIZE.pack(len(text)), text, *buffers.parts])


def decode(data: bytearray) -> Any:
    """Arrays in the result are views of `data`. A malformed message raises ValueError."""
    try:
        (json_size,) = _JSON_SIZE.unpack_from(data)
        buffers_start = _JSON_SIZE.size + json_size
        buffers = memoryview(data)[buffers_start:]
        return json.loads(data[_JSON_SIZE.size : buffers_start], object_hook=lambda each: _from_json(each, buffers))
    except (struct.error, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"A message is malformed ({error!r}).") from None


class _BufferList:
    def __init__(self) -> None:
        self.parts: list[bytes | memoryview] = []
        self._size = 0

    def add(self, data: bytes | memoryview) -> list[int]:
        """Returns where the bytes start and end."""
        start = self._size
        padding = bytes(-len(data) % _ALIGNMENT)
        self.parts += [data, padding]
        self._size += len(data) + len(padding)
        return [start, start + len(data)]


def _to_json(value: Any, buffers: _BufferList) -> Any:
    """Whatever JSON has no form for becomes an object with one key, which names its type."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, value.shape, buffers.add(value.tobytes())]}
    if isinstance(value, list | range):
        return [each if isinstance(each, int) else _to_json(each, buffers) for each in value]
    if isinstance(value, bytes | memoryview):
        return {"bytes": buffers.add(value)}
    if isinstance(value, dict):
        return {"dict": [[_to_json(key, buffers), _to_json(each, buffers)] for key, each in value.items()]}
    if isinstance(value, BaseException):
        return {"error": [isinstance(value, StartupError), first_line(value)]}
    name = type(value).__name__
    if name != "tuple" and _TYPES.get(name) is not type(value):
        raise TypeError(f"{name} cannot be sent to or from a worker. Declare it with wire_type.")
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return {name: [_to_json(each, buffers) for each in value]}


def _from_json(tagged: dict[str, Any], buffers: memoryview) -> Any:
    ((name, content),) = tagged.items()
    if name == "array":
        dtype, shape, (start, end) = content
        return np.frombuffer(buffers[start:end], dtype).reshape(shape)
    if name == "bytes":
        start, end = content
        return bytes(buffers[start:end])
    if name == "dict":
        return dict(content)
    if name == "tuple":
        return tuple(content)
    if name == "error":
        is_startup_error, message = content
        return StartupError(message) if is_startup_error else RuntimeError(message)
    return _TYPES[name](*content)
