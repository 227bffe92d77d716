"""One prompt with its choices. The router holds all that another node would need to go on with it."""

import dataclasses
import time
from typing import Protocol

from common_engine.errors import RequestError
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.events import Token
from common_engine.protocol.request import Request
from common_engine.text.choice import ChoiceReader, Piece
from router.config import PlacementMode
from router.remote_node import RemoteNode
from router.slo import Slo
from router.timeline import Timeline


class Audience(Protocol):
    def hear(self, stream: "Stream", piece: Piece) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def notice_pause(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class Wishes:
    """What holds for all of an HTTP request's streams."""

    mode: PlacementMode
    slo: Slo
    tenant: str
    arrived: float
    traceparent: str
    home: RemoteNode | None = None  # of a stream that goes on from an earlier one, which ran there


class Stream:
    def __init__(self, request: Request, readers: list[ChoiceReader], wishes: Wishes, audience: Audience) -> None:
        self.request = request
        self.wishes = wishes
        self.timeline = Timeline(wishes.arrived, wishes.slo, len(request.prompt))
        self.audience = audience
        self.answers: dict[int, list[int]] = {choice: [] for choice in range(len(readers))}  # of unfinished choices
        self.node = wishes.home  # the decode node that it was last put on
        self.stands_for = request.params  # what it is admitted as: a search's first step stands for the search
        self.model_identity = wishes.home.model_identity if wishes.home else ""
        self.has_begun = wishes.home is not None
        self.deaths: set[str] = set()  # start ids, since one node can freeze many times
        self.moves = 0
        self.paused_at: float | None = None
        self._readers = readers
        self._keys: dict[str, tuple[list[bytes], list[int]]] = {}  # of the prompt, whole and short, by KV identity

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be admitted, and counts as a request of its own."""
        return not (self.moves or self.wishes.home)

    def read(self, token: Token) -> Piece | None:
        """None for a token that ran on past a stop string before the cancel reached its node."""
        if token.choice not in self.answers:
            return None
        self.has_begun = True
        self.answers[token.choice].append(token.token)
        return self._readers[token.choice].read(token)

    def remainder(self) -> Request:
        if not self.moves:
            return self.request
        return dataclasses.replace(self.request, resumed=True, answers={c: list(a) for c, a in self.answers.items()})

    def keys(self, node: RemoteNode, answer: list[int] | None = None) -> list[int]:
        """The short keys that the prompt, and perhaps an answer after it, would have on this node."""
        root, size = root_key(node.kv_identity, self.request.cache_salt, self.request.adapter), node.status.block_size
        if node.kv_identity not in self._keys:
            keys: list[bytes] = []
            extend_keys(keys, root, self.request.prompt, size)
            self._keys[node.kv_identity] = keys, short_keys(keys)
        keys, short = self._keys[node.kv_identity]
        if not answer:
            return short
        extend_keys(longer := keys.copy(), root, self.request.prompt + answer, size)
        return short + short_keys(longer[len(keys) :])

    def pause(self) -> None:
        self.paused_at = time.monotonic()
        self.audience.notice_pause()
