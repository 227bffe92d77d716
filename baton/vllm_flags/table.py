"""What Baton does with each flag of vLLM's that it lacks, or whose values it spells differently.

The commands, their YAML files and `LLM` all read this table, and `make docs` writes docs/from-vllm.md from it.
"""

import json
from pathlib import PurePath
from typing import Literal, NamedTuple

from baton.vllm_flags import conversions
from baton.vllm_flags.conversions import Convert, Converted, Unsupported


class VllmFlag(NamedTuple):
    # Flags are separated by commas. One that takes a value is followed by a placeholder, with "..." for several.
    usage: str
    treatment: Literal["accepted", "mapped", "refused"]
    note: str  # The manual shows this, and so does the error for a value that is refused.
    convert: Convert
    harmless_values: tuple[str, ...] = ()  # If only some values are accepted, the manual lists these.


def _accepted(usage: str, note: str, only: tuple[str, ...] = ()) -> VllmFlag:
    """The flag asks for what Baton does anyway. With `only`, just these values do, and the others are refused."""

    def convert(value: str) -> Converted:
        if only and PurePath(value).name.lower().removesuffix(".0") not in only:
            raise Unsupported
        return {}

    return VllmFlag(usage, "accepted", note, convert, tuple(value for value in only if value not in ("true", "false")))


def _refused(usage: str, note: str, unless: tuple[str, ...] = ()) -> VllmFlag:
    """It is still accepted with a value that asks for nothing, as a switch that is turned off does."""
    return _accepted(usage, note, only=("false", *unless))._replace(treatment="refused")


def _mapped(usage: str, note: str, convert: Convert) -> VllmFlag:
    return VllmFlag(usage, "mapped", note, convert)


def _renamed(usage: str, name: str, note: str = "", /, **spellings: str) -> VllmFlag:
    """A value that is not among the `spellings` stays as it is. An empty one means the setting's default."""
    note = note or f"It is `--{name.replace('_', '-')}`."
    return _mapped(usage, note, lambda value: {name: spellings.get(value, str(value))})


def _one_of(usage: str, name: str, note: str, values: dict[str, str]) -> VllmFlag:
    def convert(value: str) -> Converted:
        if value.lower() not in values:
            raise Unsupported
        return {name: values[value.lower()]}

    return _mapped(usage, note, convert)


def _config_override(usage: str, key: str) -> VllmFlag:
    note = f"It sets `{key}` in `--hf-overrides`."
    return _mapped(usage, note, lambda value: {"hf_overrides": f"{{{json.dumps(key)}: {value}}}"})


_ON = ("true",)
_SAFETENSORS_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer")
_DROP = "Baton has nothing like it. Drop it."

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-q": "quantization",
    "-n": "nnodes",
    "-r": "node_rank",
    "-asc": "api_server_count",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dcp": "decode_context_parallel_size",
    "-O": "optimization_level",
}

TABLE = (
    # The model and its weights
    _renamed(
        "--dtype TYPE", "dtype", "`half` is `float16`, and `float` is `float32`.", half="float16", float="float32"
    ),
    _renamed(
        "--kv-cache-dtype TYPE",
        "kv_cache_dtype",
        "`fp8_e4m3` is `fp8`. `bfloat16` and `float16` are `auto`, which follows `--dtype`.",
        fp8_e4m3="fp8",
        bfloat16="auto",
        float16="auto",
    ),
    _mapped(
        "--quantization METHOD",
        "The name of a checkpoint's format, such as `awq` or `modelopt`, is `--require-quantized`, since its config "
        "gives the format.",
        conversions.quantization,
    ),
    _one_of(
        "--load-format FORMAT",
        "load_format",
        "Every loader of safetensors is `auto`. For any other format, serve the model's safetensors files.",
        dict.fromkeys(_SAFETENSORS_LOADERS, "auto") | {"dummy": "dummy"},
    ),
    _accepted(
        "--config-format FORMAT, --tokenizer-mode MODE",
        "Baton reads the files of Hugging Face's format, and DeepSeek's encoder. For `mistral`, drop the flag, and "
        "serve a repository that has a `config.json` and a `tokenizer.json`.",
        only=("auto", "hf", "deepseek_v32", "deepseek_v4"),
    ),
    _accepted("--model-impl NAME", "Baton chooses its own code or the Transformers backend.", only=("auto", "vllm")),
    _config_override("--rope-scaling JSON", "rope_scaling"),
    _config_override("--rope-theta N", "rope_theta"),
    _one_of(
        "--task TASK, --convert TASK",
        "runner",
        "It sets `--runner`, and the model's files decide how it pools. A reward model cannot be served.",
        dict.fromkeys(("embed", "embedding", "classify", "score"), "pooling")
        | {"auto": "", "none": "", "generate": "generate", "transcription": ""},
    ),
    _refused(
        "--pooler-config JSON, --override-pooler-config JSON",
        "Describe the pooling in the model's folder, with the files of sentence-transformers.",
    ),
    _refused(
        "--tokenizer NAME, --tokenizer-revision NAME, --code-revision NAME, --hf-config-path NAME",
        "All of a model's files come from one place. Copy them into one folder, and serve that.",
    ),
    _refused("--hf-token TOKEN", "Set the variable `HF_TOKEN`, which other users cannot see."),
    _refused("--cpu-offload-gb N", "Weights stay on the GPU. Use `--quantization`, or more GPUs.", unless=("0",)),
    # Memory and scheduling
    _mapped(
        "--max-model-len N",
        "`32k` is 32,000 and `32K` is 32,768. `auto` and `-1` are the default, which fits the KV cache.",
        conversions.max_model_len,
    ),
    _mapped(
        "--max-num-batched-tokens N",
        "It takes `k` and `K` too.",
        lambda value: {"max_num_batched_tokens": conversions.read_count(value)},
    ),
    _mapped(
        "--kv-cache-memory-bytes N",
        "It is `--kv-cache-size`, which is for all of a rank's GPUs, and so is multiplied by their number.",
        lambda value: {"kv_cache_size": conversions.read_count(value)},
    ),
    _renamed("--device-memory-utilization N", "gpu_memory_utilization"),
    _mapped("--kv-offloading-size GIB", "It is `--swap-space`.", lambda value: {"swap_space": f"{value}GiB"}),
    _refused("--num-gpu-blocks-override N", "Use `--kv-cache-size`."),
    _mapped(
        "--enable-chunked-prefill",
        "It is always on, and changes no token. Turning it off needs `--max-model-len`, and makes that the default of "
        "`--max-num-batched-tokens`, so that a prompt fits in one step.",
        conversions.enable_chunked_prefill,
    ),
    _accepted("--async-scheduling", "It is always on with a GPU, and changes no token.", only=_ON),
    _accepted("--prefix-caching-hash-algo NAME", "Block keys are SHA-256.", only=("sha256", "sha256_cbor")),
    _accepted("--mamba-cache-mode MODE", "Recurrent state is cached at block boundaries.", only=("align",)),
    _accepted("--mamba-ssm-cache-dtype TYPE", "Recurrent state is kept in float32.", only=("auto", "float32")),
    _accepted("--disable-cascade-attn", "Baton has no cascade attention.", only=_ON),
    _refused(
        "--long-prefill-token-threshold N, --max-num-partial-prefills N, --max-long-partial-prefills N",
        "Short prompts overtake long ones anyway. To bound the chunks, set `--slo-tpot-ms`.",
        unless=("0",),
    ),
    # Parallelism and KV transfer
    _renamed("--tensor-parallel N", "tensor_parallel_size"),
    _accepted(
        "--distributed-executor-backend NAME, --data-parallel-backend NAME",
        "Workers are plain processes. In place of `ray`, use `--nnodes` (docs/parallelism.md).",
        only=("mp", "uni"),
    ),
    _accepted("--headless", "No node has an API of its own. Only the node commands take this flag."),
    _refused(
        "--data-parallel-size-local N, --data-parallel-start-rank N, --data-parallel-rank N, "
        "--data-parallel-address HOST, --data-parallel-rpc-port N, --data-parallel-hybrid-lb, "
        "--data-parallel-external-lb",
        "Run `baton decode` on each host with `--nnodes`, `--node-rank` and `--master-addr`, and one `baton router`.",
    ),
    _mapped(
        "--eplb-config JSON",
        "Its `step_interval` is `--eplb-step-interval`, and `num_redundant_experts` is a flag too.",
        conversions.eplb_config,
    ),
    _refused(
        "--decode-context-parallel-size N, --prefill-context-parallel-size N",
        "Baton has no context parallelism. To spread the KV of an MLA model, use `--data-parallel-size`.",
        unless=("1",),
    ),
    _accepted("--disable-custom-all-reduce", "Collectives always go through torch.", only=_ON),
    _mapped(
        "--kv-transfer-config JSON",
        "`NixlConnector` with `kv_both` is `--connector nixl`. For a producer or a consumer, run `baton prefill` or "
        "`baton decode`. To offload KV, use `--swap-space` or `--store`.",
        conversions.kv_transfer_config,
    ),
    _refused("--kv-events-config JSON", "Baton's router follows the nodes' caches itself. Drop it."),
    # Kernels
    _mapped(
        "--compilation-config JSON",
        "A `cudagraph_mode` of `NONE` is `--enforce-eager`, and the largest capture size is kept. "
        "Any other mode or level is accepted. So are `custom_ops` that are on. A compiler pass that is on is refused.",
        conversions.compilation_config,
    ),
    _mapped(
        "--cudagraph-capture-sizes N..., --cuda-graph-sizes N...",
        "The largest is `--max-cudagraph-capture-size`.",
        conversions.cudagraph_capture_sizes,
    ),
    _mapped(
        "--optimization-level N",
        "0 is `--enforce-eager`, and the others are the default.",
        lambda value: {"enforce_eager": "true"} if value == "0" else {},
    ),
    _one_of(
        "--attention-backend NAME",
        "attention_backend",
        "Baton has `TRITON_ATTN` and `FLASH_ATTN`. Drop a flag that names another.",
        {name: name for name in ("auto", "triton_attn", "flash_attn")},
    ),
    _accepted(
        "--moe-backend NAME, --linear-backend NAME, --mamba-backend NAME, --all2all-backend NAME",
        "Baton has one set of kernels, in Triton. Drop a flag that names another.",
        only=("auto", "triton"),
    ),
    _refused(
        "--attention-config JSON, --kernel-config JSON, --mm-encoder-attn-backend NAME, --enable-flashinfer-autotune, "
        "--enable-dbo, --additional-config JSON",
        "It tunes kernels that Baton does not have. Drop it.",
    ),
    # Speculative decoding and adapters
    _mapped(
        "--speculative-config JSON",
        "Its `method`, `model` and `num_speculative_tokens` are `--speculative` and the two flags beside it. "
        "Baton chooses what `prompt_lookup_min`, `prompt_lookup_max` and the drafter's sizes would set.",
        conversions.speculative_config,
    ),
    _renamed("--spec-method NAME", "speculative", draft_model="draft"),
    _renamed("--spec-model NAME", "speculative_model"),
    _renamed("--spec-tokens N", "num_speculative_tokens"),
    _mapped("--lora-modules MODULE...", "Each may be JSON, with a `name` and a `path`.", conversions.lora_modules),
    _accepted(
        "--enable-lora, --max-cpu-loras N",
        "`--lora-modules` or `--allowed-lora-sources` turns adapters on, and any number of them load on demand.",
    ),
    # Prompts and outputs
    _accepted("--enable-auto-tool-choice", "A model may always call the tools that a request has.", only=_ON),
    *(
        _mapped(
            f"--{name.replace('_', '-')} NAME",
            "It is not needed, since the format is learned from the chat template. Most of vLLM's names work.",
            conversions.parser_name(name),
        )
        for name in ("tool_call_parser", "reasoning_parser")
    ),
    _accepted(
        "--tool-parser-plugin FILE, --reasoning-parser-plugin FILE",
        "No plug-in is loaded, but Nemotron's parser is built in. Drop any other and its parser's name, so that the "
        "format is learned from the chat template.",
        only=("nano_v3_reasoning_parser.py",),
    ),
    _accepted("--chat-template-content-format FORMAT", "Baton finds out which form of content the template takes."),
    _accepted("--guided-decoding-backend NAME", "llguidance enforces every grammar."),
    _mapped(
        "--structured-outputs-config JSON",
        "llguidance enforces every grammar. Its `reasoning_parser` is a flag too.",
        conversions.structured_outputs_config,
    ),
    _mapped("--max-logprobs N", "A request may always ask for up to 20, and never for more.", conversions.max_logprobs),
    _accepted("--logprobs-mode MODE", "Logprobs are always the model's own.", only=("raw_logprobs",)),
    _accepted("--response-role ROLE", "It is always `assistant`.", only=("assistant",)),
    _refused("--stream-interval N", "Each token is sent when it is made. Drop it.", unless=("1",)),
    _refused(
        "--logits-processors CLASS..., --enable-prompt-embeds, --return-tokens-as-token-ids, --skip-tokenizer-init, "
        "--tool-server HOST, --enable-sleep-mode, --trust-request-chat-template, --reasoning-config JSON, "
        "--disable-chunked-mm-input",
        _DROP,
    ),
    # Images
    _mapped("--limit-mm-per-prompt JSON", "It also takes `image=4`.", conversions.limit_mm_per_prompt),
    _accepted("--mm-encoder-tp-mode MODE", "A vision tower is never sharded.", only=("data",)),
    _accepted(
        "--mm-processor-cache-gb N",
        "Processed images are not cached, but their embeddings are. For any size but 0, use `--encoder-cache-size`.",
        only=("0",),
    ),
    _refused("--mm-processor-cache-type TYPE", "Processed images are not cached. Drop it."),
    _refused("--allowed-local-media-path FOLDER", "Send images as data URLs, or use `--allowed-media-domains`."),
    _refused("--media-io-kwargs JSON, --video-pruning-rate N", "Baton takes no video. Drop it."),
    # The server
    *(
        _mapped(f"--allowed-{kind} JSON...", "It also takes a JSON list.", conversions.json_list(f"allowed_{kind}"))
        for kind in ("origins", "methods", "headers")
    ),
    _accepted("--enable-ssl-refresh", "A certificate is always read again when it changes."),
    _refused("--ssl-cert-reqs N", "Check clients' certificates in a proxy.", unless=("0",)),
    _refused("--uds FILE, --middleware CLASS", "Put a proxy in front of `--port`."),
    _accepted(
        "--enable-request-id-headers, --enable-prompt-tokens-details, --enable-offline-docs",
        "It is always on.",
        only=_ON,
    ),
    _refused("--enable-force-include-usage", "Have the client send `stream_options.include_usage`."),
    _accepted(
        "--enable-log-requests, --disable-log-requests, --max-log-len N, --disable-log-stats, "
        "--disable-uvicorn-access-log",
        "They change nothing. The router logs one line for each request, and never a prompt or periodic statistics. "
        "`--log-level warning` drops those lines.",
    ),
    _renamed("--uvicorn-log-level LEVEL", "log_level", critical="error", trace="debug"),
)


class Entry(NamedTuple):
    flag: VllmFlag
    takes_value: bool
    takes_several: bool


def _by_name() -> dict[str, Entry]:
    entries = {}
    for flag in TABLE:
        for usage in flag.usage.split(", "):
            name, _, placeholder = usage.removeprefix("--").partition(" ")
            entries[name.replace("-", "_")] = Entry(flag, bool(placeholder), placeholder.endswith("..."))
    return entries


# Its keys have underscores, as the names of settings do.
VLLM_FLAGS = _by_name()
