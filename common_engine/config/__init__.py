"""The settings of the engine and the cluster, in groups. Each field is also a flag, a variable and a YAML key."""

from common_engine.config.cache import STRIP, CacheSettings, TransferSettings
from common_engine.config.cluster import ClusterSettings, LogSettings
from common_engine.config.engine import EngineSettings, NodeSettings
from common_engine.config.lora import LoRASettings
from common_engine.config.model import (
    DEFAULT_MODEL,
    LOAD_QUANT_GROUP_SIZE,
    QUANT_GROUP_MULTIPLE,
    ChatTemplateSettings,
    LoadQuantization,
    ModelSettings,
    PrecisionSettings,
)
from common_engine.config.parallel import MAX_PARALLEL_SIZE, DeviceSettings, ParallelSettings
from common_engine.config.scheduler import SchedulerSettings
from common_engine.config.speculative import MAX_DECODE_QUERY_LEN, SpeculativeSettings

__all__ = [
    "DEFAULT_MODEL",
    "LOAD_QUANT_GROUP_SIZE",
    "MAX_DECODE_QUERY_LEN",
    "MAX_PARALLEL_SIZE",
    "QUANT_GROUP_MULTIPLE",
    "STRIP",
    "CacheSettings",
    "ChatTemplateSettings",
    "ClusterSettings",
    "DeviceSettings",
    "EngineSettings",
    "LoRASettings",
    "LoadQuantization",
    "LogSettings",
    "ModelSettings",
    "NodeSettings",
    "ParallelSettings",
    "PrecisionSettings",
    "SchedulerSettings",
    "SpeculativeSettings",
    "TransferSettings",
]
