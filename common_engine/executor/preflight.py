"""Finds out all that can be known of an engine before its weights are loaded, and refuses what cannot work."""

from pathlib import Path
from typing import NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.executor.drafter_files import DrafterFiles, find_drafter
from common_engine.kernels.cpu.variants import native_variants
from common_engine.loading.lora import LoRAAdapter, find_adapters
from common_engine.loading.model_config import read_config
from common_engine.loading.stored_weights import match_stored_weights
from common_engine.support.errors import StartupError
from common_engine.worker.memory_plan import MemoryPlan


class Preflight(NamedTuple):
    config: ModelConfig
    drafter: DrafterFiles
    adapters: list[LoRAAdapter]
    memory_plan: MemoryPlan
    files: tuple[Path, ...] = ()  # This is empty before `with_weights`, and for random weights.

    @classmethod
    def of(cls, settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig | None = None) -> "Preflight":
        """Reads the configs, unless the model's is given, but does not download the model's weights."""
        config = config or read_config(checkpoint, settings)
        if config.transformers_backend and settings.deterministic:
            raise StartupError(
                f"{config.architecture} runs on the Transformers backend, which cannot be --deterministic. Drop it."
            )
        if settings.quantization == "int4" and not native_variants():
            raise StartupError(
                "--quantization int4 needs Baton's C++ code, which is not built. Install a C++ compiler, then install "
                "Baton again."
            )
        has_kv_heads = any(config.attention) and not (config.mla or config.compressed_attention)
        if settings.attention_backend_name == "flash_attn" and not has_kv_heads:
            raise StartupError(
                f"{config.architecture} has no layer that --attention-backend flash_attn could run. Drop the flag."
            )
        _check_features(settings, config)
        return cls._of_config(settings, checkpoint, config)

    def with_weights(self, settings: EngineSettings, checkpoint: Checkpoint) -> "Preflight":
        """Downloads the weights. What they hold can change the config, and so the sizes."""
        if settings.load_format == "dummy":
            return self
        files = tuple(checkpoint.with_weights().weight_files())
        config = match_stored_weights(self.config, checkpoint, settings)
        if config == self.config and settings.speculative != "mtp":
            return self._replace(files=files)
        return self._of_config(settings, checkpoint, config, files)

    @classmethod
    def _of_config(
        cls, settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig, files: tuple[Path, ...] = ()
    ) -> "Preflight":
        drafter = find_drafter(settings, checkpoint, config, files)
        adapters = find_adapters(settings)
        adapter_sizes = [adapter.num_params for adapter in adapters]
        adapter_sizes += [_largest_runtime_adapter(settings, config)] * settings.num_lora_slots
        adapter_sizes.sort(reverse=True)
        # At worst, the largest adapters are all in memory at once.
        adapter_bytes = sum(adapter_sizes[: settings.num_lora_slots]) * DTYPE_BYTES[config.dtype]
        memory_plan = MemoryPlan(settings, config, drafter.memory, adapter_bytes)
        return cls(config, drafter, adapters, memory_plan, files)


def _largest_runtime_adapter(settings: EngineSettings, config: ModelConfig) -> int:
    """Estimates its parameters from the inputs and outputs of a layer's four attention and three MLP projections."""
    sizes_in_layer = 4 * 2 * config.hidden_size + 3 * (config.hidden_size + config.intermediate_size)
    return settings.runtime_lora_rank * config.num_layers * sizes_in_layer


def _check_features(settings: EngineSettings, config: ModelConfig) -> None:
    """Refuses the features that only a decoder has, or only a model that generates."""
    if settings.speculative and (config.pooler or config.encoder):
        raise StartupError("--speculative is for a decoder that generates text, and not for this model. Drop it.")
    if not config.has_encoder_layers:
        return
    if settings.num_lora_slots:
        raise StartupError(f"{config.architecture} has an encoder, and takes no adapters. Merge the adapter into it.")
    if settings.pipeline_parallel_size > 1:
        raise StartupError(f"{config.architecture} has an encoder, and no pipeline stages. Use --tensor-parallel-size.")
