"""All that can be known of an engine, and refused, before its weights are loaded."""

from pathlib import Path
from typing import NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.executor.drafter_files import DrafterFiles, find_drafter
from common_engine.loading.lora import LoRAAdapter, find_adapters
from common_engine.loading.model_config import read_config
from common_engine.loading.stored_weights import match_stored_weights
from common_engine.support.errors import StartupError
from common_engine.worker.memory_plan import MemoryPlan


class Preflight(NamedTuple):
    config: ModelConfig
    drafter: DrafterFiles
    adapters: list[LoRAAdapter]
    sizing: MemoryPlan
    files: tuple[Path, ...] = ()  # none before `with_weights`, and none for random weights

    @classmethod
    def of(cls, settings: EngineSettings, checkpoint: Checkpoint) -> "Preflight":
        """It does not download the model's weights."""
        config = read_config(checkpoint, settings)
        if config.hosted and settings.deterministic:
            raise StartupError(
                f"{config.architecture} runs as transformers' own module, which cannot be --deterministic. Drop it."
            )
        return cls._of_config(settings, checkpoint, config)

    def with_weights(self, settings: EngineSettings, checkpoint: Checkpoint) -> "Preflight":
        """Downloads the weights. What they hold can change the config, and so the sizes."""
        if settings.load_format == "dummy":
            return self
        files = checkpoint.with_weights().weight_files()
        config = match_stored_weights(self.config, checkpoint, settings)
        survey = self if config == self.config else self._of_config(settings, checkpoint, config)
        return survey._replace(files=tuple(files))

    @classmethod
    def _of_config(cls, settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig) -> "Preflight":
        drafter = find_drafter(settings, checkpoint, config)
        adapters = find_adapters(settings)
        largest = sorted((adapter.weights for adapter in adapters), reverse=True)[: settings.adapter_slots]
        sizing = MemoryPlan(settings, config, drafter.footprint, sum(largest) * DTYPE_BYTES[config.dtype])
        return cls(config, drafter, adapters, sizing)
