"""Runs the limiter in front of a FIFO queue that works on 8 requests at once, each for 10 ticks (one second)."""

import random

import pytest

from common_engine.support.errors import RequestError
from router.placement.admission import AbandonmentLimiter

TICK = 0.1


def run(limiter, clients, timeout, seconds, start=0):
    """Returns how many requests finished and how many were refused. A client always sends another."""
    rng = random.Random(0)
    finished = 0
    refused = 0
    due = sorted(start + rng.uniform(0, 5) for _ in range(clients))
    queue = []
    for tick in range(int(seconds / TICK)):
        now = start + tick * TICK
        arriving = sum(1 for time in due if time <= now)
        due = [time for time in due if time > now]
        for _ in range(arriving):
            try:
                queue.append({"arrival": limiter.arrive("", now, now), "ttft": None, "work": 0})
            except RequestError:
                refused += 1
                due.append(now + rng.uniform(1, 2))
        for request in queue[:8]:
            if request["ttft"] is None:
                request["ttft"] = now - request["arrival"].time + TICK
            request["work"] += 1
        for request in [r for r in queue if r["work"] == 10 or now - r["arrival"].time > timeout]:
            queue.remove(request)
            if request["work"] == 10:
                finished += 1
            limiter.leave("", request["arrival"], now, delay=request["ttft"], has_hung_up=request["work"] < 10)
            due.append(now + rng.uniform(0, 1))
    for request in queue:
        limiter.leave("", request["arrival"], now, delay=request["ttft"], has_hung_up=True)
    return finished, refused


def test_work_goes_on_finishing_while_clients_time_out_and_retry():
    finished, refused = run(AbandonmentLimiter(), clients=1000, timeout=5, seconds=90)
    assert finished > 0.8 * 8 * 90
    assert refused


@pytest.mark.parametrize("after_a_storm", [False, True])
def test_patient_clients_are_not_refused(after_a_storm):
    limiter = AbandonmentLimiter()
    if after_a_storm:
        run(limiter, clients=1000, timeout=5, seconds=20)
    finished, refused = run(limiter, clients=1000, timeout=1e9, seconds=20, start=23)
    assert finished > 150
    assert refused == 0


def test_clients_that_change_their_minds_at_once_cause_no_limit():
    assert run(AbandonmentLimiter(), clients=100, timeout=0.2, seconds=20) == (0, 0)
