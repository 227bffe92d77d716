"""Which nodes can do what, for as long as none comes, goes or changes its state."""

from collections.abc import Iterable

from router.cluster.recent_limits import largest_limits
from router.cluster.remote_node import RemoteNode


class Roster:
    """Excluded nodes are listed in `answering` and `foreign_decoders`, and nowhere else."""

    def __init__(self, nodes: Iterable[RemoteNode]) -> None:
        self.answering = sorted((node for node in nodes if node.answers), key=lambda node: node.member.id)
        self.draining = [node for node in self.answering if node.draining and not node.exclusion]
        self.prefillers = [node for node in self.answering if node.ready and node.member.role == "prefill"]
        all_decoders = [node for node in self.answering if node.member.role == "decode"]
        self.ready_decoders = [node for node in all_decoders if node.ready]
        # During a change of model, the last nodes of the old one drain only once their routers have left.
        staying = [node for node in all_decoders if node in self.draining and node.status.serves_while_draining]
        self.decoders = self.ready_decoders or staying
        # These run another model, for another router.
        self.foreign_decoders = [node for node in all_decoders if node.exclusion and node.status.in_use]
        self.limits = largest_limits([node.limits for node in self.decoders])

    @property
    def is_outnumbered(self) -> bool:
        """Whether the routers of another model have more decode nodes than this one."""
        return len(self.decoders) < sum(not node.draining for node in self.foreign_decoders)

    @property
    def is_taking_over(self) -> bool:
        """Whether all decode nodes of another model are leaving. With no spare GPU, ours start only after that."""
        return bool(self.foreign_decoders) and all(node.draining for node in self.foreign_decoders)
