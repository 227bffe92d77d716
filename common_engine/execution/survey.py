"""All that can be known of an engine, and refused, before its weights are downloaded."""

from typing import NamedTuple

from common_engine.adapters.files import Adapter, find_adapters
from common_engine.checkpoint import Checkpoint
from common_engine.config import EngineSettings
from common_engine.errors import StartupError
from common_engine.execution.sizing import Sizing
from common_engine.models.catalog import read_config
from common_engine.models.config import DTYPE_BYTES, ModelConfig
from common_engine.speculation.drafter_files import DrafterFiles, find_drafter


class Survey(NamedTuple):
    config: ModelConfig
    drafter: DrafterFiles
    adapters: list[Adapter]
    sizing: Sizing

    @classmethod
    def of(cls, settings: EngineSettings, checkpoint: Checkpoint) -> "Survey":
        config = read_config(checkpoint, settings)
        if config.hosted and settings.deterministic:
            raise StartupError(
                f"{config.architecture} runs as transformers' own module, which cannot be --deterministic. Drop it."
            )
        drafter, adapters = find_drafter(settings, checkpoint, config), find_adapters(settings)
        largest = sorted((adapter.weights for adapter in adapters), reverse=True)[: settings.adapter_slots]
        sizing = Sizing(settings, config, drafter.footprint, sum(largest) * DTYPE_BYTES[config.dtype])
        return cls(config, drafter, adapters, sizing)
