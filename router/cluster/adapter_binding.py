"""Binds each LoRA adapter's name to one content for the router's life, as `model_binding` does for the base model."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from common_engine.checkpoint.commit_agreement import pin_adapters
from common_engine.config import EngineSettings
from common_engine.loading.lora import find_adapters
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.membership import Directory
from router.cluster.model_binding import Exclusion
from router.config import RouterSettings

log = logging.getLogger("baton.router")

Digests = Mapping[str, str]  # of adapters, by name


def read_own_adapters(settings: RouterSettings, directory: Directory) -> Digests:
    """Reads the files of the router's --lora-modules as a node would, so that equal files give equal digests."""
    as_on_a_node = EngineSettings(model=settings.model, lora_modules=settings.lora_modules)
    return {adapter.name: adapter.digest for adapter in find_adapters(pin_adapters(as_on_a_node, directory))}


class AdapterBinding:
    """A name in the router's own --lora-modules is bound to those files. Any other name is learned from the nodes.

    A request carries its adapter's digest, and goes only to a node that has that digest.
    """

    def __init__(self, own: Digests) -> None:
        self.served: Digests = own
        self._own = own
        self._bound = dict(own)
        self._reported: set[tuple[str, str]] = set()

    def check(self, status: pb.NodeStatus) -> Exclusion | None:
        """Excluding the node makes a change of adapter roll out like a change of model.

        A learned name excludes nobody, since the router cannot know that what it saw first is what was meant.
        """
        for name, digest in sorted(status.limits.adapters.items()):
            if self._own.get(name, digest) != digest:
                reason = f"its adapter {name} (digest {digest[:12]}) is not the router's ({self._own[name][:12]})"
                return Exclusion("adapter", reason)
        return None

    def learn(self, nodes: Iterable[Digests], *, has_heard_all: bool) -> None:
        """A new name gets the content that most nodes have, and keeps it once every listed node has been asked."""
        counts = Counter(adapter for adapters in nodes for adapter in adapters.items())
        commonest = dict(sorted(counts, key=lambda adapter: (counts[adapter], adapter)))
        self.served = {name: self._bound.get(name, digest) for name, digest in commonest.items()} | dict(self._own)
        if has_heard_all:
            self._bound.update(self.served)
        for name, digest in counts.keys() - self._reported:
            if self._bound.get(name, digest) != digest:
                self._reported.add((name, digest))
                log.warning(
                    f"A node's adapter {name} (digest {digest[:12]}) is not the one that this router serves "
                    f"({self._bound[name][:12]}), and gets no requests. If the change is meant, restart the router."
                )
