import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.fields import parse_size
from common_engine.config.model_size import ModelSize
from common_engine.distributed.device_selection import with_device
from common_engine.loading.model_config import read_config
from common_engine.support.errors import StartupError
from common_engine.support.resources import usable_cores, usable_memory
from common_engine.worker.memory_plan import RUNTIME_BYTES, MemoryPlan
from tests.support.models import BLOCK_BYTES

MIB = 1 << 20
CGROUPS = {
    "v2": {
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/container/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/container/memory.max": str(100 * MIB),
        "sys/fs/cgroup/pod/container/memory.stat": f"anon {30 * MIB}\nfile {60 * MIB}",
    },
    "v1": {
        "proc/self/cgroup": "4:cpu,cpuacct:/not/mounted\n3:memory:/not/mounted",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": str(100 * MIB),
        "sys/fs/cgroup/memory/memory.stat": f"total_rss {30 * MIB}\ntotal_cache {60 * MIB}",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_containers_limits_are_respected(version, tmp_path):
    for name, text in CGROUPS[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (usable_cores(tmp_path), usable_memory(tmp_path)) == (1, 70 * MIB)


def test_the_kv_cache_is_sized_from_the_memory_that_is_left(tiny_model):
    config = read_config(Checkpoint.open(EngineSettings(model=str(tiny_model))))
    token_count_bytes = 4 * 128 * config.vocab_size
    base = RUNTIME_BYTES + ModelSize(config).weight_bytes + token_count_bytes

    def kv_cache_bytes(memory, **settings):
        return (
            MemoryPlan(with_device(EngineSettings(device="cpu", **settings)), config).blocks_in_host_memory(memory)
            * BLOCK_BYTES
        )

    assert kv_cache_bytes(base + 100 * MIB) == 50 * MIB
    assert kv_cache_bytes(base + 100 * MIB, kv_cache_size="80MiB") == 80 * MIB
    with pytest.raises(StartupError, match="Lower it to 100 MiB"):
        kv_cache_bytes(base + 100 * MIB, kv_cache_size="1GiB")
    for memory, settings in ((base, {}), (base + 100 * MIB, {"pipeline_parallel_size": 2})):
        with pytest.raises(StartupError, match="Too little memory: a node needs"):
            kv_cache_bytes(memory, **settings)


def test_on_gpus_the_kv_cache_takes_the_free_memory_of_each(tiny_model):
    config = read_config(Checkpoint.open(EngineSettings(model=str(tiny_model))))

    def kv_cache_bytes(free_bytes, **settings):
        return MemoryPlan(EngineSettings(**settings), config).blocks_on_gpus(free_bytes) * BLOCK_BYTES

    # With four workers, two hold each KV head.
    assert [kv_cache_bytes(MIB, tensor_parallel_size=size) for size in (1, 2, 4)] == [MIB, 2 * MIB, 2 * MIB]
    with pytest.raises(StartupError, match="Lower it to 1 MiB or less, which is what --gpu-memory-utilization"):
        kv_cache_bytes(MIB, kv_cache_size="2MiB")
    with pytest.raises(StartupError, match=r"each GPU lacks 1\.06\d MiB"):
        kv_cache_bytes(-MIB)


@pytest.mark.parametrize("size", ["1GiB", "1 gb", "1G", "1Gi", "1024MiB", "1.0 GB", 1 << 30])
def test_sizes_are_read_as_people_write_them(size):
    assert parse_size(size, "size") == 1 << 30
