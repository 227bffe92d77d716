"""One process's part of the model, on its device. With no parallelism, that is the whole model."""

import contextlib
from collections.abc import Iterator

import torch

from common_engine.config import AttentionBackend, EngineSettings
from common_engine.distributed.cuda import CudaDevice, open_device
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.attention_check import AttentionKind, check_attention
from common_engine.kernels.cpu.weight_cache import CachedWeights
from common_engine.kernels.interface import Kernels
from common_engine.kernels.selection import select_kernels
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.loading.model_loader import load_model, open_weights
from common_engine.loading.progress import LoadProgress
from common_engine.models.aux_hidden_states import WithAuxHiddenStates
from common_engine.models.expert_parallel_model import ExpertParallelModel
from common_engine.models.interfaces import Model
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.support.sizes import format_size
from common_engine.worker.adapter_loader import AdapterLoader
from common_engine.worker.graph_runner import BufferSizes
from common_engine.worker.interface import ThisProcess, WorkerConfig, WorkerInfo
from common_engine.worker.model_runner import ModelRunner
from common_engine.worker.weight_cache_entry import open_cached_weights


class Worker:
    """Holds a model's weights, and makes the KV cache and the `ModelRunner` for it."""

    lockstep = None

    def __init__(
        self,
        settings: EngineSettings,
        ctx: ModelContext,
        model: Model,
        *,
        takes_hidden_states: bool = False,
        aux_layers: tuple[int, ...] = (),
        adapters: AdapterLoader | None = None,
    ) -> None:
        """With `takes_hidden_states`, each token comes with a hidden state, as in a later pipeline stage or EAGLE.

        The outputs of `aux_layers` are returned beside the final hidden states.
        """
        self._settings = settings
        self._ctx = ctx
        self._model_to_run = model
        input_hidden_size = ctx.config.num_residual_streams * ctx.config.hidden_size
        if aux_layers:
            self._model_to_run = WithAuxHiddenStates(ctx, model, aux_layers)
            input_hidden_size = self._model_to_run.input_hidden_size
        self._adapters = adapters
        self.expert_parallel = None
        if ctx.expert_layers:
            self.expert_parallel = ExpertParallelModel(ctx, self._model_to_run, settings)
            self._model_to_run = self.expert_parallel
        self._input_hidden_size = input_hidden_size if takes_hidden_states else None
        self.kernels = ctx.kernels
        self.model = model
        self.workers = ThisProcess()
        capture_sizes = []
        if not (settings.enforce_eager or ctx.requires_eager):
            max_num_tokens = (
                settings.max_num_batched_tokens if self.kernels.captures_prefill else settings.max_num_logits
            )
            capture_sizes = self.kernels.capture_sizes(
                min(max_num_tokens, settings.max_cudagraph_capture_size), has_collectives=ctx.parallel.tp_size > 1
            )
        # Triton's interpreter is too slow for the check, and has its own tests.
        if settings.device == "cuda" or settings.attention_backend_name == "flash_attn":
            _check_attention_backend(ctx, settings.attention_backend_name)
        self.info = WorkerInfo(
            self.kernels.name, self.kernels.page_layout, self.kernels.is_async, capture_sizes, ctx.block_layout
        )
        self.kernels.device.begin_profile()

    @classmethod
    def load(cls, worker_config: WorkerConfig, process_group: ProcessGroup, *, owns_process: bool) -> "Worker":
        with open_cached_weights(worker_config, process_group.layout) as cached_weights:
            kernels = open_kernels(worker_config, owns_process=owns_process, cached_weights=cached_weights)
            return cls._load_with(worker_config, kernels, process_group)

    @classmethod
    def _load_with(cls, worker_config: WorkerConfig, kernels: Kernels, process_group: ProcessGroup) -> "Worker":
        settings = worker_config.settings
        config = worker_config.config
        parallel = process_group.layout
        adapters = AdapterLoader(worker_config, parallel)
        stage_bytes = sum(path.stat().st_size for path in worker_config.files) // parallel.pp_size
        with (
            explain_out_of_memory("the weights. Raise --tensor-parallel-size, or choose a smaller model"),
            contextlib.closing(LoadProgress(stage_bytes)) as progress,
        ):
            # The workers load at about the same pace, so the first stands for all.
            shown_progress = progress if parallel.global_rank == 0 else None
            weights = open_weights(config, worker_config.files, kernels.device.torch_device, shown_progress)
            ctx = ModelContext(config, weights, kernels, process_group, worker_config.block_layout, adapters.manager)
            ctx.requires_eager = settings.enforce_eager
            model = load_model(ctx, worker_config.checkpoint)
        adapters.check_initial_adapters()
        worker = cls(
            settings,
            ctx,
            model,
            takes_hidden_states=not parallel.is_first,
            aux_layers=worker_config.aux_layers,
            adapters=adapters,
        )
        # The steps' stream clears the adapter slots, and loading an adapter does not wait for that stream.
        kernels.device.synchronize()
        return worker

    def check_adapter(self, digest: str, source: str) -> None:
        assert self._adapters
        self._adapters.check(digest, source)

    def load_adapter(self, slot: int, digest: str, source: str) -> None:
        assert self._adapters
        self._adapters.load(slot, digest, source)

    def open(self, num_blocks: int, max_model_len: int) -> tuple[ModelRunner, KVCacheBuffer]:
        """Allocates a KV cache. The runner from any earlier call must not be used again."""
        ctx = self._ctx
        layout = ctx.block_layout
        kv_cache_bytes = num_blocks * ctx.kv_shard.num_pages * layout.page_bytes
        with explain_out_of_memory(f"{format_size(kv_cache_bytes)} of KV. Lower --kv-cache-size"):
            kv_cache, buffer = self.kernels.allocate_kv_cache(num_blocks, ctx.kv_shard, layout.page_bytes)
        ctx.bind_kv_cache(self.kernels, kv_cache, max_model_len)
        runner = ModelRunner(
            self._model_to_run,
            self.kernels,
            ctx.process_group,
            BufferSizes(
                capture_sizes=self.info.capture_sizes,
                max_num_seqs=self._settings.max_num_logits,
                num_kv_cache_groups=len(layout.groups),
                block_size=layout.block_size,
                max_blocks_per_seq=cdiv(max_model_len, layout.block_size),
                input_hidden_size=self._input_hidden_size,
                has_mrope=ctx.config.has_mrope,
            ),
            ctx.config,
        )
        # The steps' stream clears the KV cache, and transfers do not wait for that stream.
        self.kernels.device.synchronize()
        return runner, buffer

    def available_kv_cache_bytes(self) -> int:
        assert isinstance(self.kernels.device, CudaDevice)
        return self.kernels.device.available_kv_cache_bytes(self._settings.gpu_memory_fraction)

    def finish_loading(self) -> None:
        """A model in this process has no watchdog to start, and no other rank to wait for."""

    def start_serving(self) -> None:
        """A model in this process counts no experts' tokens."""

    def set_idle(self) -> None:
        """No other rank waits for a model in this process."""


def create_process_group(worker_config: WorkerConfig, layout: ParallelLayout) -> ProcessGroup:
    settings = worker_config.settings
    may_split_sums = settings.uses_triton and not settings.deterministic
    return ProcessGroup(layout, getattr(torch, worker_config.config.dtype) if may_split_sums else None)


def open_kernels(
    worker_config: WorkerConfig, *, owns_process: bool, cached_weights: CachedWeights | None = None
) -> Kernels:
    """With `owns_process`, torch's global thread count is set too."""
    settings = worker_config.settings
    num_threads = settings.threads or 1
    kernels = select_kernels(
        settings.kernels,
        worker_config.config.dtype,
        num_threads,
        device=open_device(settings.device),
        deterministic=settings.deterministic,
        attention_backend=settings.attention_backend_name,
        shared_cores=settings.shared_cores,
        cached_weights=cached_weights,
    )
    if owns_process:
        # Beside the native kernels' threads, torch's own would only spin and take their cores.
        torch.set_num_threads(num_threads if kernels.name == "reference" else 1)
    return kernels


def _check_attention_backend(ctx: ModelContext, backend: AttentionBackend) -> None:
    """Checks one layer of each distinct kind."""
    layers = [layer for layer in ctx.cache_layers if isinstance(layer, Attention)]
    distinct = {
        (layer.layout, layer.rotary_emb.rotary_dim, layer.options._replace(sinks=None, relative_bias=None)): layer
        for layer in layers
    }
    dtype = getattr(torch, ctx.config.dtype)
    for layer in distinct.values():
        kind = AttentionKind(layer.layout, layer.num_heads, dtype, layer.rotary_emb.rotary_dim, layer.options)
        check_attention(ctx.kernels, backend, kind)


@contextlib.contextmanager
def explain_out_of_memory(what_and_remedy: str) -> Iterator[None]:
    """Turns a failed allocation into a StartupError that reads "Too little memory for `what_and_remedy`."."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"Too little GPU memory for {what_and_remedy}.") from None
    except OSError:
        raise StartupError(f"Too little memory for {what_and_remedy}.") from None
