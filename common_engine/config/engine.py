"""The groups of settings combined: those of an engine, and those of a node, which serves an engine over gRPC.

Groups are combined by inheritance, so every setting is a flat attribute with the same name as its flag.
"""

import re
from dataclasses import dataclass

from common_engine.config.cache import CacheSettings, TransferSettings
from common_engine.config.cluster import ClusterSettings
from common_engine.config.fields import setting
from common_engine.config.lora import LoRASettings
from common_engine.config.media import EncoderCacheSettings
from common_engine.config.model import ModelSettings, PrecisionSettings
from common_engine.config.parallel import FLASH_ATTENTION_BLOCK_SIZE, DeviceSettings, ParallelSettings
from common_engine.config.scheduler import SchedulerSettings
from common_engine.config.speculative import MAX_SPECULATIVE_TOKENS, SpeculativeSettings
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv


# A dataclass takes its fields from its last base first, so `--help` lists these groups from the bottom up.
@dataclass(frozen=True, kw_only=True)
class EngineSettings(
    LoRASettings,
    SpeculativeSettings,
    SchedulerSettings,
    EncoderCacheSettings,
    CacheSettings,
    ParallelSettings,
    DeviceSettings,
    PrecisionSettings,
    ModelSettings,
):
    @property
    def attention_block_size(self) -> int:
        """`block_size`, rounded up to what the attention backend takes."""
        multiple = FLASH_ATTENTION_BLOCK_SIZE if self.attention_backend_name == "flash_attn" else 1
        return cdiv(self.block_size, multiple) * multiple

    @property
    def max_num_logits(self) -> int:
        """The maximum number of positions that a step samples. Each of them needs a row of logits."""
        num_rows = self.max_num_seqs
        if self.speculative:
            num_rows = max(num_rows, 1 + MAX_SPECULATIVE_TOKENS)
        return min(num_rows, self.max_num_batched_tokens)


@dataclass(frozen=True, kw_only=True)
class NodeSettings(TransferSettings, EngineSettings, ClusterSettings):
    port: int = setting(0, "The gRPC port. 0 picks a free one.", minimum=0, maximum=65535)
    kv_port: int = setting(
        0,
        "The first port of the tcp connector, which needs one per worker and one more for media. 0 picks free ones.",
        minimum=0,
        maximum=65535,
    )
    advertise_host: str | None = setting(None, "The address at which others reach this node. The default is --host.")
    node_id: str | None = setting(
        None, "This node's name in the cluster. The default is its role with a random suffix."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_port + self.world_size - 1 > 65535:
            raise StartupError(f"--kv-port must leave room for {self.world_size} ports, one for each worker.")
        if self.node_id is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", self.node_id, re.ASCII):
            raise StartupError("--node-id must be at most 128 letters, digits, dots, dashes and underscores.")
