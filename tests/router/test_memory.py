import pytest

from common_engine.support.errors import RequestError
from router.http.memory import MemoryBudget, PackedList, Reservation

MIB = 1 << 20


def fill(budget, tenant, size):
    reservations = []
    while True:
        reservation = Reservation(budget, tenant)
        try:
            reservation.grow(size)
        except RequestError as refusal:
            return reservations, (refusal.status, refusal.code)
        reservations.append(reservation)


def test_large_requests_leave_room_for_small_ones_and_each_key_for_the_next():
    budget = MemoryBudget(224 * MIB)
    large, refusal = fill(budget, "a", 15 * MIB)
    assert refusal == (429, "memory_full")
    small = [fill(budget, tenant, 32 << 10)[0] for tenant in "abc"]
    assert min(map(len, small)) > 100
    assert budget.used <= budget.total
    for reservation in [*large, *small[0], *small[1], *small[2]]:
        reservation.close()
    assert budget.used == 0


def test_a_prepared_request_can_grow_while_new_ones_are_refused():
    budget = MemoryBudget(224 * MIB)
    (running, *_), _ = fill(budget, "a", 32 << 10)
    running.is_prepared = True
    running.grow(5 * MIB)
    used = budget.used
    running.shrink(5 * MIB)
    assert used - budget.used == 5 * MIB


def test_what_could_never_fit_is_told_not_to_retry():
    reservations, refusal = fill(MemoryBudget(224 * MIB), "a", 90 * MIB)
    assert reservations == []
    assert refusal == (413, "request_too_large")
    assert len(fill(MemoryBudget(224 * MIB), "a", 89 * MIB)[0]) == 1


def test_a_closed_reservation_takes_nothing_more():
    budget = MemoryBudget(MIB)
    reservation = Reservation(budget, "a")
    reservation.close()
    reservation.grow(1000)
    assert budget.used == 0


def test_a_packed_list_gives_its_items_back_and_is_charged_for_their_packed_size():
    budget = MemoryBudget(4 * MIB)
    packed = PackedList(Reservation(budget, "a"))
    items = [(number, str(number)) for number in range(10_000)]
    for item in items:
        packed.append(item, 500)
    assert list(packed) == items
    assert list(packed) == items
    assert packed.last == items[-1]
    assert 30_000 < budget.used < 150_000
    packed.release()
    assert budget.used == 0
    with pytest.raises(RequestError):
        packed.append("large", 4 * MIB)
