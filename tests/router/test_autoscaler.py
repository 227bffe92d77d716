import dataclasses
import math
import random

import pytest

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import at_rate, synthetic_load
from baton.simulation.search import serves
from baton.simulation.setup import Setup
from common_engine.support.errors import StartupError
from router.autoscaler.autoscaler import Autoscaler, Stabilizer
from router.autoscaler.config import PlannerSettings
from router.autoscaler.deployments import Deployment
from router.autoscaler.load import LoadHistory, OfferedLoad
from router.autoscaler.routers import Reading
from router.autoscaler.sizing import size_pools, size_total
from router.slo import Slo

WIDE = {"prefill": range(1, 100), "decode": range(1, 100)}
SLO = Slo(1, 0, 0.02)


@pytest.fixture(scope="module")
def costs(pytestconfig):
    model = str(pytestconfig.rootpath / "benchmarks/llama-8b")
    return costs_by_role(SimulateSettings(model=model, gpu="H100", block_size=128))


def offered(rate, prompt=4000, output=100, cached=0):
    return OfferedLoad(1, cached, prompt - cached, 1, output).times(rate)


def sizes(load, costs, slo=SLO, **bounds):
    return tuple(pool.num_nodes for pool in size_pools(load, costs, slo, WIDE | bounds).values())


@pytest.mark.parametrize(("rate", "prompt", "output"), [(30, 4000, 100), (25, 1000, 600)])
def test_the_sizes_serve_the_load_in_the_simulator_and_half_of_them_do_not(costs, rate, prompt, output):
    prefill, decode = sizes(offered(rate, prompt, output), costs)
    load = at_rate(synthetic_load(600, prompt, output, 0), rate)
    setup = Setup(costs=costs, slo=SLO, prefill=prefill, decode=decode)
    assert serves(setup, load)
    assert not serves(dataclasses.replace(setup, prefill=prefill // 2, decode=max(decode // 2, 1)), load)


def test_each_pool_follows_its_own_work_and_limit(costs):
    prefill, decode = sizes(offered(200), costs)
    assert sizes(offered(200, cached=3000), costs) < (prefill / 2, decode)
    assert sizes(offered(200, output=400), costs)[1] > 3 * decode
    assert sizes(offered(200), costs, Slo(1, 0, 0.01))[1] > decode
    assert sizes(offered(30), costs, Slo(0.12, 0, 0.02))[0] > sizes(offered(30), costs)[0]


def test_bounds_hold_and_decode_takes_the_prompts_that_prefill_cannot(costs):
    assert sizes(OfferedLoad(), costs, prefill=range(2, 5)) == (2, 1)
    assert sizes(offered(10_000), costs) == (99, 99)
    assert sizes(offered(200), costs, prefill=range(1))[1] > 20 + sizes(offered(200), costs)[1]
    assert sizes(offered(1), costs, prefill=range(9)) == (0, 1)
    assert sizes(offered(20), costs, prefill=range(9))[0] == 3
    assert sizes(offered(1), costs, Slo(1e-6, 0, 1e-6))[0] < 9


def test_with_auto_roles_only_the_total_is_sized(costs):
    def totals(load, **bounds):
        return tuple(pool.num_nodes for pool in size_total(load, costs, SLO, WIDE | bounds).values())

    for load in (offered(200), offered(30, prompt=500, output=2000)):
        total = sum(sizes(load, costs, prefill=range(100)))
        assert totals(load) == (1, total - 1)
        assert totals(load, decode=range(1, 3)) == (total - 2, 2)
    assert totals(OfferedLoad()) == (1, 1)


def test_routers_that_come_restart_or_miss_a_reading_do_not_distort_the_load():
    history = LoadHistory(window=60)
    for now in range(0, 61, 10):
        counters = {"old": offered(1000 + now)} if now != 30 else {}
        counters |= {"new": offered(5000)} if now >= 20 else {}
        counters |= {"restarted": offered(900 if now < 40 else 0)}
        history.add(counters, now)
        assert (history.forecast(0) is None) == (now < 30)
    assert history.forecast(0) == pytest.approx(offered(1))


def test_a_rising_load_is_forecast_ahead_by_the_start_up_time():
    history = LoadHistory(window=60)
    for now in range(0, 121, 10):
        history.add({"router": offered(50 * now + now**2 / 4)}, now)
    assert [history.forecast(seconds).prompts for seconds in (0, 60)] == pytest.approx([110, 140], rel=0.05)


def test_a_pool_grows_at_once_and_shrinks_only_after_the_delay_or_two_start_ups():
    stabilizer = Stabilizer(delay=100, startup_seconds=40)
    assert [stabilizer.stabilize(1, 3, 3, now) for now in (0, 50, 100, 101)] == [3, 3, 3, 1]
    assert stabilizer.stabilize(2, 1, 1, now=110) == 2
    stabilizer.note_scale_up(2, now=110)
    assert [stabilizer.stabilize(1, 2, 2 if now > 180 else 1, now) for now in (150, 185, 250, 261)] == [2, 2, 2, 1]
    assert stabilizer.startup_seconds == 75


def test_a_slow_pod_is_kept_until_it_has_started_and_rare_readings_still_shrink_a_pool():
    stabilizer = Stabilizer(delay=10, startup_seconds=5)
    stabilizer.stabilize(2, 1, 1, now=0)
    stabilizer.note_scale_up(2, now=0)
    assert {stabilizer.stabilize(1, 2, 2 if now >= 900 else 1, now) for now in range(300, 1801, 300)} == {2}
    assert stabilizer.startup_seconds == 900
    assert stabilizer.stabilize(1, 2, 2, now=9000) == 1


class FakeDeployments:
    def __init__(self, **replicas):
        self.replicas = {f"baton-{role}": count for role, count in replicas.items()}
        self.events = []

    def read(self, name):
        return Deployment(name, "uid", self.replicas[name])

    def scale(self, deployment, replicas):
        self.replicas[deployment.name] = replicas

    def record(self, deployment, reason, message):
        self.events.append((reason, message))


def play(costs, deployments, rates, **settings):
    """Gives an autoscaler one reading every 10 s. A rate of None stands for an outage of all nodes."""
    autoscaler = Autoscaler(PlannerSettings(slo_ttft_ms=1000, max_prefill=20, **settings), deployments)
    total = 0
    for index, rate in enumerate(rates):
        if rate is None:
            ready = {role: [] for role in costs}
        else:
            total += 10 * rate
            ready = {role: [costs[role]] * deployments.replicas[f"baton-{role}"] for role in costs}
        autoscaler.reconcile(Reading({"router": offered(total)}, ready), 10 * index)


def test_a_noisy_load_at_the_edge_between_two_sizes_does_not_flap(costs):
    rng = random.Random(0)
    deployments = FakeDeployments(prefill=1, decode=1)
    edge = next(rate for rate in range(20, 99) if sizes(offered(rate), costs)[0] > sizes(offered(20), costs)[0])
    play(costs, deployments, [rng.gauss(edge - 0.5, (edge / 10) ** 0.5) for _ in range(360)])
    assert 1 <= len(deployments.events) <= 3, deployments.events


def test_an_outage_is_not_taken_for_a_lack_of_requests(costs):
    deployments = FakeDeployments(prefill=3, decode=1)
    play(costs, deployments, [20] * 10 + [None] * 100 + [20] * 10)
    assert deployments.events == []


def test_a_dry_run_changes_nothing_and_reports_each_change_once(costs):
    deployments = FakeDeployments(prefill=1, decode=9)
    play(costs, deployments, [20] * 20, dry_run=True)
    assert deployments.replicas == {"baton-prefill": 1, "baton-decode": 9}
    assert [message for _, message in deployments.events] == [
        "Would scale baton-decode from 9 to 4: its bounds are 1 to 4.",
        "Would scale baton-prefill from 1 to 3: 20 prompts a second, of 103 ms each, need 3.",
    ]


def test_crossed_bounds_are_refused():
    with pytest.raises(StartupError, match="--min-decode is above --max-decode"):
        PlannerSettings(min_decode=5)


def test_an_outage_does_not_count_as_start_up_time():
    stabilizer = Stabilizer(delay=10, startup_seconds=5)
    stabilizer.note_scale_up(2, now=0)
    stabilizer.reset()
    stabilizer.stabilize(2, 2, 2, now=1000)
    assert stabilizer.startup_seconds == 5


def test_a_replica_counts_with_all_its_ranks(costs):
    of_eight_ranks = {role: dataclasses.replace(each, dp_size=8) for role, each in costs.items()}
    prefill, decode = sizes(offered(200, output=600), costs)
    assert min(prefill, decode) > 16
    assert sizes(offered(200, output=600), of_eight_ranks) == (math.ceil(prefill / 8), math.ceil(decode / 8))
