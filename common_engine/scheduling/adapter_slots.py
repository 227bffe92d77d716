"""Which adapter lies in which slot of a node's memory. Slot 0 stands for none."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

from common_engine.protocol.events import Event, LoadAdapter


class AdapterSlots:
    def __init__(self, count: int) -> None:
        self.contents = dict.fromkeys(range(1, count + 1), "")  # by slot, the least recently wanted first
        self.loading: set[int] = set()
        self.loads = 0

    @property
    def resident(self) -> list[str]:
        """With those that are loading. Any thread may ask."""
        return sorted(filter(None, self.contents.copy().values()))

    def slot_of(self, adapter: str) -> int | None:
        return next((slot for slot, held in self.contents.items() if held == adapter), None)

    def touch(self, slot: int, adapter: str) -> None:
        self.contents = {other: held for other, held in self.contents.items() if other != slot} | {slot: adapter}

    def finish_load(self, slot: int, *, has_failed: bool) -> None:
        self.loading.discard(slot)
        if has_failed:
            self.contents = {slot: ""} | self.contents | {slot: ""}


class Claims:
    """One pass over the waiting sequences, in order of rank. What an earlier one waits for, no later one can take."""

    def __init__(self, slots: AdapterSlots, slots_in_use: Callable[[], Iterable[int]], events: list[Event]) -> None:
        self._slots, self._slots_in_use, self._events = slots, slots_in_use, events
        self._answers: dict[str, int | None] = {"": 0}
        self._taken: set[int] = set()

    def claim(self, adapter: str, request_id: int) -> int | None:
        """The slot with which a sequence may start now, or None if it must wait."""
        if adapter not in self._answers:
            self._answers[adapter] = self._find_slot(adapter, request_id)
        return self._answers[adapter]

    @functools.cached_property
    def _users(self) -> Counter[int]:
        return Counter(self._slots_in_use())

    def _find_slot(self, adapter: str, request_id: int) -> int | None:
        slots = self._slots
        if (slot := slots.slot_of(adapter)) is not None and slot in self._taken:
            return None
        if slot is None:
            # If even this one is in use, it gets no new sequences, or a busy adapter could keep its slot for ever.
            candidates = (slot for slot in slots.contents if slot not in self._taken and slot not in slots.loading)
            if (slot := min(candidates, key=self._users.__getitem__, default=None)) is None:
                return None
            if self._users[slot]:
                self._taken.add(slot)
                return None
            slots.loading.add(slot)
            slots.loads += 1
            self._events.append(LoadAdapter(request_id, slot, adapter))
        self._taken.add(slot)
        slots.touch(slot, adapter)
        return None if slot in slots.loading else slot
