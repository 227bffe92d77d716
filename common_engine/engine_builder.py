"""Builds an engine from its settings."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.distributed.device_selection import with_device
from common_engine.engine import Engine
from common_engine.executor.drafter_files import DrafterFiles
from common_engine.executor.multiproc.executor import MultiprocExecutor
from common_engine.executor.preflight import Preflight
from common_engine.executor.step_executor import StepExecutor
from common_engine.executor.warm_up import open_warm
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, KVCacheGroup, SlidingWindowSpec
from common_engine.loading.fingerprint import model_fingerprint
from common_engine.protocol.request import Limits
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.speculation.ngram import NgramProposer
from common_engine.speculation.proposer import Proposer
from common_engine.speculation.speculator import Speculator
from common_engine.support.digests import digest_of
from common_engine.support.resources import usable_cores, usable_memory
from common_engine.support.sizes import format_size
from common_engine.worker.interface import LoadedModel, WorkerConfig
from common_engine.worker.memory_plan import MemoryPlan, check_swap

log = logging.getLogger("baton.engine")


# Makes a proposer, for a pool of so many blocks and a context of so many tokens.
_OpenProposer = Callable[[int, int], Proposer | None]


def load_engine(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    *,
    owns_process: bool = False,
    swap_bytes: int = 0,
    time_steps: bool = False,
) -> Engine:
    """With `owns_process`, torch's global thread count is set too. Its workers last until they are closed.

    With `time_steps` the engine keeps a model of its step time, as any that speculates does.
    """
    # Reading the config imports transformers and torch, whose memory the sizing already allows for.
    memory = usable_memory()
    survey = Preflight.of(settings, checkpoint)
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
    worker_config = WorkerConfig(own, checkpoint, survey.config, list(survey.files), survey.adapters)
    model = _load(worker_config, sizing, owns_process)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.workers.close)
        open_proposer = _load_proposer(worker_config, survey.drafter, model, owns_process)
        num_blocks = num_blocks or sizing.blocks_on_gpus(
            _profile(model, worker_config, open_proposer, sizing.max_model_len)
        )
        engine = _assemble(model, worker_config, survey, num_blocks, open_proposer, time_steps=time_steps)
        on_failure.pop_all()
    _announce(engine, worker_config, num_blocks * sizing.block_bytes)
    return engine


def _load(worker_config: WorkerConfig, sizing: MemoryPlan, owns_process: bool) -> LoadedModel:
    if worker_config.settings.workers > 1:
        return MultiprocExecutor(worker_config, sizing.split, sizing.page_bytes)
    from common_engine.worker.worker import Worker  # with workers, only they need torch

    return Worker.load(worker_config, sizing.split, owns_process=owns_process)


def _load_proposer(
    worker_config: WorkerConfig, drafter: DrafterFiles, model: LoadedModel, owns_process: bool
) -> _OpenProposer:
    if not worker_config.settings.speculative_model:
        return lambda num_blocks, context: NgramProposer() if worker_config.settings.speculative else None
    from common_engine.executor.drafter_loader import DrafterLoader

    return DrafterLoader(worker_config, drafter, model, owns_process=owns_process).open


def _profile(model: LoadedModel, worker_config: WorkerConfig, open_proposer: _OpenProposer, context: int) -> int:
    """The room for a pool on each GPU, after a trial with one block."""
    trial = (
        open_proposer(1, context),
        open_warm(model, worker_config.settings, worker_config.config.vocab_size, 1, context),
    )
    del trial
    return model.room()


def _assemble(
    model: LoadedModel,
    worker_config: WorkerConfig,
    survey: Preflight,
    num_blocks: int,
    open_proposer: _OpenProposer,
    *,
    time_steps: bool,
) -> Engine:
    settings = worker_config.settings
    config = worker_config.config
    traits = model.traits
    sizing = survey.sizing
    limits = Limits(
        vocab_size=config.vocab_size,
        max_model_len=sizing.max_model_len,
        kv_cache_tokens=num_blocks * settings.block_size,
        takes_priorities=settings.scheduling_policy == "priority",
        adapters={adapter.name: adapter.digest for adapter in survey.adapters},
    )
    fingerprint = model_fingerprint(worker_config.settings, config, worker_config.files, traits.page_layout)
    # A drafter keeps its own KV under the same block ids, and may attend further back.
    window = 0 if survey.drafter.config else config.widest_window
    group = KVCacheGroup(SlidingWindowSpec(window) if window else FullAttentionSpec())
    scheduler_config = SchedulerConfig(
        kv_cache=KVCacheConfig(num_blocks, settings.block_size, (group,)),
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        enable_prefix_caching=settings.enable_prefix_caching,
        fingerprint=digest_of(fingerprint),
        is_fcfs=settings.scheduling_policy == "fcfs",
        pp_size=sizing.split.pp_size,
        # A pipeline samples on other devices than those that need the tokens next, and drafts need them on the host.
        async_scheduling=traits.queues_work and sizing.split.pp_size == 1 and not settings.speculative,
        num_lookahead_tokens=settings.lookahead,
        max_loras=settings.adapter_slots,
    )
    scheduler = Scheduler(scheduler_config)
    runner, memory = open_warm(model, settings, config.vocab_size, num_blocks, limits.context)
    executor = StepExecutor(runner, config.vocab_size)
    grammar_compiler = GrammarCompiler(worker_config.checkpoint)
    engine = Engine(
        scheduler,
        executor,
        model=model,
        memory=memory,
        limits=limits,
        fingerprint=fingerprint,
        grammar_compiler=grammar_compiler,
    )
    engine.preload_loras()
    proposer = open_proposer(num_blocks, limits.context)
    model.workers.watch()
    if time_steps or proposer:
        step_timer = engine.start_timing_steps()
        if proposer:
            engine.add_hook(Speculator(step_timer, proposer, scheduler_config, settings.most_draws))
    return engine


def _announce(engine: Engine, worker_config: WorkerConfig, pool_bytes: int) -> None:
    settings = worker_config.settings

    def counted(count: int, noun: str) -> str:
        return f"{count} {noun}{'s' * (count > 1)}"

    means = counted(settings.workers, "GPU") if settings.device == "cuda" else counted(settings.threads or 1, "thread")
    if settings.device == "cpu" and settings.workers > 1:
        means += f" in each of {settings.workers} workers"
    means += f", drafts by {settings.speculative_model or settings.speculative}" if settings.speculative else ""
    means += f", {counted(len(worker_config.adapters), 'adapter')}" if worker_config.adapters else ""
    means += f", transformers' {worker_config.config.architecture}" if worker_config.config.transformers_backend else ""
    limits = engine.limits
    weights = " with random weights" if settings.load_format == "dummy" else ""
    log.info(
        f"Loaded {settings.model}{weights} in {engine.fingerprint['dtype']}: {engine.kernels} kernels, {means}, "
        f"{format_size(pool_bytes)} of KV ({limits.kv_cache_tokens:,} tokens)."
    )
    if limits.kv_cache_tokens < limits.max_model_len:
        log.warning(
            f"The KV pool limits a request to {limits.kv_cache_tokens:,} tokens. Raise --kv-cache-size for more."
        )
