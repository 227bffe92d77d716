import os

import pytest

from baton.config import UpSettings
from baton.launcher import preparation
from baton.launcher.cores import NodeCores, plan_cores
from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_size import ModelSize
from common_engine.loading.model_config import read_config
from common_engine.support.resources import numa_nodes

FIRST = [0, 1, 2, 3]
SECOND = [4, 5, 6, 7]


@pytest.mark.parametrize(("num_cores", "expected"), [(2, [2]), (2, [1, 1]), (2, [1, 1, 1]), (7, [3, 4])])
def test_without_numa_all_the_nodes_share_all_the_cores(num_cores, expected):
    assert plan_cores(len(expected), num_cores, [FIRST]) == [NodeCores(threads, None, 0) for threads in expected]


@pytest.mark.parametrize(
    ("num_cores", "expected"),
    [
        (8, [(4, FIRST, 0)]),
        (8, [(4, FIRST, 0), (4, SECOND, 1)]),
        (8, [(2, FIRST, 0), (4, SECOND, 1), (2, FIRST, 0)]),
        (3, [(1, FIRST, 0), (2, FIRST, 0)]),
        (6, [(3, FIRST, None), (3, SECOND, None)]),
    ],
)
def test_each_node_stays_on_one_numa_node_and_all_within_the_quota(num_cores, expected):
    assert plan_cores(len(expected), num_cores, [FIRST, SECOND]) == expected


def test_a_numa_node_counts_only_with_the_cpus_that_the_affinity_allows(tmp_path):
    allowed = min(os.sched_getaffinity(0))
    for name in (f"node1/cpu{allowed}", "node1/cpu9000", "node1/cpulist", "node0/cpu9001", "node2/memory0"):
        (tmp_path / "sys/devices/system/node" / name).mkdir(parents=True)
    assert numa_nodes(tmp_path) == {1: [allowed]}


@pytest.mark.parametrize(
    ("numa_cpus", "cached_copies", "saved_copies"), [([], 1.5, 3), ([FIRST, SECOND], 2.5, 2), ([FIRST, SECOND], 1.5, 0)]
)
def test_the_memory_plan_counts_shared_weights_once(tiny_model, numa_cpus, cached_copies, saved_copies):
    config = read_config(Checkpoint.open(UpSettings(model=str(tiny_model))))
    size = ModelSize(config).weight_bytes
    settings = UpSettings(model=str(tiny_model), device="cpu", decode=3, weight_cache_size=int(cached_copies * size))
    cores = plan_cores(4, 8, numa_cpus)
    settings = preparation._check_weight_cache(settings, config, cores)
    assert bool(settings.weight_cache_bytes) == bool(saved_copies)
    assert preparation._memory_per_node(settings, config, cores, 1000) == (1000 + saved_copies * size) // 4
