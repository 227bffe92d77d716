"""The settings of the engine and the cluster, in groups. Each field is also a flag, a variable and a YAML key."""

from common_engine.config.cache import STRIP, CacheSettings, TransferSettings
from common_engine.config.cluster import ClusterSettings, LogSettings
from common_engine.config.engine import EngineSettings, NodeSettings
from common_engine.config.lora import LoRASettings
from common_engine.config.model import (
    DEFAULT_MODEL,
    GROUP_UNIT,
    INT8_GROUP,
    ModelSettings,
    PrecisionSettings,
    TextSettings,
)
from common_engine.config.parallel import MOST_PARALLEL, DeviceSettings, ParallelSettings
from common_engine.config.scheduler import SchedulerSettings
from common_engine.config.speculative import SHORT_RUN, SpeculativeSettings

__all__ = [
    "DEFAULT_MODEL",
    "GROUP_UNIT",
    "INT8_GROUP",
    "MOST_PARALLEL",
    "SHORT_RUN",
    "STRIP",
    "CacheSettings",
    "ClusterSettings",
    "DeviceSettings",
    "EngineSettings",
    "LoRASettings",
    "LogSettings",
    "ModelSettings",
    "NodeSettings",
    "ParallelSettings",
    "PrecisionSettings",
    "SchedulerSettings",
    "SpeculativeSettings",
    "TextSettings",
    "TransferSettings",
]
