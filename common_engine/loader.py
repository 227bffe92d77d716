"""Builds an engine from its settings."""

import dataclasses
import logging

import torch

from common_engine.checkpoint import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine import BlockMemory, Engine
from common_engine.errors import StartupError
from common_engine.execution.runner import ModelRunner
from common_engine.execution.sizing import Sizing, size_engine
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.selection import select_kernels
from common_engine.models.config import ModelConfig
from common_engine.models.llama import Llama
from common_engine.models.rope import rotary_table
from common_engine.models.weights import Weights
from common_engine.protocol.fingerprint import Fingerprint, digest_of, file_digest
from common_engine.protocol.request import Limits
from common_engine.resources import usable_cores, usable_memory
from common_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from common_engine.settings import format_size
from common_engine.text.guide import GuideCompiler

log = logging.getLogger("baton.engine")


def load_engine(
    settings: EngineSettings, checkpoint: Checkpoint, *, owns_process: bool = False, swap_bytes: int = 0
) -> Engine:
    """With `owns_process`, torch's global thread count is set too."""
    config = ModelConfig.read(checkpoint, settings.dtype)
    sizing = size_engine(settings, config, usable_memory(), swap_bytes)
    checkpoint = checkpoint.with_weights()
    threads = settings.threads or usable_cores()
    kernels = select_kernels(
        settings.kernels, config.dtype, threads, settings.quantization, deterministic=settings.deterministic
    )
    if owns_process:
        # Beside the native threads, torch's own would only spin and take their cores.
        torch.set_num_threads(threads if kernels.name == "reference" else 1)

    model = Llama(config, Weights(checkpoint.weight_files(), kernels))
    try:
        pool = host_bytes(sizing.pool_bytes)
    except OSError:
        raise StartupError(
            f"Too little memory for {format_size(sizing.pool_bytes)} of KV. Lower --kv-cache-size."
        ) from None
    limits = Limits(
        vocab_size=config.vocab_size,
        max_model_len=sizing.max_model_len,
        pool_tokens=sizing.num_blocks * settings.block_size,
        takes_priorities=settings.scheduling_policy == "priority",
    )
    rotary = torch.from_numpy(rotary_table(config.rope, config.head_size, limits.context))
    attention = kernels.attention(sizing.layout, config.heads, pool.view(sizing.num_blocks, -1), rotary)
    fingerprint = _fingerprint(checkpoint, config, sizing, settings.quantization, kernels.page_layout)
    scheduling = SchedulerConfig(
        num_blocks=sizing.num_blocks,
        block_size=settings.block_size,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        enable_prefix_caching=settings.enable_prefix_caching,
        fingerprint=digest_of(fingerprint),
        first_come=settings.scheduling_policy == "fcfs",
    )
    log.info(
        f"Loaded {settings.model} in {fingerprint['dtype']}: {kernels.name} kernels, {threads} "
        f"thread{'s' * (threads > 1)}, {format_size(sizing.pool_bytes)} of KV ({limits.pool_tokens:,} tokens)."
    )
    if limits.pool_tokens < limits.max_model_len:
        log.warning(f"The KV pool limits a request to {limits.pool_tokens:,} tokens. Raise --kv-cache-size for more.")
    memory = BlockMemory(pool.numpy().data, sizing.layout.block_bytes)
    runner = ModelRunner(model, kernels, attention, -(-limits.context // settings.block_size))
    return Engine(Scheduler(scheduling), runner, limits, fingerprint, memory, kernels.name, GuideCompiler(checkpoint))


def _fingerprint(
    checkpoint: Checkpoint, config: ModelConfig, sizing: Sizing, quantization: str | None, page_layout: str
) -> Fingerprint:
    shape = dataclasses.asdict(config)
    del shape["max_positions"]
    return {
        "weights": digest_of([file_digest(path) for path in checkpoint.weight_files()]),
        "dtype": shape.pop("dtype") + (f"+{quantization}" if quantization else ""),
        "rope": digest_of(shape.pop("rope")),
        "shape": digest_of(shape),
        "block_size": str(sizing.layout.block_size),
        "layout": page_layout,
    }
