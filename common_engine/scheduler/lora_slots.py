"""Which adapter lies in which slot of a node's memory. Slot 0 stands for none."""

from collections.abc import Callable, Iterable

from common_engine.protocol.events import Event, LoadAdapter
from common_engine.scheduler.sequence import Sequence


class LoRASlots:
    def __init__(self, count: int) -> None:
        self.contents = dict.fromkeys(range(1, count + 1), "")  # by slot, the least recently wanted first
        self.loading: set[int] = set()
        self.loads = 0
        self.is_stuck = False  # a load is overdue, and others would only queue behind it

    @property
    def resident(self) -> list[str]:
        """With those that are loading. Any thread may ask."""
        return sorted(filter(None, self.contents.copy().values()))

    def slot_of(self, adapter: str) -> int | None:
        return next((slot for slot, held in self.contents.items() if held == adapter), None)

    def is_ready(self, adapter: str) -> bool:
        return not adapter or self.slot_of(adapter) not in (None, *self.loading)

    def touch(self, slot: int, adapter: str) -> None:
        self.contents = {other: held for other, held in self.contents.items() if other != slot} | {slot: adapter}

    def finish_load(self, slot: int, *, has_failed: bool) -> None:
        self.loading.discard(slot)
        self.is_stuck = False
        if has_failed:
            self.contents = {slot: ""} | self.contents | {slot: ""}


class Claims:
    """One pass over the waiting sequences, in order of rank. What an earlier one waits for, no later one can take."""

    def __init__(
        self,
        slots: LoRASlots,
        users: Callable[[], Iterable[Sequence]],
        displace: Callable[[list[Sequence]], bool],
        events: list[Event],
    ) -> None:
        """`displace` returns whether those sequences have all let go of their slot by now."""
        self._slots, self._users, self._displace, self._events = slots, users, displace, events
        self._answers: dict[str, int | None] = {"": 0}
        self._taken: set[int] = set()

    def claim(self, sequence: Sequence) -> int | None:
        """The slot with which it may start now, or None if it must wait."""
        if sequence.adapter not in self._answers:
            self._answers[sequence.adapter] = self._find_slot(sequence)
        return self._answers[sequence.adapter]

    def _find_slot(self, sequence: Sequence) -> int | None:
        slots = self._slots
        if (slot := slots.slot_of(sequence.adapter)) is None:
            if (slot := self._clear_a_slot(sequence)) is None:
                return None
            slots.loading.add(slot)
            slots.loads += 1
            self._events.append(LoadAdapter(sequence.request_id, slot, sequence.adapter))
        elif slot in self._taken:
            return None
        self._taken.add(slot)
        slots.touch(slot, sequence.adapter)
        return None if slot in slots.loading else slot

    def _clear_a_slot(self, sequence: Sequence) -> int | None:
        slots, barred = self._slots, self._taken | self._slots.loading
        users: dict[int, list[Sequence]] = {slot: [] for slot in slots.contents if slot not in barred}
        if slots.is_stuck or not users:
            return None
        for user in self._users():
            users.get(user.slot, []).append(user)

        def all_yield(slot: int) -> bool:
            return all(user.params is not None and user.yields_to(sequence) for user in users[slot])

        slot = min(users, key=lambda slot: (not all_yield(slot), len(users[slot])))
        # Even if it is in use, it gets no new sequences, or a busy adapter could keep its slot for ever.
        self._taken.add(slot)
        return slot if all_yield(slot) and self._displace(users[slot]) else None
