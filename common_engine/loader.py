"""Builds an engine from its settings."""

import contextlib
import dataclasses
import logging

from common_engine.checkpoint import Checkpoint
from common_engine.config import EngineSettings
from common_engine.devices.selection import with_device
from common_engine.engine import Engine
from common_engine.errors import StartupError, first_line
from common_engine.execution.executor import Runner, StepExecutor
from common_engine.execution.loaded import Blueprint, Loaded
from common_engine.execution.sizing import Sizing, check_swap
from common_engine.execution.warm_up import warm_up
from common_engine.execution.workers.split_model import SplitModel
from common_engine.memory.blocks import BlockMemory
from common_engine.models.config import ModelConfig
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
    """With `owns_process`, torch's global thread count is set too. Its workers last until they are closed."""
    config = ModelConfig.read(checkpoint, settings.dtype)
    sizing, settings, memory = Sizing(settings, config), with_device(settings), usable_memory()
    # On a CPU this refuses a model that is too large before it is downloaded.
    num_blocks = sizing.blocks_in_host_memory(memory, swap_bytes) if settings.device == "cpu" else None
    check_swap(swap_bytes, memory)
    files = [] if settings.load_format == "dummy" else checkpoint.with_weights().weight_files()
    threads = max((settings.threads or usable_cores()) // settings.workers, 1)
    own = dataclasses.replace(EngineSettings(**settings.shared_with(EngineSettings)), threads=threads)
    blueprint = Blueprint(own, config, files)
    model = _load(blueprint, sizing, owns_process)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.workers.close)
        if num_blocks is None:
            _open(model, blueprint, 1, sizing.max_model_len)
            num_blocks = sizing.blocks_on_gpus(model.room())
        engine = _assemble(model, blueprint, sizing, num_blocks, GuideCompiler(checkpoint))
        model.workers.watch()
        on_failure.pop_all()
    _announce(engine, blueprint.settings, num_blocks * sizing.block_bytes)
    return engine


def _load(blueprint: Blueprint, sizing: Sizing, owns_process: bool) -> Loaded:
    if blueprint.settings.workers > 1:
        return SplitModel(blueprint, sizing.split, sizing.page_bytes)
    from common_engine.execution.rank import Rank  # with workers, only they need torch

    return Rank(blueprint, sizing.split, owns_process=owns_process)


def _open(model: Loaded, blueprint: Blueprint, num_blocks: int, context: int) -> tuple[Runner, BlockMemory]:
    runner, memory = model.open(num_blocks, context)
    if blueprint.settings.device == "cuda":
        try:
            warm_up(runner, memory, blueprint.settings, model.traits.replay_sizes, context, blueprint.config.vocab_size)
        except RuntimeError as error:
            if "out of memory" not in str(error):
                raise
            raise StartupError(
                "Too little GPU memory for the largest step. Lower --max-num-batched-tokens or --max-num-seqs, "
                f"or free the GPU ({first_line(error)[:200]})."
            ) from None
    return runner, memory


def _assemble(model: Loaded, blueprint: Blueprint, sizing: Sizing, num_blocks: int, guides: GuideCompiler) -> Engine:
    settings, config, traits = blueprint.settings, blueprint.config, model.traits
    limits = Limits(
        vocab_size=config.vocab_size,
        max_model_len=sizing.max_model_len,
        pool_tokens=num_blocks * settings.block_size,
        takes_priorities=settings.scheduling_policy == "priority",
    )
    fingerprint = _fingerprint(blueprint, traits.page_layout)
    scheduling = SchedulerConfig(
        num_blocks=num_blocks,
        block_size=settings.block_size,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        enable_prefix_caching=settings.enable_prefix_caching,
        fingerprint=digest_of(fingerprint),
        first_come=settings.scheduling_policy == "fcfs",
        stages=sizing.split.stages,
        # In a pipeline, tokens are drawn on other devices than those that need them next.
        runs_ahead=traits.queues_work and sizing.split.stages == 1,
    )
    runner, memory = _open(model, blueprint, num_blocks, limits.context)
    executor = StepExecutor(runner, config.vocab_size)
    return Engine(Scheduler(scheduling), executor, limits, fingerprint, memory, traits.kernels, guides, model.workers)


def _fingerprint(blueprint: Blueprint, page_layout: str) -> Fingerprint:
    settings, shape = blueprint.settings, dataclasses.asdict(blueprint.config)
    del shape["max_positions"]
    # Each kind of device has its own random numbers.
    weights = [file_digest(path) for path in blueprint.files] or f"random on {settings.device}"
    return {
        "weights": digest_of(weights),
        "dtype": shape.pop("dtype") + (f"+{settings.quantization}" if settings.quantization else ""),
        "rope": digest_of(shape.pop("rope")),
        "shape": digest_of(shape),
        "block_size": str(settings.block_size),
        "layout": page_layout,
    }


def _announce(engine: Engine, settings: EngineSettings, pool_bytes: int) -> None:
    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count > 1)}"

    means = counted(settings.workers, "GPU") if settings.device == "cuda" else counted(settings.threads or 1, "thread")
    if settings.device == "cpu" and settings.workers > 1:
        means += f" in each of {settings.workers} workers"
    limits, weights = engine.limits, " with random weights" * (settings.load_format == "dummy")
    log.info(
        f"Loaded {settings.model}{weights} in {engine.fingerprint['dtype']}: {engine.kernels} kernels, {means}, "
        f"{format_size(pool_bytes)} of KV ({limits.pool_tokens:,} tokens)."
    )
    if limits.pool_tokens < limits.max_model_len:
        log.warning(f"The KV pool limits a request to {limits.pool_tokens:,} tokens. Raise --kv-cache-size for more.")
