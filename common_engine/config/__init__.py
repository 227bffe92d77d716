"""The settings of the model, the engine and the cluster."""

import re
from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, parse_size, setting
from common_engine.support.errors import StartupError, brief

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The kernels read a page in strips of this many positions.
STRIP = 16
# Quantised weights share a scale in groups, of a multiple of this many inputs.
GROUP_UNIT = 16
# The group of --quantization int8.
INT8_GROUP = 128
_USUAL_LORAS = 8
MOST_PARALLEL = 256
# On a GPU, each token of a run of at most so many attends by itself. An answer with its drafts must be such a run.
SHORT_RUN = 32


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Settings):
    model: str = setting(DEFAULT_MODEL, "A Hugging Face model name, or a folder of safetensors.")
    revision: str | None = setting(None, "The branch, tag or commit of a Hugging Face model.")
    trust_remote_code: bool = setting(False, "Fetch and run Python code that comes with the model.")
    load_format: Literal["auto", "dummy"] = setting("auto", "dummy serves random weights, for benchmarks.")


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    chat_template: str | None = setting(None, "A Jinja chat template, or its file, instead of the model's own.")


@dataclass(frozen=True, kw_only=True)
class PrecisionSettings(Settings):
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "auto", "The precision of weights and KV. auto keeps the checkpoint's."
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting("auto", "fp8 keeps KV in 8 bits. auto keeps it in --dtype.")
    quantization: Literal["int8"] | None = setting(
        None, "Turn weights into 8-bit integers as they load. A quantised checkpoint needs no flag."
    )


@dataclass(frozen=True, kw_only=True)
class EngineSettings(PrecisionSettings, ModelSettings):
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "auto takes a GPU if there is one.")
    tensor_parallel_size: int = setting(1, "Workers that share out each layer.", minimum=1, maximum=MOST_PARALLEL)
    pipeline_parallel_size: int = setting(1, "Stages, each with some of the layers.", minimum=1, maximum=MOST_PARALLEL)
    enable_expert_parallel: bool = setting(False, "Give each tensor-parallel worker whole experts, not a part of each.")
    gpu_memory_utilization: float | None = setting(
        None, "The share of each GPU's memory to use. The default is 0.9.", minimum=0.001, maximum=1
    )
    enforce_eager: bool = setting(False, "Launch each kernel by itself, with no CUDA graph or recorded step.")
    kernels: Literal["auto", "avx512_bf16", "avx512", "avx2", "portable", "reference", "triton"] = setting(
        "auto", "The C++ kernels' instruction set, the torch reference, or Triton. auto takes the fastest."
    )
    deterministic: bool = setting(False, "Use only kernels whose results ignore the batch. The C++ ones always do.")
    threads: int | None = setting(
        None, "Compute threads for each node. The default is its share of the allowed cores.", minimum=1, maximum=1024
    )
    block_size: int = setting(16, "Tokens in a KV block, a multiple of 16.", minimum=STRIP, maximum=1024)
    kv_cache_size: str | int | None = setting(
        None, "Each node's KV pool, such as 1GiB. By default it takes what is left of a GPU, or half of the host's."
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV of earlier requests that start alike.")
    max_model_len: int | None = setting(
        None, "The most tokens in a prompt and its answer. The default is the model's own limit.", minimum=2
    )
    max_num_seqs: int = setting(128, "The most sequences that a node runs at once.", minimum=1)
    max_num_batched_tokens: int = setting(512, "The most tokens that a node computes in one step.", minimum=1)
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "priority serves the lowest `priority` first, then by deadline. fcfs goes by arrival alone."
    )
    speculative: Literal["ngram", "draft", "eagle", "medusa"] | None = setting(
        None, "Where drafts come from. They change no token, and are used only while they save time."
    )
    speculative_model: str | None = setting(
        None, "The drafter or the heads: a folder, or a Hugging Face name with an optional @revision."
    )
    num_speculative_tokens: int | None = setting(
        None, "The most drafts for a sequence in a step, up to 31. The default is 8.", minimum=1, maximum=SHORT_RUN - 1
    )
    lora_modules: list[str] | None = setting(
        None, "PEFT adapters, each as name=folder or name=org/repository[@revision]."
    )
    max_loras: int | None = setting(
        None, f"The most adapters in a node's memory. Others load on demand. The default is {_USUAL_LORAS}.", minimum=1
    )

    def __post_init__(self) -> None:
        if isinstance(self.lora_modules, dict | str):
            raise StartupError(f"--lora-modules takes a list of name=path, not {brief(self.lora_modules)}.")
        super().__post_init__()
        if self.speculative not in (None, "ngram") and not self.speculative_model:
            raise StartupError(f"--speculative {self.speculative} needs --speculative-model.")
        if self.speculative in (None, "ngram") and self.speculative_model is not None:
            raise StartupError("--speculative-model needs --speculative draft, eagle or medusa.")
        if self.num_speculative_tokens and not self.speculative:
            raise StartupError("--num-speculative-tokens needs --speculative.")
        if self.block_size % STRIP:
            raise StartupError(f"--block-size must be a multiple of {STRIP}, not {self.block_size}.")
        if self.max_loras and not self.lora_modules:
            raise StartupError("--max-loras needs --lora-modules.")
        _ = self.kv_cache_bytes, self.adapter_sources

    @property
    def adapter_sources(self) -> dict[str, str]:
        """By name."""
        sources: dict[str, str] = {}
        for entry in self.lora_modules or ():
            name, _, source = (part.strip() for part in entry.partition("="))
            if not (name.isprintable() and name and source):
                raise StartupError(f"--lora-modules takes name=path, not {brief(entry)}.")
            if name in sources or name == self.model:
                raise StartupError(f"--lora-modules has the name {brief(name)}, which is taken. Choose another.")
            sources[name] = source
        return sources

    @property
    def adapter_slots(self) -> int:
        return min(self.max_loras or _USUAL_LORAS, len(self.lora_modules or ()))

    @property
    def workers(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def lookahead(self) -> int:
        return (self.num_speculative_tokens or 8) if self.speculative else 0

    @property
    def most_draws(self) -> int:
        """In a step. Each takes a row of logits."""
        return min(max(self.max_num_seqs, SHORT_RUN if self.speculative else 0), self.max_num_batched_tokens)

    @property
    def gpu_share(self) -> float:
        return self.gpu_memory_utilization or 0.9

    @property
    def kv_cache_bytes(self) -> int | None:
        return None if self.kv_cache_size is None else parse_size(self.kv_cache_size, "kv_cache_size")


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "The least severe messages to log.")
    log_format: Literal["text", "json"] = setting("text", "json writes each log line as one object.")


@dataclass(frozen=True, kw_only=True)
class ClusterSettings(LogSettings, ModelSettings):
    host: str = setting("127.0.0.1", "The address to listen on.")
    directory: str | None = setting(
        None, "Where routers find nodes, as file:///folder or redis://host:6379. The default is a private folder."
    )
    directory_password_file: str | None = setting(None, "A file with that Redis's password, read at each connection.")
    cluster_name: str = setting("baton", "Keeps apart the clusters that share a directory.")
    cluster_token: str | None = setting(
        None, "The secret that nodes ask of callers. The default is one made and kept in the directory."
    )
    cluster_token_file: str | None = setting(None, "A file that holds it instead, and may change while they run.")
    otlp_traces_endpoint: str | None = setting(
        None, "Where to send OpenTelemetry spans, as http://host:4318/v1/traces."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,62}", self.cluster_name, re.ASCII):
            raise StartupError("--cluster-name must be at most 63 letters, digits, dots, dashes and underscores.")
        if not (self.otlp_traces_endpoint or "http://").startswith(("http://", "https://")):
            raise StartupError("--otlp-traces-endpoint must be like http://host:4318/v1/traces. gRPC is not supported.")
        if self.cluster_token and self.cluster_token_file:
            raise StartupError("--cluster-token is given twice. Drop it or --cluster-token-file.")
        if self.directory_password_file and not (self.directory or "").startswith("redis"):
            raise StartupError("--directory-password-file is for Redis. Drop it, or add --directory redis://host:6379.")
        if self.cluster_token is not None and not re.fullmatch(r"[!-~]+", self.cluster_token):
            raise StartupError("--cluster-token must be printable ASCII with no spaces, and not empty.")


@dataclass(frozen=True, kw_only=True)
class TransferSettings(Settings):
    connector: Literal["tcp", "nixl", "store"] = setting("tcp", "How KV blocks pass between nodes.")
    store: str | None = setting(None, "A store of KV that nodes share, as file:///folder or redis://host:6379.")
    store_size: str | int | None = setting(None, "The most that the store may hold. The default is 10GiB.")
    swap_space: str | int | float = setting(0, "Each node's host memory for evicted KV, such as 4GiB.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.connector == "store" and self.store is None:
            raise StartupError("--connector store needs a store. Add --store file:///folder or redis://host:6379.")
        if self.store_size is not None and self.store is None:
            raise StartupError("--store-size needs a store. Add --store, or drop it.")
        if self.store_bytes < 1 << 10:
            raise StartupError(f"--store-size is {self.store_bytes} bytes. Give it a unit, as in 10GiB.")
        _ = self.swap_bytes

    @property
    def store_bytes(self) -> int:
        return parse_size("10GiB" if self.store_size is None else self.store_size, "store_size")

    @property
    def swap_bytes(self) -> int:
        size = parse_size(str(self.swap_space), "swap_space")
        # vLLM counts this flag in GiB, and so few bytes could hold no block.
        is_bare = str(self.swap_space).strip()[-1].isdigit()
        return parse_size(f"{self.swap_space}GiB", "swap_space") if is_bare and size <= 1 << 10 else size


@dataclass(frozen=True, kw_only=True)
class NodeSettings(TransferSettings, EngineSettings, ClusterSettings):
    port: int = setting(0, "The gRPC port. 0 takes a free one.", minimum=0, maximum=65535)
    kv_port: int = setting(
        0, "The tcp connector's first port, one for each worker. 0 takes free ones.", minimum=0, maximum=65535
    )
    advertise_host: str | None = setting(None, "The address at which others reach this node. The default is --host.")
    node_id: str | None = setting(None, "This node's name in the cluster. The default is its role and a random part.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kv_port + self.workers - 1 > 65535:
            raise StartupError(f"--kv-port must leave room for {self.workers} ports, one for each worker.")
        if self.node_id is not None and not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,127}", self.node_id, re.ASCII):
            raise StartupError("--node-id must be at most 128 letters, digits, dots, dashes and underscores.")
