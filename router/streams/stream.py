"""One prompt with its choices. The router holds all that another node would need to go on with it."""

import dataclasses
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from common_engine.frontend.output.choice import ChoiceDelta, ChoiceReader
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.events import Token
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode
from router.config import PlacementMode
from router.slo import Slo
from router.streams.timeline import Timeline


class StreamListener(Protocol):
    def hear(self, stream: "Stream", piece: ChoiceDelta) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def notice_pause(self) -> None: ...


@dataclasses.dataclass(frozen=True)
class RoutingHints:
    """What holds for all of an HTTP request's streams."""

    mode: PlacementMode
    slo: Slo
    tenant: str
    arrived: float
    traceparent: str
    home: RemoteNode | None = None  # of a stream that goes on from an earlier one, which ran there


class _PromptKeys(NamedTuple):
    short: Sequence[int]
    last: bytes  # the whole key of its last full block, from which the chain goes on


class Stream:
    def __init__(
        self, request: Request, readers: list[ChoiceReader], wishes: RoutingHints, audience: StreamListener
    ) -> None:
        self.request = request
        self.wishes = wishes
        self.timeline = Timeline(wishes.arrived, wishes.slo, len(request.prompt))
        self.audience = audience
        self.answers = {choice: array("I") for choice in range(len(readers))}  # of unfinished choices
        self.node = wishes.home  # the decode node that it was last put on
        self.stands_for = request.params  # what it is admitted as: a search's first step stands for the search
        self.model_identity = wishes.home.model_identity if wishes.home else ""
        self.has_begun = wishes.home is not None
        self.deaths: set[str] = set()  # start ids, since one node can freeze many times
        self.moves = 0
        self.paused_at: float | None = None
        self._readers = readers
        self._keys: dict[str, _PromptKeys] = {}  # by KV identity

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be admitted, and counts as a request of its own."""
        return not (self.moves or self.wishes.home)

    def read(self, token: Token) -> ChoiceDelta | None:
        """None for a token that ran on past a stop string before the cancel reached its node."""
        if token.choice not in self.answers:
            return None
        self.has_begun = True
        self.answers[token.choice].append(token.token)
        return self._readers[token.choice].read(token)

    def remainder(self) -> Request:
        if not self.moves:
            return self.request
        return dataclasses.replace(
            self.request, resumed=True, output_tokens={c: list(a) for c, a in self.answers.items()}
        )

    def keys(self, node: RemoteNode, answer: Sequence[int] = ()) -> Sequence[int]:
        """The short keys that the prompt, and perhaps an answer after it, would have on this node."""
        prompt = self.request.prompt
        block_size = node.status.block_size
        if node.kv_identity not in self._keys:
            root = root_key(node.kv_identity, self.request.cache_salt, self.request.adapter)
            keys: list[bytes] = []
            extend_keys(keys, root, prompt, block_size)
            self._keys[node.kv_identity] = _PromptKeys(array("Q", short_keys(keys)), keys[-1] if keys else root)
        known = self._keys[node.kv_identity]
        if not answer:
            return known.short
        later_keys: list[bytes] = []
        extend_keys(later_keys, known.last, [*prompt[len(known.short) * block_size :], *answer], block_size)
        return array("Q", known.short) + array("Q", short_keys(later_keys))

    def pause(self) -> None:
        self.paused_at = time.monotonic()
        self.audience.notice_pause()
