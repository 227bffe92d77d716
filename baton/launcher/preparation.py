"""What `baton up` does with a model before it starts a node: checks it, downloads it, and divides the memory."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

from baton.config import UpSettings
from baton.launcher.cores import NodeCores
from baton.launcher.examples import Example, example_for
from common_engine.checkpoint.files import Checkpoint
from common_engine.checkpoint.pooling_files import read_pooler_config
from common_engine.config.model_config import ModelConfig
from common_engine.config.model_size import ModelSize
from common_engine.executor.preflight import Preflight
from common_engine.frontend.input_processor import InputProcessor
from common_engine.kernels.cpu.weight_cache import WeightCache
from common_engine.loading.model_config import read_config
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint, stamp_files
from common_engine.media_encoder.loader import check_takes_images
from common_engine.protocol.fingerprint import weights_digest
from common_engine.support.digests import file_digests
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from common_engine.worker.memory_plan import check_swap
from common_engine.worker.weight_cache_entry import uses_weight_cache

log = logging.getLogger("baton.up")

# This much memory is set aside for each router process, and each further model's tokeniser,
# before the rest is divided among the nodes.
_ROUTER_BYTES = 250 << 20


class PreparedModel(NamedTuple):
    settings: UpSettings  # for the children
    parsed: ParsedCheckpoint
    example: Example


def choose_pools(settings: UpSettings, *, is_alone: bool) -> UpSettings:
    """A pooling model has nothing to hand over, so it runs on the decode pool alone."""
    if read_pooler_config(Checkpoint.open(settings)) is None:
        return settings
    # Beside other models, these flags are meant for those.
    if is_alone and (settings.prefill or settings.placement == "remote"):
        raise StartupError(
            f"{settings.model} is a pooling model, and has no prefill pool. Use --decode for more nodes."
        )
    return dataclasses.replace(settings, prefill=0, placement="auto")


def prepare_models(
    models: Sequence[UpSettings], cores: Sequence[list[NodeCores]], memory_bytes: int
) -> list[PreparedModel]:
    free_bytes = max(0, memory_bytes - _ROUTER_BYTES * (models[0].api_server_count + len(models) - 1))
    return list(map(prepare_model, models, cores, _divide_memory(models, free_bytes)))


def _divide_memory(models: Sequence[UpSettings], free_bytes: int) -> list[int]:
    """Each model gets room for one copy of its weights, and the rest is divided equally among the nodes."""
    if len(models) == 1:
        return [free_bytes]
    weights = [ModelSize(read_config(Checkpoint.open(model), model)).packed_weight_bytes for model in models]
    if sum(weights) > free_bytes:
        return [free_bytes * each // sum(weights) for each in weights]
    per_node = (free_bytes - sum(weights)) // sum(model.num_nodes for model in models)
    return [each + per_node * model.num_nodes for each, model in zip(weights, models, strict=True)]


def prepare_model(settings: UpSettings, cores: list[NodeCores], free_bytes: int) -> PreparedModel:
    """Validates what it can before the weights download, and does once the work that every node would repeat."""
    checkpoint = Checkpoint.open(settings)
    file_stamps = stamp_files(checkpoint)
    preflight = Preflight.of(settings, checkpoint)
    if settings.encode:
        check_takes_images(settings.model, preflight.config)
    settings = _pin_commits(settings, checkpoint, preflight)
    input_processor = InputProcessor(checkpoint, settings)
    parsed = ParsedCheckpoint(preflight.config, input_processor.tokenizer.vocabulary(), file_stamps)
    memory_per_node = _memory_per_node(settings, preflight.config, cores, free_bytes)
    if settings.device == "cpu":
        preflight.memory_plan.blocks_in_host_memory(memory_per_node, settings.swap_bytes)
    check_swap(settings.swap_bytes, memory_per_node)
    preflight = preflight.with_weights(settings, checkpoint)
    settings = _check_weight_cache(settings, preflight.config, cores)
    memory_per_node = _memory_per_node(settings, preflight.config, cores, free_bytes)
    if settings.device == "cpu":  # On a GPU, each node sizes its KV cache by profiling.
        num_blocks = preflight.memory_plan.blocks_in_host_memory(memory_per_node, settings.swap_bytes)
        kv_cache_size = num_blocks * preflight.memory_plan.block_bytes
        settings = dataclasses.replace(settings, kv_cache_size=kv_cache_size, gpu_memory_utilization=None)
    if preflight.files:
        # A router that is restarted then still requires these weights, even if the folder has changed meanwhile.
        digest = weights_digest(file_digests(preflight.files))
        if settings.weights_digest not in (None, digest):
            raise StartupError(f"The weights of {settings.model} have the digest {digest}. Check --weights-digest.")
        settings = dataclasses.replace(settings, weights_digest=digest)
    example = example_for(input_processor.tasks, has_chat_template=input_processor.has_chat_template)
    return PreparedModel(settings, parsed, example)


def _count_copies_of_weights(cores: list[NodeCores]) -> int:
    """The weight cache has an entry for each NUMA node."""
    return len({tuple(node.cpus or ()) for node in cores})


def _fits_weight_cache(settings: UpSettings, config: ModelConfig, cores: list[NodeCores]) -> bool:
    total_bytes = _count_copies_of_weights(cores) * ModelSize(config).packed_weight_bytes
    return uses_weight_cache(settings, config) and total_bytes <= WeightCache(settings.weight_cache_bytes).capacity()


def _check_weight_cache(settings: UpSettings, config: ModelConfig, cores: list[NodeCores]) -> UpSettings:
    """Turns the cache off if it is too small, because the nodes would only evict each other's entries."""
    if not uses_weight_cache(settings, config) or _fits_weight_cache(settings, config, cores):
        return settings
    cache = WeightCache(settings.weight_cache_bytes)
    if capacity := cache.capacity():
        cause = f"The weights do not fit the weight cache's {format_size(capacity)}"
        remedy = "Raise --weight-cache-size, or set XDG_CACHE_HOME to a folder with more free space."
    else:
        cause = f"{cache.folder} is not a folder that can be written"
        remedy = "Set XDG_CACHE_HOME to another folder."
    log.warning(f"{cause}, so each node holds its own copy of the weights. {remedy}")
    return dataclasses.replace(settings, weight_cache_size=0)


def _memory_per_node(settings: UpSettings, config: ModelConfig, cores: list[NodeCores], free_bytes: int) -> int:
    """A node's plan counts the weights as its own, so the copies that sharing saves are added to the free memory."""
    if _fits_weight_cache(settings, config, cores):
        free_bytes += (settings.num_nodes - _count_copies_of_weights(cores)) * ModelSize(config).packed_weight_bytes
    return free_bytes // settings.num_nodes


def _pin_commits(settings: UpSettings, checkpoint: Checkpoint, preflight: Preflight) -> UpSettings:
    """Gives every child, and every restart of one, the same files wherever the hub's branches move."""
    draft_model = preflight.drafter.checkpoint
    return dataclasses.replace(
        settings,
        revision=checkpoint.commit,
        speculative_model=draft_model.pinned_name if draft_model else None,
        lora_modules=[f"{adapter.name}={adapter.source}" for adapter in preflight.adapters] or None,
    )
