"""Binds each LoRA adapter's name to one content for the router's life, as `model_binding` does for the base model."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping

from common_engine.checkpoint.commit_agreement import pin_adapters
from common_engine.config import EngineSettings, LoRASettings
from common_engine.loading.lora import find_adapters
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.membership import Directory
from router.cluster.model_binding import Exclusion
from router.config import RouterSettings

log = logging.getLogger("baton.router")

Digests = Mapping[str, str]  # Maps an adapter's name to the digest of its files.


def read_own_adapters(settings: RouterSettings, directory: Directory) -> Digests:
    """Reads the files of the router's --lora-modules as a node would, so that equal files give equal digests."""
    node_settings = EngineSettings(**settings.shared_with(LoRASettings))
    return {adapter.name: adapter.digest for adapter in find_adapters(pin_adapters(node_settings, directory))}


class AdapterBinding:
    """A name in the router's own --lora-modules is bound to those files. Any other name is learned from the nodes.

    A request carries its adapter's digest, and goes only to a node that has that digest.
    """

    def __init__(self, own: Digests) -> None:
        self.served: Digests = own
        self._own = own
        self._bound = dict(own)
        self._warned: set[tuple[str, str]] = set()

    def check(self, status: pb.NodeStatus) -> Exclusion | None:
        """Excludes a node that has other files under one of the router's own adapter names.

        A change of adapter then rolls out like a change of model. A name that was learned from the nodes excludes none
        of them, since the router cannot know that the files it saw first are the intended ones.
        """
        for name, digest in sorted(status.limits.adapters.items()):
            if self._own.get(name, digest) != digest:
                reason = f"its adapter {name} (digest {digest[:12]}) is not the router's ({self._own[name][:12]})"
                return Exclusion("adapter", reason)
        return None

    def learn(self, nodes: Iterable[Digests], *, has_probed_all: bool) -> None:
        """Binds each new name to the digest that most nodes have. That is final once every node has been probed."""
        counts = Counter(adapter for adapters in nodes for adapter in adapters.items())
        # The sort is by rising count, so each name's most common digest comes last and stays in the dict.
        most_common = dict(sorted(counts, key=lambda adapter: (counts[adapter], adapter)))
        self.served = {name: self._bound.get(name, digest) for name, digest in most_common.items()} | dict(self._own)
        if has_probed_all:
            self._bound.update(self.served)
        for name, digest in counts.keys() - self._warned:
            if self._bound.get(name, digest) != digest:
                self._warned.add((name, digest))
                log.warning(
                    f"A node's adapter {name} (digest {digest[:12]}) is not the one that this router serves "
                    f"({self._bound[name][:12]}), and gets no requests. If the change is meant, restart the router."
                )
