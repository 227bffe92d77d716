"""Decides whether a worker keeps its packed weights in the cache on disk, and under which key. It needs no torch."""

import contextlib
import functools
import hashlib
import importlib.metadata
from pathlib import Path

import common_engine
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.kernels.cpu.variants import native_variant_for
from common_engine.kernels.cpu.weight_cache import CachedWeights, WeightCache
from common_engine.support.digests import digest_of, file_stamp
from common_engine.support.resources import numa_nodes
from common_engine.worker.interface import WorkerConfig


def uses_weight_cache(settings: EngineSettings, config: ModelConfig) -> bool:
    # A checkpoint's own code can change what is loaded, and no key covers it.
    may_run_remote_code = settings.trust_remote_code and config.transformers_backend is not None
    has_stored_weights = settings.load_format != "dummy"
    is_packed = native_variant_for(settings) is not None
    # The cache is read-only, and an expert that moves overwrites another.
    is_fixed = has_stored_weights and not settings.enable_eplb
    return bool(settings.weight_cache_bytes) and is_packed and is_fixed and not may_run_remote_code


def has_cached_weights(worker_config: WorkerConfig, parallel: ParallelLayout) -> bool:
    settings = worker_config.settings
    cache = WeightCache(settings.weight_cache_bytes)
    return uses_weight_cache(settings, worker_config.config) and cache.has(_key(worker_config, parallel))


def open_cached_weights(
    worker_config: WorkerConfig, parallel: ParallelLayout
) -> contextlib.AbstractContextManager[CachedWeights | None]:
    settings = worker_config.settings
    if not uses_weight_cache(settings, worker_config.config):
        return contextlib.nullcontext()
    expected_bytes = ModelSize(worker_config.config).packed_weight_bytes // settings.world_size_across_dp
    return WeightCache(settings.weight_cache_bytes).open(_key(worker_config, parallel), expected_bytes)


def _key(worker_config: WorkerConfig, parallel: ParallelLayout) -> str:
    """Covers all that a `ModelContext` is made from, and the code that builds a model from it."""
    settings = worker_config.settings
    return digest_of(
        {
            "code": _code_digest(),
            "transformers": importlib.metadata.version("transformers"),
            "variant": native_variant_for(settings),
            "files": [file_stamp(path) for path in worker_config.files],
            "config": repr(worker_config.config),
            "parallel": repr(parallel),
            "block_size": worker_config.block_layout.block_size,
            "adapters": [adapter.digest for adapter in worker_config.adapters],
            "runtime_lora_rank": settings.runtime_lora_rank,
            "enforce_eager": settings.enforce_eager,
            # A page of the page cache lies on one NUMA node, so each of those gets a copy.
            "numa_nodes": sorted(numa_nodes()),
        }
    )


@functools.cache
def _code_digest() -> str:
    from common_engine.kernels.cpu import _native

    sources = sorted(Path(common_engine.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256()
    for path in [*sources, Path(_native.__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
