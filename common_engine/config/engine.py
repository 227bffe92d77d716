"""The groups of settings combined: those of an engine, and those of a node, which serves an engine over gRPC.

Groups are combined by inheritance, so every setting is a flat attribute with the same name as its flag.
"""

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal

from common_engine.config.cache import CacheSettings, TransferSettings
from common_engine.config.cluster import ClusterSettings
from common_engine.config.fields import Settings, setting
from common_engine.config.lora import LoRASettings
from common_engine.config.media import EncoderCacheSettings
from common_engine.config.model import (
    ChatTemplateSettings,
    GenerationConfigSettings,
    ModelSettings,
    PrecisionSettings,
    ServedNameSettings,
)
from common_engine.config.parallel import FLASH_ATTENTION_BLOCK_SIZE, DeviceSettings, HostSettings, ParallelSettings
from common_engine.config.scheduler import SchedulerSettings
from common_engine.config.speculative import MAX_SPECULATIVE_TOKENS, SpeculativeSettings
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv
from common_engine.support.network import is_loopback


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


RoleMode = Literal["fixed", "auto"]


@dataclass(frozen=True, kw_only=True)
class RoleSettings(Settings):
    role: RoleMode = setting(
        "fixed",
        "With fixed, a node stays in the pool that it starts in. With auto, it moves between the prefill and decode "
        "pools as the load changes.",
    )


@dataclass(frozen=True, kw_only=True)
class NodeSettings(
    GenerationConfigSettings,
    ChatTemplateSettings,
    RoleSettings,
    HostSettings,
    TransferSettings,
    EngineSettings,
    ServedNameSettings,
    ClusterSettings,
):
    port: int = setting(
        0, "The gRPC port. Further data-parallel ranks take the next ones. 0 picks free ones.", minimum=0, maximum=65535
    )
    kv_port: int = setting(
        0,
        "The first port of the tcp connector, which needs one per worker, and one per data-parallel rank for media. "
        "0 picks free ones.",
        minimum=0,
        maximum=65535,
    )
    metrics_port: int = setting(
        0,
        "The HTTP port of this node's /metrics. Further data-parallel ranks take the next ones. 0 picks free ones.",
        minimum=0,
        maximum=65535,
    )
    advertise_host: str | None = setting(None, "The address at which others reach this node. The default is --host.")
    node_id: str | None = setting(
        None, "This node's name in the cluster. The default is its role with a random suffix."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        num_workers = self.world_size_across_dp
        if self.kv_port + num_workers - 1 > 65535:
            raise StartupError(f"--kv-port must leave room for {num_workers} ports, one for each worker.")
        for name, port in (("--port", self.port), ("--metrics-port", self.metrics_port)):
            if port + self.data_parallel_size - 1 > 65535:
                raise StartupError(f"{name} must leave room for {self.data_parallel_size} ports, one for each rank.")
        if self.port and 0 < self.kv_port - self.port < self.data_parallel_size:
            raise StartupError(
                f"--kv-port must be {self.port + self.data_parallel_size} or more, "
                "since the data-parallel ranks take the ports from --port on."
            )
        if self.nnodes > 1 and is_loopback(self.host) and not is_loopback(self.master_addr or self.host):
            raise StartupError(
                f"The other hosts cannot reach --host {self.host}. Give this host's address, or 0.0.0.0."
            )
        if num_workers % self.nnodes:
            raise StartupError(
                f"--nnodes is {self.nnodes}, which does not divide the number of workers. The tensor, pipeline and "
                f"data-parallel sizes make that {num_workers}."
            )
        if self.node_id is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", self.node_id, re.ASCII):
            raise StartupError("--node-id must be at most 128 letters, digits, dots, dashes and underscores.")

    @property
    def local_world_size(self) -> int:
        return self.world_size_across_dp // self.nnodes

    def unsharded(self) -> "NodeSettings":
        """Returns the settings for a part of a node that always runs in one process."""
        return dataclasses.replace(self, **vars(ParallelSettings()), **vars(HostSettings()))
