"""Chooses a stream's nodes, and where its KV may come from. It does no I/O."""

import itertools
import logging
from dataclasses import dataclass

from common_engine.errors import RequestError
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.fingerprint import differences
from router.remote_node import RemoteNode
from router.stream import Stream

log = logging.getLogger("baton.router")

# Under `auto`, this little work costs a decode node less than a hand-off would.
SHORT_PROMPT_TOKENS = 32
MAX_SEQUENCES_PER_NODE = 4096


@dataclass(frozen=True)
class Placement:
    decode: RemoteNode
    prefill: RemoteNode | None
    peers: list[tuple[RemoteNode, int]]  # each with the number of leading blocks that it is thought to cache


class Placer:
    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._reported: set[str] = set()

    def place(
        self, stream: Stream, decoders: list[RemoteNode], prefillers: list[RemoteNode], lenders: list[RemoteNode]
    ) -> Placement:
        request, answer = stream.request, max(stream.answers.values(), key=len)
        kinds = {node.kv_identity: node for node in decoders}
        chains = {identity: stream.keys(node, answer) for identity, node in kinds.items()}
        decode = self._least_busy(
            decoders, {node: node.cache.leading_blocks(chains[node.kv_identity]) for node in decoders}
        )
        if not stream.moves and decode.placed + len(stream.answers) > MAX_SEQUENCES_PER_NODE:
            raise RequestError("Every decode node's queue is full. Try again shortly.", status=429)
        # Prompt logprobs need every position's logits, which only computing the prompt here can give.
        if request.params and request.params.prompt_logprobs is not None and not stream.answers.get(0, True):
            return Placement(decode, None, [])

        chain = chains[decode.kv_identity]
        here = decode.cache.leading_blocks(chain)
        held = {node: node.cache.leading_blocks(chain, Tier.POOL.value) for node in lenders if node.can_lend_to(decode)}
        best = max(held, key=held.__getitem__, default=decode)
        peers = [(best, held[best])] if held.get(best, 0) > here else []
        missing = len(request.prompt) + len(answer) - max(here, held.get(best, 0)) * decode.status.block_size
        if stream.mode == "local" or (stream.mode == "auto" and missing <= SHORT_PROMPT_TOKENS):
            return Placement(decode, None, peers)
        fitting = [node for node in prefillers if node.limits.admits(request, answer=bool(answer))]
        prefillers = [node for node in fitting if self._match(node, decode)]
        return Placement(decode, self._least_busy(prefillers, held) if prefillers else None, peers)

    def _least_busy(self, nodes: list[RemoteNode], cached: dict[RemoteNode, int]) -> RemoteNode:
        chosen = min(nodes, key=lambda node: (node.placed, -cached.get(node, 0), node.last_placed))
        chosen.last_placed = next(self._turns)
        return chosen

    def _match(self, prefill: RemoteNode, decode: RemoteNode) -> bool:
        if prefill.can_lend_to(decode):
            return True
        ours, theirs = (node.fingerprint | {"connector": node.status.connector} for node in (prefill, decode))
        if (mismatch := differences(ours, theirs)) not in self._reported:
            self._reported.add(mismatch)
            log.warning(
                f"{prefill.member.id} cannot prefill for {decode.member.id}, as their KV differs in {mismatch}."
            )
        return False
