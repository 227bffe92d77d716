"""Works out how many KV blocks fit in memory. It needs no torch."""

from typing import NamedTuple

from common_engine.config import EngineSettings
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.kv_cache.spec import count_recurrent_groups
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.support.sizes import format_size

# A process that runs a model needs this for the interpreter, torch, transformers and a step's activations.
RUNTIME_BYTES = 480 << 20
# A node whose model is in worker processes loads no torch, and needs only this for itself.
_NODE_BYTES = 150 << 20
# A drafter that does not share the model's process needs this on a GPU, for its CUDA context, graphs and activations.
_GPU_RUNTIME_BYTES = 2 << 30
# A sampler holds up to this many arrays of the logits' size, counting its token counts, logprobs and masks.
_SAMPLER_ARRAYS = 5
# By default the KV cache takes only this share of the free host memory, because other programs need memory too.
_DEFAULT_HOST_SHARE = 0.5
_MIN_DEFAULT_TOKENS = 256
# A vision tower needs this for transformers' models, one decoded photo and its activations.
_TOWER_RUNTIME_BYTES = 512 << 20
_TOWER_GPU_RUNTIME_BYTES = 3 << 30
# The scheduler keeps some state for each block, and a tiny model would fill a GPU with tens of millions of them.
_MAX_DEFAULT_BLOCKS = 1 << 20


class DrafterMemory(NamedTuple):
    """What a drafter needs. It lies on the node's first device."""

    weight_bytes: int = 0
    bytes_per_token: int = 0  # of its KV cache, which has a block beside each of the target model's
    has_own_runtime: bool = False  # whether it runs in another process than the target model


class MemoryPlan:
    """It counts the blocks of one KV cache group, and every group gets as many.

    The constructor raises StartupError for settings that do not suit the model.
    """

    def __init__(
        self,
        settings: EngineSettings,
        config: ModelConfig,
        drafter: DrafterMemory | None = None,
        adapter_bytes: int = 0,
        block_size: int | None = None,
    ) -> None:
        """A simulation may give a `block_size` that the kernels, and so the settings, do not take."""
        self._settings = settings
        self._config = config
        self._drafter = drafter or DrafterMemory()
        self._adapter_bytes = adapter_bytes
        self.parallel = ParallelLayout.of(settings, config)
        self.max_model_len = settings.max_model_len or _default_max_model_len(config)
        if self.max_model_len > config.max_position_embeddings:
            raise StartupError(
                f"--max-model-len is {self.max_model_len}. "
                f"Lower it to the model's {config.max_position_embeddings} or less."
            )
        self.layout = self.parallel.block_layout(config, block_size or settings.attention_block_size)
        block_size = self.layout.block_size
        num_groups = len(self.layout.groups)
        # This is the size of a block in every group, over all the workers. Some may hold copies of the same KV head.
        shard_pages = [worker.shard(self.layout).num_pages for worker in self.parallel.ranks]
        self.block_bytes = num_groups * self.layout.page_bytes * sum(shard_pages)
        # Every GPU holds as many blocks, so the one with the largest shard sets their number.
        self._fullest_gpu_share = max(shard_pages) / sum(shard_pages)
        self._drafter_block_bytes = num_groups * block_size * self._drafter.bytes_per_token
        # Every step in flight and every draft writes a state, and the state before them must stay.
        max_steps_in_flight = max(settings.pipeline_parallel_size, 2)
        has_state = count_recurrent_groups(self.layout.groups) > 0
        self.num_state_slots = 1 + max_steps_in_flight + settings.num_lookahead_tokens if has_state else 0
        # The longest sequence needs these blocks beside those of its own tokens.
        self.num_extra_blocks = self.num_state_slots + cdiv(config.max_encoder_len(self.max_model_len), block_size)
        min_default_blocks = cdiv(min(_MIN_DEFAULT_TOKENS, self.max_model_len), block_size) + self.num_extra_blocks
        self._min_default_bytes = min_default_blocks * self.block_bytes
        requested_bytes = settings.kv_cache_bytes
        if requested_bytes is not None and requested_bytes < (1 + self.num_extra_blocks) * self.block_bytes:
            smallest = "one sequence's state" if has_state else "the encoder's input" if config.encoder else "one block"
            raise StartupError(
                f"--kv-cache-size is {format_size(requested_bytes)}. "
                f"Raise it: {smallest} takes {format_size((1 + self.num_extra_blocks) * self.block_bytes)}."
            )
        self._min_bytes = min(self._min_default_bytes, requested_bytes or self._min_default_bytes)

    def blocks_in_host_memory(self, memory_bytes: int, swap_bytes: int = 0) -> int:
        """Returns the number of blocks on a CPU, where this node may take `memory_bytes` on each of its hosts."""
        settings = self._settings
        # From here on, every size is that of one data-parallel rank.
        memory_bytes = memory_bytes * settings.world_size // settings.local_world_size
        memory_bytes = int(memory_bytes * (settings.gpu_memory_utilization or 1))
        free_bytes = memory_bytes - self._host_bytes_without_kv_cache()
        if free_bytes > 0:
            check_swap(swap_bytes, free_bytes)
        free_bytes -= swap_bytes
        if free_bytes < self._min_bytes:
            missing_bytes = self._min_default_bytes - free_bytes
            raise StartupError(
                f"Too little memory: a node needs {format_size(memory_bytes + missing_bytes)} for this model in "
                f"{self._config.precision}, and has {format_size(memory_bytes)} left. "
                f"Free {format_size(missing_bytes)} more, or raise its container's limit by as much. "
                "Or run fewer nodes here, or choose a smaller model."
            )
        available_bytes = free_bytes * self.block_bytes // (self.block_bytes + self._drafter_block_bytes)
        max_blocks_per_seq = cdiv(self.max_model_len, self.layout.block_size) + self.num_extra_blocks
        max_useful_bytes = self.block_bytes * settings.max_num_seqs * max_blocks_per_seq
        share = 1 if settings.gpu_memory_utilization else _DEFAULT_HOST_SHARE
        default_bytes = max(min(self._min_default_bytes, available_bytes), int(available_bytes * share))
        return self._num_blocks(
            available_bytes, min(default_bytes, max_useful_bytes), limit="a node has left after the weights"
        )

    def blocks_on_gpus(self, free_bytes_per_gpu: int) -> int:
        """Returns the number of blocks on GPUs, given what profiling found to be free on each."""
        settings = self._settings
        drafter = self._drafter
        # A drafter in the model's own process has already been counted by the profiling.
        drafter_and_tower_bytes = 0
        if drafter.has_own_runtime:
            drafter_and_tower_bytes += drafter.weight_bytes + _GPU_RUNTIME_BYTES + _SAMPLER_ARRAYS * self._logits_bytes
        # The vision tower is loaded later, on the first GPU.
        if self._tower_bytes:
            drafter_and_tower_bytes += self._tower_bytes + _TOWER_GPU_RUNTIME_BYTES
        # With several hosts, that GPU also has those of other data-parallel ranks.
        num_sharing = sum(settings.drafter_gpu_of(dp_rank) == 0 for dp_rank in range(settings.data_parallel_size))
        free_bytes_per_gpu -= num_sharing * drafter_and_tower_bytes
        free_bytes_per_gpu -= self._moving_experts_bytes
        free_bytes = round(free_bytes_per_gpu / self._fullest_gpu_share)
        drafter_block_bytes = self._drafter_block_bytes * settings.world_size * num_sharing
        available_bytes = free_bytes * self.block_bytes // (self.block_bytes + drafter_block_bytes)
        if available_bytes < self._min_bytes:
            missing_bytes_per_gpu = (self._min_default_bytes - available_bytes) / settings.world_size
            raise StartupError(
                f"Too little GPU memory: after the weights and the largest step, each GPU lacks "
                f"{format_size(missing_bytes_per_gpu)} for a KV cache. Raise --gpu-memory-utilization "
                f"(this node has {settings.gpu_memory_fraction:.2g}) or --tensor-parallel-size, "
                "run fewer nodes on a GPU, or lower --max-num-batched-tokens."
            )
        return self._num_blocks(
            available_bytes,
            min(available_bytes, _MAX_DEFAULT_BLOCKS * self.block_bytes),
            limit="--gpu-memory-utilization leaves after the weights and the largest step",
        )

    @property
    def weight_bytes(self) -> int:
        """The size of the weights that the workers of one data-parallel rank hold together."""
        size = ModelSize(self._config)
        return size.weight_bytes - size.expert_bytes + self._expert_bytes

    @property
    def _logits_bytes(self) -> int:
        """The size of the largest step's logits, which is known only once the device has been chosen."""
        return 4 * self._settings.max_num_logits * self._config.vocab_size

    @property
    def _tower_bytes(self) -> int:
        media_encoder = self._config.media_encoder
        return media_encoder.num_params * DTYPE_BYTES[self._config.dtype] if media_encoder else 0

    @property
    def _expert_bytes(self) -> int:
        """The size of the experts that one data-parallel rank holds, with their copies."""
        moe = self._config.moe
        if not moe:
            return 0
        num_slots = moe.num_experts + self.parallel.num_redundant_experts
        return ModelSize(self._config).expert_bytes * num_slots // (moe.num_experts * self.parallel.dp_size)

    @property
    def _moving_experts_bytes(self) -> int:
        """While a layer is balanced, a worker may hold a second set of that layer's experts."""
        if not self._config.moe or not self.parallel.enable_eplb:
            return 0
        return self._expert_bytes // (len(self._config.moe.layers) * self.parallel.tp_size)

    def _host_bytes_without_kv_cache(self) -> int:
        size = ModelSize(self._config)
        total = self.weight_bytes + self._adapter_bytes + self._drafter.weight_bytes
        total += (RUNTIME_BYTES + self._moving_experts_bytes) * self._settings.world_size
        # For its penalties, each sampler has token counts that are as large as a step's logits.
        total += self._logits_bytes * (2 if self._settings.has_drafter_weights else 1)
        if self.parallel.pp_size > 1 and self._config.tie_word_embeddings:
            total += size.lm_head_bytes  # The first and the last stage each hold the tied weight.
        if self._drafter.has_own_runtime:
            total += RUNTIME_BYTES
        if self.parallel.num_workers > 1:
            total += _NODE_BYTES
        if self._config.media_encoder:
            total += self._settings.encoder_cache_bytes(self._config.media_bytes_per_token)
        if self._tower_bytes:
            total += self._tower_bytes + _TOWER_RUNTIME_BYTES
        return total

    def _num_blocks(self, available_bytes: int, default_bytes: int, *, limit: str) -> int:
        """`limit` completes the error's sentence "which is what ...", to say where `available_bytes` comes from."""
        kv_cache_bytes = self._settings.kv_cache_bytes or default_bytes
        if kv_cache_bytes > available_bytes:
            raise StartupError(
                f"Too little memory: --kv-cache-size is {format_size(kv_cache_bytes)}. "
                f"Lower it to {format_size(available_bytes)} or less, which is what {limit}."
            )
        return kv_cache_bytes // self.block_bytes


def _default_max_model_len(config: ModelConfig) -> int:
    """A pooling model is often trained on shorter inputs than its positions allow, and its files say how long."""
    trained_length = config.pooler.max_seq_length if config.pooler else None
    return min(config.max_position_embeddings, trained_length or config.max_position_embeddings)


def check_swap(swap_bytes: int, free_bytes: int) -> None:
    if swap_bytes > free_bytes:
        raise StartupError(
            f"Too little memory: --swap-space is {format_size(swap_bytes)}. "
            f"Lower it well below {format_size(free_bytes)}."
        )
