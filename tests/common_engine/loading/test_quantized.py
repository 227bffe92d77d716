"""Each checkpoint here is packed by its format's own library."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch

from baton import LLM, SamplingParams
from benchmarks.quantize import (
    _library,
    awq,
    compressed,
    compressed_float4,
    fp8,
    gptq,
    modelopt,
    quantize,
)
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.kernels.cpu.variants import native_variants
from common_engine.layers.quantization import dequantized as dequantize
from common_engine.loading.model_config import read_config
from common_engine.loading.weights import SafetensorsWeights
from common_engine.support.errors import StartupError
from tests.support.models import FAMILIES, edit_json, random_prompt, save_adapter, save_tiny_model
from tests.support.published_formats import PUBLISHED, save_as_published, with_config
from tests.support.results import errors_against, exact, generate, in_transformers, scored
from tests.support.same_tokens import assert_same_tokens

FP8 = {"type": "float", "num_bits": 8}
INT8 = {"type": "int", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4}
FORMATS = {
    "gptq": gptq(32),
    "gptq, with a short last group": gptq(128, symmetric=False),
    "gptq, reordered": gptq(32, symmetric=False, reordered=True),
    "gptq, one group": gptq(-1),
    "awq": awq(32),
    "fp8": compressed("float-quantized", **FP8, strategy="channel"),
    "fp8, one scale": compressed("naive-quantized", **FP8, strategy="tensor"),
    "fp8, blocks": compressed("float-quantized", **FP8, strategy="block", block_structure=[32, 32]),
    "int8": compressed("int-quantized", **INT8, strategy="channel"),
    "int8, in words": compressed("pack-quantized", **INT8, strategy="group", group_size=32),
    "int4, in words": compressed("pack-quantized", **INT4, strategy="group", group_size=16),
    "int4, with zero points": compressed("pack-quantized", **INT4, strategy="group", group_size=32, symmetric=False),
    "nvfp4": compressed_float4("nvfp4"),
    "mxfp4": compressed_float4("mxfp4"),
    "quant_method fp8": fp8(48),
    "quant_method fp8, ue8m0": fp8(32, "ue8m0"),
    "quant_method fp8, one scale": fp8(None),
    "ModelOpt FP8": modelopt("FP8"),
    "ModelOpt FP8, a scale a row": modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    "ModelOpt FP8, blocks": modelopt("FP8_PB_WO"),
    "ModelOpt NVFP4": modelopt("NVFP4"),
}
# The C++ kernels round activations to 16-bit integers before they multiply them with integer weights.
BOUND = 2e-3
SHAPE = {"dtype": "float32", "intermediate_size": 160, "vocab_size": 544}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("plain"), **SHAPE, attention_bias=True)


def quantize_and_dequantize(model, name, folder, **options):
    packed = quantize(model, FORMATS[name], folder / "packed", dequantized=folder / "dequantized", **options)
    return packed, folder / "dequantized"


def largest_error(packed, model, adapter=None, **settings):
    llm = LLM(packed, kv_cache_size="1MiB", max_num_batched_tokens=30, **settings)
    [result] = llm.generate([random_prompt(40)], SamplingParams(**scored(6)), use_tqdm=False, lora_request=adapter)
    return errors_against(model, result).max()


@pytest.mark.parametrize("name", FORMATS)
def test_every_weight_is_read_exactly_and_the_model_matches_its_dequantised_weights(plain, tmp_path, name):
    packed, dequantized = quantize_and_dequantize(plain, name, tmp_path, head=True)
    tensors = SafetensorsWeights(
        [packed / "model.safetensors"], read_config(Checkpoint.open(ModelSettings(model=str(packed)))).quantization
    )
    wanted = safetensors.torch.load_file(dequantized / "model.safetensors")
    assert len(tensors.quantized_layers) == 15
    for layer in tensors.quantized_layers:
        matrix = tensors.read_matrix(layer, *wanted[f"{layer}.weight"].shape)
        # compressed-tensors divides NVFP4 by its second scale, and Baton multiplies it by the inverse.
        tolerance = 3e-7 if name == "nvfp4" else 0
        torch.testing.assert_close(dequantize(matrix), wanted[f"{layer}.weight"], rtol=tolerance, atol=0)
    model = in_transformers(dequantized)
    assert largest_error(packed, model, kernels="reference") < 1e-4
    assert max(largest_error(packed, model, kernels=kernels) for kernels in native_variants()) < BOUND


@pytest.mark.parametrize("name", ["gptq, reordered", "awq", "fp8", "int8", "nvfp4", "mxfp4"])
def test_a_quantised_model_is_batch_invariant(plain, tmp_path, name):
    assert_same_tokens(quantize_and_dequantize(plain, name, tmp_path)[0], dtype="bfloat16")


def test_both_versions_of_gptq_zero_points_can_hold_a_zero(plain, tmp_path):
    """GPTQModel writes the first by taking 0x11111111 off each word of the second."""
    packed, _ = quantize_and_dequantize(plain, "gptq", tmp_path)
    tensors = safetensors.torch.load((packed / "model.safetensors").read_bytes())
    layer = "model.layers.0.mlp.up_proj"
    for version, word in (("gptq_v2", 0x7F000F10), ("gptq", 0x7F000F10 - 0x11111111)):
        tensors[f"{layer}.qzeros"].fill_(word)
        safetensors.torch.save_file(tensors, packed / "model.safetensors")
        edit_json(packed / "config.json", quantization_config=FORMATS["gptq"].config | {"checkpoint_format": version})
        quantization = read_config(Checkpoint.open(ModelSettings(model=str(packed)))).quantization
        zeros = SafetensorsWeights([packed / "model.safetensors"], quantization).read_matrix(layer, 160, 64).zeros
        assert zeros[:8, 0].tolist() == [0, 1, 15, 0, 0, 0, 15, 7]


def test_transformers_reads_the_compressed_checkpoints_as_baton_does(plain, tmp_path):
    packed, _ = quantize_and_dequantize(plain, "int8, in words", tmp_path)
    assert largest_error(packed, in_transformers(packed)) < 0.05  # transformers dequantises in 16 bits.


@pytest.mark.parametrize(
    ("model", "name"),
    [(FAMILIES["Mixtral"], "gptq, reordered"), (FAMILIES["Qwen3Moe"], "fp8"), ({"family": "Phi"}, "awq")],
    ids=["Mixtral", "Qwen3Moe", "Phi"],
)
def test_experts_and_the_transformers_backend_can_be_quantised(tmp_path, model, name):
    packed, dequantized = quantize_and_dequantize(save_tiny_model(tmp_path / "plain", **SHAPE | model), name, tmp_path)
    assert largest_error(packed, in_transformers(dequantized)) < BOUND


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_format_matches_its_dequantised_weights_in_its_own_architecture(tmp_path, name):
    packed, model = save_as_published(tmp_path, name)
    assert largest_error(packed, model, kernels="reference") < 1e-4
    assert largest_error(packed, model) < BOUND
    assert largest_error(tmp_path / "plain", model) > 10 * BOUND


@pytest.mark.parametrize(
    ("name", "is_expert_parallel"), [("gpt-oss", False), ("DeepSeek-V3.2", False), ("DeepSeek-V4", True)]
)
def test_a_published_format_runs_on_two_workers(tmp_path, name, is_expert_parallel):
    packed, model = save_as_published(tmp_path, name)
    assert largest_error(packed, model, tensor_parallel_size=2, enable_expert_parallel=is_expert_parallel) < BOUND


def test_modelopt_may_describe_its_format_only_in_a_file_of_its_own(plain, tmp_path):
    packed, dequantized = quantize_and_dequantize(plain, "ModelOpt NVFP4", tmp_path)
    edit_json(packed / "config.json", quantization_config=None)
    (packed / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    )
    assert largest_error(packed, in_transformers(dequantized)) < BOUND


def test_compressed_tensors_may_give_its_layers_different_formats(plain, tmp_path):
    names = {"mlp": "int4, with zero points", "o_proj": "nvfp4"}
    groups = {"default": FORMATS["int4, in words"].config["config_groups"]["group_0"]}
    for part, name in names.items():
        config = FORMATS[name].config
        groups[part] = config["config_groups"]["group_0"] | {"targets": [f"re:.*{part}.*"], "format": config["format"]}
    mixed = with_config(FORMATS["int4, in words"], config_groups=groups, format="mixed-precision")
    exceptions = {part: FORMATS[name] for part, name in names.items()}
    packed = quantize(plain, mixed, tmp_path / "packed", dequantized=tmp_path / "dequantized", exceptions=exceptions)
    assert largest_error(packed, in_transformers(tmp_path / "dequantized")) < BOUND


def test_the_fp8_flag_rounds_plain_layers_and_leaves_an_fp8_checkpoint_alone(plain, tmp_path):
    model = in_transformers(plain)
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            for group in layer.weight.data.split(128, dim=1):
                scale = group.abs().amax(1, keepdim=True) / 448
                group.copy_((group / scale).to(torch.float8_e4m3fn).float() * scale)
    assert largest_error(plain, model, quantization="fp8") < 1e-4
    packed, _ = quantize_and_dequantize(plain, "quant_method fp8", tmp_path / "fp8")
    assert LLM(packed, kv_cache_size="1MiB", quantization="fp8")._engine.fingerprint["dtype"] == "float32+fp8"
    with pytest.raises(StartupError, match="quantised already, as awq-int4"):
        LLM(quantize_and_dequantize(plain, "awq", tmp_path / "awq")[0], quantization="fp8")


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale"), ("kv_scale",)])
def test_a_checkpoints_kv_scales_keep_an_fp8_cache_from_saturating(plain, tmp_path, names, kernels):
    """Keys and values that are 1,024 times as large, under scales as large, are stored as the same bytes."""
    tensors = safetensors.torch.load((plain / "model.safetensors").read_bytes())
    factors = {"q_proj.": 1 / 1024, "k_proj.": 1024, "v_proj.": 1024, "o_proj.weight": 1 / 1024}
    for name in tensors:
        tensors[name] *= next((factor for part, factor in factors.items() if f"layers.1.self_attn.{part}" in name), 1)
    folder = shutil.copytree(plain, tmp_path / "large")
    safetensors.torch.save_file(tensors, folder / "model.safetensors")

    def run(model):
        llm = LLM(model, kv_cache_size="1MiB", kv_cache_dtype="fp8", kernels=kernels)
        return exact(generate(llm, random_prompt(40, 0), **scored(4))), llm._engine.fingerprint["dtype"]

    expected, _ = run(plain)
    assert run(folder)[0] != expected
    for name in names:
        add_tensor(folder, f"model.layers.1.self_attn.{name}", torch.tensor(1024.0))
    assert run(folder) == (expected, "float32+scaled-fp8-kv")


def add_tensor(model, name, tensor):
    tensors = safetensors.torch.load((model / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {name: tensor}, model / "model.safetensors", {"format": "pt"})


def test_awq_scales_on_an_activation_are_applied(tmp_path):
    plain = save_tiny_model(tmp_path / "plain", **SHAPE, family="GPTNeoX", num_key_value_heads=4)
    packed, dequantized = quantize_and_dequantize(plain, "awq", tmp_path)
    model = in_transformers(dequantized)
    mlp = model.gpt_neox.layers[1].mlp
    mlp.act = _library("awq.modules.act").ScaledActivation(mlp.act, torch.linspace(0.5, 2, 160))
    add_tensor(packed, "gpt_neox.layers.1.mlp.act.scales", mlp.act.scales.data)
    assert largest_error(packed, model) < BOUND


@pytest.mark.parametrize("name", ["act_fn.scales", "down_proj.pre_quant_scale", "down_proj.weight_g_idx"])
def test_a_tensor_that_would_go_unread_is_refused(plain, tmp_path, name):
    packed, _ = quantize_and_dequantize(plain, "awq", tmp_path)
    add_tensor(packed, f"model.layers.0.mlp.{name}", torch.ones(160))
    with pytest.raises(StartupError, match=f"hold model.layers.0.mlp.{name}"):
        LLM(packed, kv_cache_size="1MiB")


def test_tensor_parallelism_works_with_reordered_groups_and_adapters(plain, tmp_path):
    import peft

    packed, dequantized = quantize_and_dequantize(plain, "gptq, reordered", tmp_path, head=True)
    adapter = save_adapter(plain, tmp_path / "a")
    model = peft.PeftModel.from_pretrained(in_transformers(dequantized), adapter)
    assert largest_error(packed, model, "a", tensor_parallel_size=2, lora_modules=[f"a={adapter}"]) < BOUND


def test_random_weights_take_the_configured_format(plain, tmp_path):
    for name in ("awq", "fp8", "int8", "nvfp4", "mxfp4"):
        llm = LLM(quantize_and_dequantize(plain, name, tmp_path / name)[0], load_format="dummy", kv_cache_size="1MiB")
        assert len(set(generate(llm, [5], max_tokens=9, seed=1, ignore_eos=True).outputs[0].token_ids)) > 5
        assert name in llm._engine.fingerprint["dtype"]


def weights(**changes):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT8 | {"strategy": "channel"} | changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("quant_method fp8", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("quant_method fp8", {"weight_block_size": [1, 8]}, "group_size 8"),
        ("quant_method fp8", {"weight_block_size": [128]}, "blocks of [128]"),
        ("quant_method fp8", {"weight_block_size": 128}, "blocks of 128"),
        ("quant_method fp8", {"expert_dtype": "int4"}, "expert_dtype 'int4'"),
        ("ModelOpt NVFP4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ("ModelOpt NVFP4", {"group_size": 32}, "group_size 32"),
        ("ModelOpt NVFP4", {"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"bits": 8}, "bits 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 8}, "group_size 8"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"backend": "llm-awq"}, "backend 'llm-awq'"),
        ("int8", weights() | {"format": "mxfp8-quantized"}, "format 'mxfp8-quantized'"),
        ("int8", weights(symmetric=False), "symmetric False"),
        ("int8", weights(num_bits=4), "num_bits 4"),
        ("int8", weights(actorder="group"), "actorder 'group'"),
        ("int8", weights(strategy="tensor_group"), "strategy 'tensor_group'"),
        ("int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name(plain, tmp_path, name, changes, named):
    edit_json(
        shutil.copytree(plain, tmp_path / "m") / "config.json", quantization_config=FORMATS[name].config | changes
    )
    with pytest.raises(StartupError, match=f"quantised with .*{re.escape(named)}.*not supported"):
        LLM(tmp_path / "m")


@pytest.mark.parametrize(
    ("stored", "claimed"),
    [
        ("gptq", "awq"),
        ("fp8", "int8"),
        ("int8", None),
        ("gptq", "gptq, one group"),
        ("awq", "fp8"),
        ("mxfp4", "nvfp4"),
        ("ModelOpt NVFP4", "ModelOpt FP8"),
        ("quant_method fp8", "quant_method fp8, ue8m0"),
    ],
)
def test_weights_in_another_layout_than_the_configured_one_are_refused(plain, tmp_path, stored, claimed):
    packed, _ = quantize_and_dequantize(plain, stored, tmp_path)
    edit_json(packed / "config.json", quantization_config=FORMATS[claimed].config if claimed else None)
    with pytest.raises(StartupError, match="Check that"):
        LLM(packed, kv_cache_size="1MiB")


def test_fp8_weights_without_their_config_or_their_scales_are_refused_for_that(plain, tmp_path):
    packed, _ = quantize_and_dequantize(plain, "quant_method fp8", tmp_path)
    tensors = safetensors.torch.load((packed / "model.safetensors").read_bytes())
    unscaled = {name: tensor for name, tensor in tensors.items() if "scale" not in name}
    safetensors.torch.save_file(unscaled, packed / "model.safetensors")
    with pytest.raises(StartupError, match="quantised as F8_E4M3, but has no scales"):
        LLM(packed, kv_cache_size="1MiB")
    edit_json(packed / "config.json", quantization_config=None)
    with pytest.raises(StartupError, match="quantised as F8_E4M3, but the model has no quantization_config"):
        LLM(packed, kv_cache_size="1MiB")


def test_a_malformed_description_of_the_format_is_refused_by_its_name(plain, tmp_path):
    model = shutil.copytree(plain, tmp_path / "m")
    (model / "hf_quant_config.json").write_text('{"quantization": "fp8"}')
    with pytest.raises(StartupError, match=r"hf_quant_config\.json is malformed"):
        LLM(model)
    edit_json(model / "config.json", quantization_config="fp8")
    with pytest.raises(StartupError, match=r"quantization_config of .* is not a JSON object"):
        LLM(model)


def test_a_layer_that_was_left_out_stays_plain_unless_it_is_fused_with_others(plain, tmp_path):
    packed, dequantized = quantize_and_dequantize(plain, "awq", tmp_path)
    rounded = safetensors.torch.load_file(dequantized / "model.safetensors")

    def leave_out(layer):
        tensors = safetensors.torch.load((packed / "model.safetensors").read_bytes())
        del tensors[f"{layer}.qweight"]
        safetensors.torch.save_file(
            tensors | {f"{layer}.weight": rounded[f"{layer}.weight"]}, packed / "model.safetensors"
        )

    leave_out("model.layers.0.mlp.down_proj")
    assert largest_error(packed, in_transformers(dequantized)) < BOUND
    leave_out("model.layers.1.self_attn.k_proj")
    with pytest.raises(StartupError, match=r"k_proj .* not quantised alike"):
        LLM(packed, kv_cache_size="1MiB")


def test_fp8_kv_doubles_the_kv_cache_and_changes_logprobs_little(tiny_model):
    plain = LLM(tiny_model, kv_cache_size="1MiB")
    halved = LLM(tiny_model, kv_cache_size="1MiB", kv_cache_dtype="fp8")
    assert halved._engine.limits.kv_cache_tokens == 2 * plain._engine.limits.kv_cache_tokens
    errors = errors_against(in_transformers(tiny_model), generate(halved, random_prompt(100), **scored(8)))
    assert 0.01 < errors.mean() < 0.15
