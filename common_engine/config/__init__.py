"""The settings of the engine and the cluster, in groups. Each field is also a flag, a variable and a YAML key."""

from common_engine.config.cache import STRIP, CacheSettings, TransferSettings
from common_engine.config.cluster import ClusterSettings, LogSettings
from common_engine.config.engine import EngineSettings, NodeSettings, RoleMode, RoleSettings
from common_engine.config.lora import LoRASettings
from common_engine.config.media import EncoderCacheSettings, InputSettings, MediaInputSettings
from common_engine.config.model import (
    DEFAULT_MODEL,
    LOAD_QUANT_GROUP_SIZES,
    QUANT_GROUP_MULTIPLE,
    ChatTemplateSettings,
    GenerationConfigSettings,
    LoadQuantization,
    ModelSettings,
    PrecisionSettings,
    ServedNameSettings,
)
from common_engine.config.parallel import (
    FLASH_ATTENTION_BLOCK_SIZE,
    MAX_PARALLEL_SIZE,
    AttentionBackend,
    DeviceSettings,
    HostSettings,
    ParallelSettings,
)
from common_engine.config.scheduler import SchedulerSettings
from common_engine.config.speculative import SpeculativeSettings

__all__ = [
    "DEFAULT_MODEL",
    "FLASH_ATTENTION_BLOCK_SIZE",
    "LOAD_QUANT_GROUP_SIZES",
    "MAX_PARALLEL_SIZE",
    "QUANT_GROUP_MULTIPLE",
    "STRIP",
    "AttentionBackend",
    "CacheSettings",
    "ChatTemplateSettings",
    "ClusterSettings",
    "DeviceSettings",
    "EncoderCacheSettings",
    "EngineSettings",
    "GenerationConfigSettings",
    "HostSettings",
    "InputSettings",
    "LoRASettings",
    "LoadQuantization",
    "LogSettings",
    "MediaInputSettings",
    "ModelSettings",
    "NodeSettings",
    "ParallelSettings",
    "PrecisionSettings",
    "RoleMode",
    "RoleSettings",
    "SchedulerSettings",
    "ServedNameSettings",
    "SpeculativeSettings",
    "TransferSettings",
]
