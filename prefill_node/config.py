"""The settings of a prefill node."""

from dataclasses import dataclass

from common_engine.config import NodeSettings
from common_engine.settings import setting


@dataclass(frozen=True, kw_only=True)
class PrefillSettings(NodeSettings):
    kv_port: int = setting(0, "The port from which KV blocks are read. 0 takes a free one.", minimum=0, maximum=65535)
