"""The hardware that a node runs on, and how the model is sharded over its workers."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, parse_size, setting
from common_engine.support.errors import StartupError

MAX_PARALLEL_SIZE = 256
UP_WEIGHT_CACHE_SIZE = "32GiB"
NativeVariant = Literal[
    "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_bf16", "neon_dotprod", "portable"
]
AttentionBackend = Literal["triton_attn", "flash_attn"]
# torch's paged FlashAttention takes only blocks of a multiple of this many tokens.
FLASH_ATTENTION_BLOCK_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where the model runs. auto uses a GPU if there is one, and exits if that cannot be used."
    )
    threads: int | None = setting(
        None, "Compute threads per node. The default is the node's share of the usable cores.", minimum=1, maximum=1024
    )
    shared_cores: str | None = setting(
        None,
        "A file through which the nodes on a machine lend each other their idle cores. Each always keeps its "
        "--threads. `baton up` makes one for unsharded CPU nodes, unless --threads is given.",
    )
    weight_cache_size: str | int | None = setting(
        None,
        "Disk space for the packed weights of a CPU, which nodes then share and a later start maps. 0 turns it off. "
        f"The default is {UP_WEIGHT_CACHE_SIZE} for `baton up`, and otherwise 0.",
    )
    kernels: Literal["auto", NativeVariant, "reference", "triton"] = setting(
        "auto",
        "The kernel backend: C++ for an instruction set, the torch reference, or Triton. auto picks the fastest.",
    )
    attention_backend: Literal["auto", AttentionBackend, "TRITON_ATTN", "FLASH_ATTN"] = setting(
        "auto", "A GPU's attention kernels: Baton's own, which auto takes, or torch's FlashAttention."
    )
    max_cudagraph_capture_size: int = setting(
        2048,
        "The most tokens in a step that is replayed from a graph. Larger steps run eagerly, as all do with "
        "--enforce-eager.",
        minimum=1,
    )
    enforce_eager: bool = setting(False, "Launch every kernel eagerly: no CUDA graphs, torch.compile or CPU replay.")
    deterministic: bool = setting(False, "Use only batch-invariant kernels. The C++ kernels always are.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deterministic and self.attention_backend_name == "flash_attn":
            raise StartupError("--attention-backend flash_attn is not batch-invariant. Drop it or --deterministic.")
        _ = self.weight_cache_bytes  # Parsing the size validates it.

    @property
    def uses_triton(self) -> bool:
        """`--device auto` must already have been resolved."""
        return self.device == "cuda" or self.kernels == "triton"

    @property
    def weight_cache_bytes(self) -> int:
        return parse_size(self.weight_cache_size or 0, "weight_cache_size")

    @property
    def attention_backend_name(self) -> AttentionBackend:
        """`attention_backend`, whether it was left to auto or is in capitals, as in vLLM."""
        return "flash_attn" if self.attention_backend.lower() == "flash_attn" else "triton_attn"


@dataclass(frozen=True, kw_only=True)
class ShardingSettings(Settings):
    tensor_parallel_size: int = setting(
        1, "The number of workers over which each layer is sharded.", minimum=1, maximum=MAX_PARALLEL_SIZE
    )
    pipeline_parallel_size: int = setting(
        1, "The number of pipeline stages over which the layers are divided.", minimum=1, maximum=MAX_PARALLEL_SIZE
    )
    data_parallel_size: int = setting(
        1,
        "The number of ranks that each have their own scheduler, attention and KV cache, and share the MoE experts. "
        "It needs --enable-expert-parallel.",
        minimum=1,
        maximum=MAX_PARALLEL_SIZE,
    )
    enable_expert_parallel: bool = setting(
        False,
        "Give each tensor-parallel and data-parallel worker whole MoE experts, instead of a shard of every expert.",
    )
    enable_eplb: bool = setting(False, "Balance the expert-parallel workers' load, by copying and moving experts.")
    num_redundant_experts: int | None = setting(
        None,
        "The slots in each layer for copies of busy experts, under --enable-eplb. The default is one for each worker.",
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_parallel_size > 1 and not self.enable_expert_parallel:
            raise StartupError(
                "--data-parallel-size needs a model with experts, and --enable-expert-parallel. "
                "For independent replicas, start more nodes."
            )
        if self.enable_eplb and not self.enable_expert_parallel:
            raise StartupError("--enable-eplb needs --enable-expert-parallel. Add that, or drop it.")
        if self.enable_eplb and self.expert_parallel_size == 1:
            raise StartupError(
                "--enable-eplb needs several workers. Raise --data-parallel-size or --tensor-parallel-size."
            )
        if self.num_redundant_experts is not None and not self.enable_eplb:
            raise StartupError("--num-redundant-experts needs --enable-eplb. Add that, or drop it.")

    @property
    def world_size(self) -> int:
        """The number of workers in one data-parallel rank."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def world_size_across_dp(self) -> int:
        return self.world_size * self.data_parallel_size

    @property
    def expert_parallel_size(self) -> int:
        return self.data_parallel_size * self.tensor_parallel_size if self.enable_expert_parallel else 1

    @property
    def local_world_size(self) -> int:
        """The number of workers on each host."""
        return self.world_size_across_dp

    def drafter_gpu_of(self, dp_rank: int) -> int:
        """The GPU of host 0 on which a data-parallel rank's own process runs any drafter and vision tower."""
        return dp_rank * self.world_size % self.local_world_size


@dataclass(frozen=True, kw_only=True)
class ParallelSettings(ShardingSettings):
    eplb_step_interval: int = setting(
        1000, "The number of steps over which the experts' tokens are counted, before they are balanced.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class HostSettings(Settings):
    nnodes: int = setting(
        1, "The number of hosts over which the workers are spread evenly.", minimum=1, maximum=MAX_PARALLEL_SIZE
    )
    node_rank: int = setting(0, "This host's number. Host 0 also runs the schedulers, and serves routers.", minimum=0)
    master_addr: str | None = setting(None, "The address at which the other hosts reach host 0.")
    master_port: int = setting(29501, "The port on which host 0 waits for the others.", minimum=1, maximum=65535)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.node_rank >= self.nnodes:
            raise StartupError(f"--node-rank is {self.node_rank}, and must be below --nnodes, which is {self.nnodes}.")
        if self.node_rank > 0 and not self.master_addr:
            raise StartupError("--node-rank needs --master-addr, the address of host 0.")
        if self.master_addr and self.master_addr.count(":") == 1:
            raise StartupError("--master-addr takes no port. Give that as --master-port.")
        if self.master_addr and self.nnodes == 1:
            raise StartupError("--master-addr is for several hosts. Add --nnodes, or drop it.")
