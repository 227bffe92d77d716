"""Which nodes can do what, for as long as none comes, goes or changes its state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from common_engine.protocol.request import Limits
from router.remote_node import RemoteNode


class Roster:
    def __init__(self, nodes: Iterable[RemoteNode], model: str) -> None:
        self.answering = sorted((node for node in nodes if node.answers), key=lambda node: node.member.id)
        self.draining = [node for node in self.answering if node.draining]
        self._ready = [node for node in self.answering if node.ready]
        # One model can lie at different paths, so nodes are told apart by their weights.
        ours = {node.fingerprint["weights"] for node in self._ready if node.status.model == model}
        used = [node for node in self._ready if not ours or node.fingerprint["weights"] in ours]
        self.decoders = [node for node in used if node.member.role == "decode"]
        self.prefillers = [node for node in used if node.member.role == "prefill"]
        largest = _largest([node.limits for node in self.decoders])
        self.limits = largest and replace(largest, adapters=_usual_adapters(self.decoders))

    def running(self, model_identity: str) -> list[RemoteNode]:
        """The ready decode nodes of one model, be it the router's or the one before."""
        return [node for node in self._ready if node.member.role == "decode" and node.model_identity == model_identity]


def _usual_adapters(nodes: list[RemoteNode]) -> dict[str, str]:
    """During a rollout a name may have two contents. New requests get the one that more nodes have."""
    counts = Counter(adapter for node in nodes for adapter in node.limits.adapters.items())
    return dict(sorted(counts, key=lambda adapter: (adapter[0], counts[adapter], adapter[1])))


def _largest(limits: list[Limits]) -> Limits | None:
    """Pools that are sized from free memory differ a little, and count alike."""
    ordered = sorted(limits, key=lambda each: each.context)
    return next((each for each in ordered if each.context >= 0.9 * ordered[-1].context), None)
