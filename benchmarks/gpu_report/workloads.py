"""The sizes of all that the report runs: those for a GPU, and tiny ones for a rehearsal in Triton's interpreter."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks.gpu_report import ROOT

_LLAMA_8B = json.loads((ROOT / "benchmarks" / "llama-8b" / "config.json").read_text())


class Load(NamedTuple):
    concurrency: int
    num_prompts: int


class AttentionCase(NamedTuple):
    num_seqs: int
    query_len: int
    seq_len: int


class Experts(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int


@dataclass(frozen=True, kw_only=True)
class Workload:
    device: str
    model_config: dict[str, Any]
    # The engines have their default settings, apart from these.
    engine_settings: dict[str, Any]
    tests: list[str]  # These are pytest's arguments.
    input_len: int
    output_len: int
    serving_loads: list[Load]
    hand_off_loads: list[Load]
    roofline_max_batch_size: int
    attention_cases: list[AttentionCase]
    max_calls_per_graph: int  # This applies when a single operation is timed.
    profile_batch_sizes: list[int]
    profile_num_steps: int
    profile_prompt_len: int
    experts: Experts
    sweep_linears: list[str]
    sweep_linear_formats: list[str]
    sweep_expert_formats: list[str]
    sweep_token_counts: list[int]
    sweep_attention_cases: dict[str, list[AttentionCase]]  # The key is the phase.
    sweep_kv_dtypes: list[str]
    sweep_max_candidates: int  # This counts for each launch of an operation.

    @property
    def head_dim(self) -> int:
        return self.model_config["hidden_size"] // self.model_config["num_attention_heads"]

    @property
    def kv_bytes_per_token_and_layer(self) -> int:
        """A key and a value for each KV head, in 16 bits."""
        return 2 * self.model_config["num_key_value_heads"] * self.head_dim * 2


def _cases(*cases: tuple[int, int, int]) -> list[AttentionCase]:
    return [AttentionCase(*case) for case in cases]


_DECODE_CASES = _cases((1, 1, 1024), (1, 1, 32768), (32, 1, 1024), (32, 1, 8192), (128, 1, 2048))

ON_GPU = Workload(
    device="cuda",
    model_config=_LLAMA_8B,
    engine_settings={},
    tests=["tests/gpu"],
    input_len=1024,
    output_len=256,
    serving_loads=[Load(1, 6), Load(32, 160), Load(128, 512)],
    hand_off_loads=[Load(1, 4), Load(16, 32)],
    roofline_max_batch_size=128,
    attention_cases=_DECODE_CASES + _cases((1, 16, 32768), (1, 2048, 2048), (1, 8192, 8192)),
    max_calls_per_graph=16,
    profile_batch_sizes=[1, 64],
    profile_num_steps=10,
    profile_prompt_len=2048,
    experts=Experts(128, 8, 2048, 768),  # Qwen3-30B-A3B
    sweep_linears=["qkv", "o", "gate_up", "down"],
    # On an H100, torch's kernels take bfloat16, and the linear layers in FP8.
    sweep_linear_formats=["int4", "int8"],
    sweep_expert_formats=["float8", "mxfp4"],
    sweep_token_counts=[1, 32, 128, 2048, 16, 64, 256],
    sweep_attention_cases={
        "decode": _cases((1, 1, 1024), (1, 1, 32768), (32, 1, 1024), (128, 1, 2048)),
        "prefill": _cases((1, 2048, 2048), (4, 1024, 1024), (1, 512, 8192)),
    },
    sweep_kv_dtypes=["bfloat16", "float8"],
    sweep_max_candidates=24,
)

REHEARSAL = Workload(
    device="cpu",
    model_config=_LLAMA_8B
    | {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    | {"num_hidden_layers": 1, "vocab_size": 512, "max_position_embeddings": 64},
    engine_settings={"kernels": "triton", "kv_cache_size": 1 << 20, "max_num_seqs": 2},
    tests=["tests/gpu", "-k", "test_log_softmax_matches_the_reference"],
    input_len=17,
    output_len=2,
    serving_loads=[Load(1, 2)],
    # The interpreter is not thread-safe, so no step may run while a transfer's kernel does.
    hand_off_loads=[Load(1, 2)],
    roofline_max_batch_size=1,
    attention_cases=_cases((2, 1, 20), (1, 20, 20)),
    max_calls_per_graph=1,
    profile_batch_sizes=[1, 2],
    profile_num_steps=1,
    profile_prompt_len=20,
    experts=Experts(2, 1, 128, 128),
    sweep_linears=["o"],
    sweep_linear_formats=["int4"],
    sweep_expert_formats=["bfloat16"],
    sweep_token_counts=[2],
    sweep_attention_cases={"decode": _cases((1, 1, 20), (2, 1, 5)), "prefill": _cases((1, 40, 40))},
    sweep_kv_dtypes=["bfloat16"],
    sweep_max_candidates=2,
)
