"""Each model family, weight format and KV dtype, on each kernel backend, through a hand-off and a failover."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import pytest
import torch
import transformers

from baton import LLM, SamplingParams
from benchmarks.quantize import compressed, quantize, usual_formats
from tests.support.cluster import Cluster
from tests.support.models import FAMILIES, TRANSFORMERS_FAMILIES, random_prompt, save_adapter, save_tiny_model
from tests.support.results import chosen, in_transformers
from tests.support.workload import join_stream


class Case(NamedTuple):
    family: str
    format: str | None = None
    has_adapter: bool = False
    settings: Mapping = MappingProxyType({})


FP8_KV = {"kv_cache_dtype": "fp8"}
CASES = {
    "Mixtral-awq-adapter-fp8_kv": Case("Mixtral", "awq", has_adapter=True, settings=FP8_KV),
    "Llama-int8_flag-adapter": Case("Llama", has_adapter=True, settings={"quantization": "int8"}),
    "Qwen2-gptq-adapter": Case("Qwen2", "gptq", has_adapter=True),
    "Qwen3-int8-fp8_kv": Case("Qwen3", "int8", settings=FP8_KV),
    "Mistral-fp8-adapter": Case("Mistral", "fp8", has_adapter=True),
    "Qwen3Moe-expert_parallel": Case("Qwen3Moe", settings={"tensor_parallel_size": 2, "enable_expert_parallel": True}),
    "GPT2-adapter": Case("GPT-2", has_adapter=True),
    "Gemma2-fp8_kv": Case("Gemma 2", settings=FP8_KV),
    "Phi-awq-adapter": Case("Phi", "awq", has_adapter=True),
    "OLMo-int4": Case("OLMo", "int4"),
}
# These add nothing to a hand-off, and a cluster takes a minute in Triton's interpreter. So there they run alone.
PLAIN_CASES = {
    family.replace(" ", ""): Case(family) for family in ("Gemma", "Gemma3Text", "Phi-3", "OLMo 2", "OLMoE", "GPT-NeoX")
}
CLUSTER_RUNS = [
    pytest.param(case, kernels, id=f"{name}-{kernels}")
    for name, case in (CASES | PLAIN_CASES).items()
    for kernels in ("auto", "reference", "triton")
    if kernels != "triton" or name in CASES
]
# The prompt is longer than any window, and the output crosses into a new block.
PROMPT_TOKENS = 58
CACHED_TOKENS = 48
WINDOW_TOKENS = 32  # The windows of the mixed models reach back over two blocks.
# This fault stops the first node before position 62, so the second takes over within the same block.
HOLD = "hold_at_62"
PARAMS = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 0}


class RoundingCache(transformers.DynamicCache):
    """Rounds keys and values as an fp8 KV cache does."""

    def update(self, keys, values, *rest, **options):
        return super().update(*(each.to(torch.float8_e4m3fn).float() for each in (keys, values)), *rest, **options)


def save(case, folder):
    """Returns the checkpoint, the engine's settings, and the same weights in transformers."""
    import peft

    shape = (FAMILIES | TRANSFORMERS_FAMILIES | {"Llama": {}})[case.family] | {"intermediate_size": 96}
    model = plain = save_tiny_model(folder / "plain", dtype="float32", **shape)
    if case.format:
        int4 = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
        format = (usual_formats(32) | {"int4": int4})[case.format]
        model = quantize(plain, format, folder / "packed", dequantized=folder / "dequantized")
    reference = in_transformers(folder / "dequantized" if case.format else plain)
    if "quantization" in case.settings:
        for weight in (each.data for each in reference.parameters() if each.dim() == 2):
            step = weight.abs().amax(1, keepdim=True) / 127  # A row is shorter than a group, so it has one scale.
            weight.copy_((weight / step).round() * step)
    settings = {"max_model_len": 80, "max_num_seqs": 2, "kv_cache_size": "1MiB"} | case.settings
    if case.has_adapter:
        targets = ["c_attn"] if case.family == "GPT-2" else ["q_proj", "v_proj"]
        adapter = save_adapter(plain, folder / "adapter", target_modules=targets, fan_in_fan_out=case.family == "GPT-2")
        settings["lora_modules"] = [f"red={adapter}"]
        reference = peft.PeftModel.from_pretrained(reference, adapter)
    return model, settings, reference


def reference_logprobs(reference, case, prompt, tokens):
    cache = RoundingCache() if "kv_cache_dtype" in case.settings else None
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + tokens[:-1]]), cache=cache).logits[0, len(prompt) - 1 :]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def logprob_tolerance(case, kernels):
    if "kv_cache_dtype" in case.settings:
        # fp8 has so few values that a rounding difference can move a key to the next one.
        return 0.05
    # The C++ kernels round the activations that meet integer weights.
    return 2e-3 if kernels == "auto" and (case.format or "quantization" in case.settings) else 1e-4


def transferred_bytes(config, case):
    """Beside a full-attention layer, a sliding-window layer moves only the blocks that its window reaches."""
    layer_types = getattr(config, "layer_types", None) or []
    num_window_layers = layer_types.count("sliding_attention") if "full_attention" in layer_types else 0
    num_positions = (config.num_hidden_layers - num_window_layers) * CACHED_TOKENS + num_window_layers * WINDOW_TOKENS
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    values = 2 * num_positions * config.num_key_value_heads * head_size
    return values if "kv_cache_dtype" in case.settings else 4 * values


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("case", "kernels"), CLUSTER_RUNS)
def test_a_stream_crosses_both_pools_and_outlives_its_node(tmp_path, request, case, kernels):
    env = {}
    if kernels == "triton":
        request.getfixturevalue("quick_interpreter")
        # A full calibration would take Triton's interpreter minutes.
        env["BRIEF_CALIBRATION"] = "1"
    (model, settings, reference) = save(case, tmp_path)
    prompt = random_prompt(PROMPT_TOKENS, 0)
    adapter = "red" if case.has_adapter else None
    with Cluster(tmp_path, model) as cluster:
        cluster.node_settings = settings | {"kernels": kernels}
        cluster.start("prefill", "prefill", env, faulty=True)
        nodes = {name: cluster.start("decode", name, env, faulty=True) for name in ("one", "two")}
        api = cluster.router()
        api.wait_for_nodes("prefill", *nodes, seconds=300)
        for name in nodes:
            cluster.switch(name, HOLD).touch()
        with api.stream(prompt=prompt, model=adapter, placement="remote", return_token_ids=True, **PARAMS) as response:
            events = [next(response.events)]
            doomed = api.nodes()[response.headers["x-baton-decode-node"]]
            nodes.pop(doomed["id"]).kill()
            cluster.switch(*nodes, HOLD).unlink()
            events += response.events
        [survivor] = (api.nodes()[name] for name in nodes)
        for node in (doomed, survivor):
            assert node["kv_bytes_received"] == transferred_bytes(reference.config, case)
            assert node["prompt_tokens_computed"] == PROMPT_TOKENS - CACHED_TOKENS
        for name, cached in {None: 0, adapter: CACHED_TOKENS}.items():
            usage = api.complete(prompt, model=name, max_tokens=1)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] == cached
        api.wait_until_idle()

    [(tokens, logprobs)] = join_stream(events)
    assert len(tokens) == PARAMS["max_tokens"]
    assert logprobs == pytest.approx(
        reference_logprobs(reference, case, prompt, tokens), abs=logprob_tolerance(case, kernels)
    )
    undisturbed = LLM(model, kernels="auto" if kernels == "auto" else "reference", **settings)
    [(expected_tokens, expected_logprobs)] = chosen(
        undisturbed.generate([prompt], SamplingParams(**PARAMS), lora_request=adapter)[0]
    )
    if kernels == "auto" and case.family not in TRANSFORMERS_FAMILIES:
        assert tokens == expected_tokens
        assert logprobs == expected_logprobs
    elif "kv_cache_dtype" not in case.settings:
        # With fp8 KV, a key that rounds the other way can change a sampled token.
        assert tokens == expected_tokens


@pytest.mark.parametrize("case", PLAIN_CASES.values(), ids=list(PLAIN_CASES))
def test_a_plain_family_matches_transformers_on_triton(tmp_path, quick_interpreter, case):
    (model, settings, reference) = save(case, tmp_path)
    prompt = random_prompt(PROMPT_TOKENS, 0)
    llm = LLM(model, kernels="triton", **settings)
    [(tokens, logprobs)] = chosen(llm.generate([prompt], SamplingParams(**PARAMS | {"max_tokens": 2}))[0])
    assert logprobs == pytest.approx(reference_logprobs(reference, case, prompt, tokens), abs=1e-4)
