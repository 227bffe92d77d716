"""Decides which LoRA adapter is loaded in which slot of a node's memory. Slot 0 stands for no adapter."""

from collections.abc import Callable, Iterable

from common_engine.protocol.events import Event, LoadAdapter
from common_engine.scheduler.sequence import Sequence


class LoRASlots:
    def __init__(self, max_loras: int) -> None:
        # This maps each slot to its adapter's digest, or to "". The least recently used slot comes first.
        self.adapters = dict.fromkeys(range(1, max_loras + 1), "")
        self.loading: set[int] = set()
        self.num_loads = 0
        self.is_stuck = False  # a load is overdue, and further loads would only queue behind it

    @property
    def resident(self) -> list[str]:
        """The adapters that are loaded or loading. Any thread may read this."""
        return sorted(adapter for adapter in self.adapters.copy().values() if adapter)

    def slot_of(self, adapter: str) -> int | None:
        return next((slot for slot, held in self.adapters.items() if held == adapter), None)

    def is_ready(self, adapter: str) -> bool:
        if not adapter:
            return True
        slot = self.slot_of(adapter)
        return slot is not None and slot not in self.loading

    def touch(self, slot: int, adapter: str) -> None:
        """Assigns a slot, and makes it the most recently used."""
        others = {other: held for other, held in self.adapters.items() if other != slot}
        self.adapters = others | {slot: adapter}

    def finish_load(self, slot: int, *, has_failed: bool) -> None:
        self.loading.discard(slot)
        self.is_stuck = False
        if has_failed:
            others = {other: held for other, held in self.adapters.items() if other != slot}
            self.adapters = {slot: ""} | others


class LoRAClaims:
    """Assigns slots during one pass over the waiting queue. A later sequence cannot take an earlier one's slot."""

    def __init__(
        self,
        slots: LoRASlots,
        *,
        active_sequences: Callable[[], Iterable[Sequence]],
        preempt: Callable[[list[Sequence]], bool],
        events: list[Event],
    ) -> None:
        """`preempt` returns whether all those sequences have let go of their slot by now."""
        self._slots = slots
        self._active_sequences = active_sequences
        self._preempt = preempt
        self._events = events
        self._slot_by_adapter: dict[str, int | None] = {"": 0}
        self._claimed: set[int] = set()

    def claim(self, sequence: Sequence) -> int | None:
        """Returns the slot with which a sequence may start now, or None if it must wait."""
        if sequence.adapter not in self._slot_by_adapter:
            self._slot_by_adapter[sequence.adapter] = self._find_slot(sequence)
        return self._slot_by_adapter[sequence.adapter]

    def _find_slot(self, sequence: Sequence) -> int | None:
        slot = self._slots.slot_of(sequence.adapter)
        if slot in self._claimed:
            return None
        if slot is None:
            slot = self._evict_for(sequence)
            if slot is None:
                return None
            self._slots.loading.add(slot)
            self._slots.num_loads += 1
            self._events.append(LoadAdapter(sequence.request_id, slot, sequence.adapter))
        self._claimed.add(slot)
        self._slots.touch(slot, sequence.adapter)
        return None if slot in self._slots.loading else slot

    def _evict_for(self, sequence: Sequence) -> int | None:
        unavailable = self._claimed | self._slots.loading
        users: dict[int, list[Sequence]] = {slot: [] for slot in self._slots.adapters if slot not in unavailable}
        if self._slots.is_stuck or not users:
            return None
        for user in self._active_sequences():
            if user.lora_index in users:
                users[user.lora_index].append(user)

        def can_preempt_users(slot: int) -> bool:
            return all(not user.is_for_transfer and user.yields_to(sequence) for user in users[slot])

        slot = min(users, key=lambda slot: (not can_preempt_users(slot), len(users[slot])))
        # Even if the slot stays in use it gets no new sequences, or a busy adapter could keep it for ever.
        self._claimed.add(slot)
        if can_preempt_users(slot) and self._preempt(users[slot]):
            return slot
        return None
