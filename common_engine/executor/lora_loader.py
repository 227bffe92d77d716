"""Carries out the scheduler's orders to load an adapter. It needs no torch."""

import logging
import time
from collections.abc import Callable

from common_engine.protocol.events import LoadAdapter
from common_engine.support.errors import EngineLost, first_line

log = logging.getLogger("baton.engine")


class LoRALoader:
    def __init__(self, load: Callable[[int, str], None]) -> None:
        self._load = load
        self.seconds = 0.0  # that a load has lately taken

    def load(self, slot: int, digest: str) -> None:
        begun = time.monotonic()
        self._load(slot, digest)
        taken = time.monotonic() - begun
        self.seconds = ((self.seconds or taken) + taken) / 2

    def attempt(self, order: LoadAdapter) -> str | None:
        """Returns why it has failed, which concerns only the requests for that adapter."""
        try:
            self.load(order.slot, order.adapter)
        except EngineLost:
            raise
        except Exception as error:
            log.error(f"An adapter cannot be loaded: {first_line(error)}")
            return first_line(error)
        return None
