"""Builds an engine from its settings."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.distributed.device_selection import with_device
from common_engine.engine import Engine
from common_engine.executor.drafter_files import DrafterFiles
from common_engine.executor.multiproc.executor import MultiprocExecutor
from common_engine.executor.multiproc.local_workers import SingleHostWorkers, StartWorkers
from common_engine.executor.pooling_executor import PoolingExecutor
from common_engine.executor.preflight import Preflight
from common_engine.executor.step_executor import StepExecutor
from common_engine.executor.warm_up import open_warm
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig, KVCacheGroup
from common_engine.loading.fingerprint import model_fingerprint
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.loading.read_ahead import ReadAhead
from common_engine.media_encoder.loader import open_media_encoder
from common_engine.protocol.fingerprint import Fingerprint
from common_engine.protocol.request import Limits, Task
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduler.step_time import AttentionWindow
from common_engine.speculation.ngram import NgramProposer
from common_engine.speculation.proposer import Proposer
from common_engine.speculation.speculator import Speculator
from common_engine.support.digests import digest_of
from common_engine.support.errors import StartupError
from common_engine.support.resources import keep_freed_memory, usable_cores, usable_memory
from common_engine.support.sizes import format_size
from common_engine.worker.interface import LoadedModel, WorkerConfig
from common_engine.worker.memory_plan import MemoryPlan, check_swap
from common_engine.worker.weight_cache_entry import has_cached_weights

log = logging.getLogger("baton.engine")

# Latent attention goes through its context once for each token. With a larger token budget, a step at the end of a long
# prompt could take so long that the GPU would seem to have hung.
_MAX_DEFAULT_LATENT_TOKENS = 2048

# This makes the proposer, if there is one, given the number of KV blocks and the longest context.
_OpenProposer = Callable[[int, int], Proposer | None]


class LoadPlan(NamedTuple):
    preflight: Preflight
    worker_config: WorkerConfig
    num_blocks_per_group: int | None  # On GPUs, profiling decides this later.


def plan_load(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    memory_bytes: int,
    parsed: ParsedCheckpoint | None = None,
    swap_bytes: int = 0,
) -> LoadPlan:
    """Chooses the device, refuses what cannot work on this host, and downloads the weights."""
    has_default_token_budget = not settings.max_num_batched_tokens
    settings = with_device(settings)
    preflight = Preflight.of(settings, checkpoint, parsed.config if parsed else None)
    if has_default_token_budget and preflight.config.mla:
        token_budget = min(settings.max_num_batched_tokens, _MAX_DEFAULT_LATENT_TOKENS)
        settings = dataclasses.replace(settings, max_num_batched_tokens=token_budget)
    if settings.device == "cpu":
        # This refuses a model that is too large before it is downloaded.
        preflight.memory_plan.blocks_in_host_memory(memory_bytes, swap_bytes)
    check_swap(swap_bytes, memory_bytes // settings.data_parallel_size)
    preflight = preflight.with_weights(settings, checkpoint)
    plan = preflight.memory_plan
    num_blocks_per_group = plan.blocks_in_host_memory(memory_bytes, swap_bytes) if settings.device == "cpu" else None
    return LoadPlan(preflight, _worker_config(settings, checkpoint, preflight), num_blocks_per_group)


def load_engine(
    settings: EngineSettings,
    checkpoint: Checkpoint,
    *,
    parsed: ParsedCheckpoint | None = None,
    owns_process: bool = False,
    swap_bytes: int = 0,
    time_steps: bool = False,
    start_workers: StartWorkers | None = None,
    memory_bytes: int | None = None,
) -> Engine:
    """Loads the model and allocates the KV cache. The caller must close the engine's workers.

    With `owns_process`, torch's thread count and malloc's options are set too. With `time_steps` the engine keeps a
    step-time model, as one with speculative decoding always does. By default, workers are children of this process,
    and may use the memory that is free now.
    """
    if settings.data_parallel_size > 1 and not start_workers:
        raise StartupError("--data-parallel-size needs a router to place the requests. Use `baton up`, or drop it.")
    # Memory is measured first, because reading the config imports transformers and torch, which the plan allows for.
    memory_bytes = memory_bytes or usable_memory()
    preflight, worker_config, num_blocks_per_group = plan_load(settings, checkpoint, memory_bytes, parsed, swap_bytes)
    settings = worker_config.settings
    plan = preflight.memory_plan
    with contextlib.ExitStack() as on_failure:
        read_ahead = ReadAhead(preflight.files, prefetch=not has_cached_weights(worker_config, plan.parallel))
        on_failure.callback(read_ahead.cancel)
        model = _load_model(worker_config, plan, owns_process, start_workers, read_ahead)
        on_failure.callback(model.workers.close)
        open_proposer = _load_proposer(worker_config, preflight.drafter, model, owns_process)
        if num_blocks_per_group is None:
            num_blocks_per_group = plan.blocks_on_gpus(_profile_gpus(model, worker_config, open_proposer, plan))
        grammar_compiler = GrammarCompiler(parsed.vocabulary if parsed else checkpoint)
        engine = _build_engine(
            model, worker_config, preflight, num_blocks_per_group, read_ahead.digests(), grammar_compiler
        )
        engine.preload_loras()
        proposer = open_proposer(engine.config.kv_cache.num_blocks, engine.limits.context)
        model.finish_loading()
        if time_steps or proposer:
            step_timer = engine.start_timing_steps()
            if proposer:
                engine.add_hook(Speculator(step_timer, proposer, engine.config, settings.max_num_logits))
        model.start_serving()
        on_failure.pop_all()
    if owns_process and settings.device == "cpu":
        keep_freed_memory()
    _log_summary(engine, worker_config, num_blocks_per_group * plan.block_bytes)
    return engine


def _worker_config(settings: EngineSettings, checkpoint: Checkpoint, preflight: Preflight) -> WorkerConfig:
    threads_per_worker = max((settings.threads or usable_cores()) // settings.local_world_size, 1)
    engine_settings = EngineSettings(**settings.shared_with(EngineSettings))
    return WorkerConfig(
        settings=dataclasses.replace(engine_settings, threads=threads_per_worker),
        checkpoint=checkpoint,
        config=preflight.config,
        block_layout=preflight.memory_plan.layout,
        files=list(preflight.files),
        adapters=preflight.adapters,
        aux_layers=preflight.drafter.aux_layers,
    )


def _load_model(
    worker_config: WorkerConfig,
    plan: MemoryPlan,
    owns_process: bool,
    start_workers: StartWorkers | None,
    read_ahead: ReadAhead,
) -> LoadedModel:
    layout = plan.parallel
    if layout.num_workers > 1:
        if start_workers:
            processes = start_workers(worker_config, layout, read_ahead.digests)
        else:
            processes = SingleHostWorkers(worker_config, layout)
        return MultiprocExecutor(processes, layout, worker_config.block_layout)
    # A node whose model is in worker processes never imports torch.
    from common_engine.worker.worker import Worker, create_process_group

    return Worker.load(worker_config, create_process_group(worker_config, layout), owns_process=owns_process)


def _load_proposer(
    worker_config: WorkerConfig, drafter: DrafterFiles, model: LoadedModel, owns_process: bool
) -> _OpenProposer:
    if not worker_config.settings.has_drafter_weights:
        return lambda num_blocks, max_model_len: NgramProposer() if worker_config.settings.speculative else None
    from common_engine.executor.drafter_loader import DrafterLoader

    return DrafterLoader(worker_config, drafter, model, owns_process=owns_process).open


def _profile_gpus(
    model: LoadedModel, worker_config: WorkerConfig, open_proposer: _OpenProposer, plan: MemoryPlan
) -> int:
    """Runs the largest steps with a KV cache of one block, and returns the bytes that each GPU then has left."""
    proposer = open_proposer(1, plan.max_model_len)
    open_warm(model, worker_config.settings, worker_config.config, 1, plan.max_model_len)
    # The proposer lives until here, so that its memory counts towards the peak.
    del proposer
    return model.available_kv_cache_bytes()


def _build_engine(
    model: LoadedModel,
    worker_config: WorkerConfig,
    preflight: Preflight,
    num_blocks_per_group: int,
    file_digests: list[str],
    grammar_compiler: GrammarCompiler,
) -> Engine:
    settings = worker_config.settings
    config = worker_config.config
    layout = worker_config.block_layout
    num_state_slots = preflight.memory_plan.num_state_slots
    limits = Limits(
        vocab_size=config.vocab_size,
        max_model_len=preflight.memory_plan.max_model_len,
        kv_cache_tokens=(num_blocks_per_group - preflight.memory_plan.num_extra_blocks) * layout.block_size,
        takes_priorities=settings.scheduling_policy == "priority",
        adapters={adapter.name: adapter.digest for adapter in preflight.adapters},
        tasks=_tasks_of(config),
        max_encoder_len=config.max_encoder_len(preflight.memory_plan.max_model_len),
    )
    fingerprint = model_fingerprint(settings, config, file_digests, layout.block_size, model.info.page_layout)
    groups = layout.groups
    if preflight.drafter.config:
        # A drafter keeps its own KV under the first group's block ids, and may attend further back than the model.
        groups = (KVCacheGroup(FullAttentionSpec(), groups[0].layers), *groups[1:])
    kv_cache = KVCacheConfig(
        num_blocks_per_group * len(groups), layout.block_size, groups, num_state_slots, layout.parallel_variant
    )
    runner, memory = open_warm(model, settings, config, kv_cache.num_blocks, limits.context)
    executor: StepExecutor
    if config.pooler:
        executor = PoolingExecutor(runner, config.pooler.mode)
    else:
        executor = StepExecutor(runner, config.vocab_size, settings.max_num_logits)
    scheduler_config = _scheduler_config(worker_config, kv_cache, fingerprint, is_device_async=model.info.is_async)
    return Engine(
        Scheduler(scheduler_config, lockstep=model.lockstep),
        executor,
        model=model,
        memory=memory,
        limits=limits,
        media_encoder=open_media_encoder(settings, worker_config.checkpoint, config, fingerprint["weights"]),
        fingerprint=fingerprint,
        grammar_compiler=grammar_compiler,
    )


def _tasks_of(config: ModelConfig) -> frozenset[Task]:
    if config.pooler:
        return frozenset({Task.CLASSIFY if config.pooler.labels else Task.EMBED})
    tasks = frozenset({Task.GENERATE, Task.PREFILL})
    return tasks | {Task.ENCODE} if config.media_encoder else tasks


def _scheduler_config(
    worker_config: WorkerConfig, kv_cache: KVCacheConfig, fingerprint: Fingerprint, *, is_device_async: bool
) -> SchedulerConfig:
    settings = worker_config.settings
    size = ModelSize(worker_config.config)
    return SchedulerConfig(
        kv_cache=kv_cache,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        enable_prefix_caching=settings.enable_prefix_caching,
        fingerprint=digest_of(fingerprint),
        is_fcfs=settings.scheduling_policy == "fcfs",
        pp_size=settings.pipeline_parallel_size,
        # A pipeline samples on other devices than those that need the tokens next.
        async_scheduling=is_device_async and settings.pipeline_parallel_size == 1,
        num_lookahead_tokens=settings.num_lookahead_tokens,
        max_loras=settings.num_lora_slots,
        attention_window=AttentionWindow.of(size.attention_costs),
        expert_share=size.share_of_experts(settings.data_parallel_size),
    )


def _log_summary(engine: Engine, worker_config: WorkerConfig, kv_cache_bytes: int) -> None:
    settings = worker_config.settings
    config = worker_config.config
    limits = engine.limits
    details = [f"{engine.kernels} kernels"]
    if settings.device == "cuda":
        details.append(_count(settings.world_size, "GPU"))
    elif settings.world_size_across_dp > 1:
        details.append(f"{_count(settings.threads or 1, 'thread')} in each of {_count(settings.world_size, 'worker')}")
    else:
        details.append(_count(settings.threads or 1, "thread"))
    if settings.speculative:
        details.append(f"drafts by {settings.speculative_model or settings.speculative}")
    if worker_config.adapters:
        details.append(_count(len(worker_config.adapters), "adapter"))
    if config.transformers_backend:
        details.append(f"transformers' {config.architecture}")
    details.append(f"{format_size(kv_cache_bytes)} of KV ({limits.kv_cache_tokens:,} tokens)")
    weights = " with random weights" if settings.load_format == "dummy" else ""
    log.info(f"Loaded {settings.model}{weights} in {engine.fingerprint['dtype']}: {', '.join(details)}.")
    if config.is_multimodal and not config.media_encoder and not settings.language_model_only:
        log.warning(
            f"{settings.model} is multimodal, and Baton serves only its text: docs/images.md says what images need. "
            "--language-model-only confirms that."
        )
    if settings.attention_block_size != settings.block_size:
        log.info(f"A block has {settings.attention_block_size} tokens, as --attention-backend flash_attn requires.")
    if worker_config.block_layout.block_size != settings.attention_block_size:
        contents = "whole compressed entries" if config.compressed_attention else "a recurrent state"
        log.info(f"A block has {worker_config.block_layout.block_size:,} tokens, so that it can hold {contents}.")
    if worker_config.block_layout.parallel_variant:
        log.warning(
            "This model's cache does not divide evenly at these parallel sizes, so its blocks are laid out for them. "
            "This node can exchange KV only with nodes of the same sizes."
        )
    if limits.kv_cache_tokens < limits.max_model_len:
        log.warning(
            f"The KV cache limits a request to {limits.kv_cache_tokens:,} tokens. Raise --kv-cache-size for more."
        )


def _count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
