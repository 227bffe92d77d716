"""Chooses a request's nodes. It does no I/O."""

import itertools
import logging
from dataclasses import dataclass

from common_engine.errors import RequestError
from common_engine.protocol.fingerprint import differences
from common_engine.protocol.request import Request
from router.cluster import RemoteNode, unavailable
from router.config import PlacementMode

log = logging.getLogger("baton.router")

# Under `auto`, a prompt this short costs its decode node less than a hand-off would.
SHORT_PROMPT_TOKENS = 32
MAX_SEQUENCES_PER_NODE = 4096


@dataclass(frozen=True)
class Placement:
    decode: RemoteNode
    prefill: RemoteNode | None


class Placer:
    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._reported: set[str] = set()

    def place(
        self, request: Request, mode: PlacementMode, decoders: list[RemoteNode], prefillers: list[RemoteNode]
    ) -> Placement:
        assert request.params
        length = len(request.prompt)
        decoders = [node for node in decoders if node.limits.admits(request)]
        if not decoders:
            raise unavailable()
        decode = self._least_busy(decoders)
        if decode.placed + request.params.n > MAX_SEQUENCES_PER_NODE:
            raise RequestError("Every decode node's queue is full. Try again shortly.", status=429)
        # Prompt logprobs need every position's logits, which a prefill node never computes.
        if (
            mode == "local"
            or (mode == "auto" and length <= SHORT_PROMPT_TOKENS)
            or request.params.prompt_logprobs is not None
        ):
            return Placement(decode, None)
        prefillers = [
            node for node in prefillers if node.limits.admits(request, answer=False) and self._match(node, decode)
        ]
        return Placement(decode, self._least_busy(prefillers) if prefillers else None)

    def _least_busy(self, nodes: list[RemoteNode]) -> RemoteNode:
        chosen = min(nodes, key=lambda node: (node.placed, node.last_placed))
        chosen.last_placed = next(self._turns)
        return chosen

    def _match(self, prefill: RemoteNode, decode: RemoteNode) -> bool:
        if prefill.fingerprint == decode.fingerprint:
            return True
        if (mismatch := differences(prefill.fingerprint, decode.fingerprint)) not in self._reported:
            self._reported.add(mismatch)
            log.warning(
                f"{prefill.member.id} cannot prefill for {decode.member.id}, as their KV differs in {mismatch}."
            )
        return False
