import pytest

from common_engine.checkpoint import Checkpoint
from common_engine.config import EngineSettings
from common_engine.errors import StartupError
from common_engine.execution.sizing import RUNTIME_BYTES, size_engine
from common_engine.models.config import ModelConfig
from common_engine.resources import usable_cores, usable_memory
from common_engine.settings import parse_size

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


def test_the_pool_is_sized_from_the_memory_that_is_left(tiny_model):
    config = ModelConfig.read(Checkpoint.open(EngineSettings(model=str(tiny_model))))
    base = RUNTIME_BYTES + config.weight_bytes()
    assert size_engine(EngineSettings(), config, base + 100 * MIB).pool_bytes == 50 * MIB
    assert size_engine(EngineSettings(kv_cache_size="80MiB"), config, base + 100 * MIB).pool_bytes == 80 * MIB
    with pytest.raises(StartupError, match="Lower it to 100 MiB"):
        size_engine(EngineSettings(kv_cache_size="1GiB"), config, base + 100 * MIB)
    with pytest.raises(StartupError, match="Too little memory: a node needs"):
        size_engine(EngineSettings(), config, base)


@pytest.mark.parametrize("size", ["1GiB", "1 gb", "1G", "1Gi", "1024MiB", "1.0 GB", 1 << 30])
def test_sizes_are_read_as_people_write_them(size):
    assert parse_size(size, "size") == 1 << 30
