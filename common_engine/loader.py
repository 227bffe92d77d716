"""Builds an engine from its settings."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from common_engine.adapters.loader import AdapterLoader
from common_engine.checkpoint import Checkpoint
from common_engine.config import EngineSettings
from common_engine.devices.selection import with_device
from common_engine.engine import Engine
from common_engine.execution.executor import StepExecutor
from common_engine.execution.loaded import Blueprint, Loaded
from common_engine.execution.sizing import Sizing, check_swap
from common_engine.execution.step_meter import StepMeter
from common_engine.execution.survey import Survey
from common_engine.execution.warm_up import open_warm
from common_engine.execution.workers.split_model import SplitModel
from common_engine.protocol.fingerprint import (
    Fingerprint,
    digest_of,
    file_digest,
    random_weights_digest,
    weights_digest,
)
from common_engine.protocol.request import Limits
from common_engine.resources import usable_cores, usable_memory
from common_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from common_engine.settings import format_size
from common_engine.speculation.drafter_files import DrafterFiles
from common_engine.speculation.ngram import NgramProposer
from common_engine.speculation.proposer import Proposer
from common_engine.speculation.speculator import Speculator
from common_engine.text.guide import GuideCompiler

log = logging.getLogger("baton.engine")


# Makes a proposer, for a pool of so many blocks and a context of so many tokens.
_OpenProposer = Callable[[int, int], Proposer | None]


def load_engine(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    *,
    owns_process: bool = False,
    swap_bytes: int = 0,
    metered: bool = False,
) -> Engine:
    """With `owns_process`, torch's global thread count is set too. Its workers last until they are closed.

    A `metered` engine keeps a model of its step time, as any that speculates does.
    """
    # Reading the config imports transformers and torch, whose memory the sizing already allows for.
    memory = usable_memory()
    survey = Survey.of(settings, checkpoint)
    settings = with_device(settings)
    if settings.device == "cpu":
        # This refuses a model that is too large before it is downloaded.
        survey.sizing.blocks_in_host_memory(memory, swap_bytes)
    check_swap(swap_bytes, memory)
    survey = survey.with_weights(settings, checkpoint)
    sizing = survey.sizing
    num_blocks = sizing.blocks_in_host_memory(memory, swap_bytes) if settings.device == "cpu" else None
    threads = max((settings.threads or usable_cores()) // settings.workers, 1)
    own = dataclasses.replace(EngineSettings(**settings.shared_with(EngineSettings)), threads=threads)
    blueprint = Blueprint(own, checkpoint, survey.config, list(survey.files), survey.adapters)
    model = _load(blueprint, sizing, owns_process)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.workers.close)
        open_proposer = _load_proposer(blueprint, survey.drafter, model, owns_process)
        num_blocks = num_blocks or sizing.blocks_on_gpus(
            _profile(model, blueprint, open_proposer, sizing.max_model_len)
        )
        engine = _assemble(model, blueprint, survey, num_blocks)
        _preload_adapters(engine)
        proposer = open_proposer(num_blocks, engine.limits.context)
        model.workers.watch()
        if metered or proposer:
            meter = StepMeter(engine)
            executor = Speculator(meter, proposer, engine.scheduler.config, own.most_draws) if proposer else meter
            engine = dataclasses.replace(engine, executor=executor, meter=meter)
        on_failure.pop_all()
    _announce(engine, blueprint, num_blocks * sizing.block_bytes)
    return engine


def _load(blueprint: Blueprint, sizing: Sizing, owns_process: bool) -> Loaded:
    if blueprint.settings.workers > 1:
        return SplitModel(blueprint, sizing.split, sizing.page_bytes)
    from common_engine.execution.rank import Rank  # with workers, only they need torch

    return Rank.load(blueprint, sizing.split, owns_process=owns_process)


def _load_proposer(blueprint: Blueprint, drafter: DrafterFiles, model: Loaded, owns_process: bool) -> _OpenProposer:
    if not blueprint.settings.speculative_model:
        return lambda num_blocks, context: NgramProposer() if blueprint.settings.speculative else None
    from common_engine.speculation.drafter import Drafter

    return Drafter(blueprint, drafter, model, owns_process=owns_process).open


def _profile(model: Loaded, blueprint: Blueprint, open_proposer: _OpenProposer, context: int) -> int:
    """The room for a pool on each GPU, after a trial with one block."""
    trial = open_proposer(1, context), open_warm(model, blueprint.settings, blueprint.config.vocab_size, 1, context)
    del trial
    return model.room()


def _assemble(model: Loaded, blueprint: Blueprint, survey: Survey, num_blocks: int) -> Engine:
    settings = blueprint.settings
    config = blueprint.config
    traits = model.traits
    sizing = survey.sizing
    limits = Limits(
        vocab_size=config.vocab_size,
        max_model_len=sizing.max_model_len,
        pool_tokens=num_blocks * settings.block_size,
        takes_priorities=settings.scheduling_policy == "priority",
        adapters={adapter.name: adapter.digest for adapter in survey.adapters},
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
        # A pipeline draws on other devices than those that need the tokens next, and drafts need them on the host.
        runs_ahead=traits.queues_work and sizing.split.stages == 1 and not settings.speculative,
        lookahead=settings.lookahead,
        # A drafter keeps its own KV under the same block numbers, and may see further back.
        window=0 if survey.drafter.config else config.widest_window,
        adapter_slots=settings.adapter_slots,
    )
    runner, memory = open_warm(model, settings, config.vocab_size, num_blocks, limits.context)
    executor = StepExecutor(runner, config.vocab_size)
    parts = traits.kernels, GuideCompiler(blueprint.checkpoint), model.workers, AdapterLoader(model.load_adapter)
    return Engine(Scheduler(scheduling), executor, limits, fingerprint, memory, *parts)


def _preload_adapters(engine: Engine) -> None:
    slots = engine.scheduler.adapters
    for slot, digest in zip(list(slots.contents), dict.fromkeys(engine.limits.adapters.values()), strict=False):
        engine.adapters.load(slot, digest)
        slots.touch(slot, digest)


def _fingerprint(blueprint: Blueprint, page_layout: str) -> Fingerprint:
    settings = blueprint.settings
    shape = _traits(blueprint.config)
    for told_elsewhere in ("max_positions", "dtype", "kv_dtype", "rounds_to_int8", "rope"):
        shape.pop(told_elsewhere, None)
    checksums = [file_digest(path) for path in blueprint.files]
    return {
        "weights": weights_digest(checksums) if checksums else random_weights_digest(settings.device),
        "dtype": blueprint.config.precision,
        "rope": digest_of(blueprint.config.rope),
        "shape": digest_of(shape),
        "block_size": str(settings.block_size),
        "layout": page_layout,
    }


def _traits(config: Any) -> Any:
    """Fields that have their defaults are left out, so that a new one changes no earlier model's fingerprint."""
    if not dataclasses.is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return {field.name: _traits(value) for field, value in values if value != field.default}


def _announce(engine: Engine, blueprint: Blueprint, pool_bytes: int) -> None:
    settings = blueprint.settings

    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count > 1)}"

    means = counted(settings.workers, "GPU") if settings.device == "cuda" else counted(settings.threads or 1, "thread")
    if settings.device == "cpu" and settings.workers > 1:
        means += f" in each of {settings.workers} workers"
    means += f", drafts by {settings.speculative_model or settings.speculative}" if settings.speculative else ""
    means += f", {counted(len(blueprint.adapters), 'adapter')}" if blueprint.adapters else ""
    means += f", transformers' {blueprint.config.architecture}" if blueprint.config.hosted else ""
    limits = engine.limits
    weights = " with random weights" if settings.load_format == "dummy" else ""
    log.info(
        f"Loaded {settings.model}{weights} in {engine.fingerprint['dtype']}: {engine.kernels} kernels, {means}, "
        f"{format_size(pool_bytes)} of KV ({limits.pool_tokens:,} tokens)."
    )
    if limits.pool_tokens < limits.max_model_len:
        log.warning(f"The KV pool limits a request to {limits.pool_tokens:,} tokens. Raise --kv-cache-size for more.")
