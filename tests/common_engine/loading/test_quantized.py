"""Each checkpoint here is packed by its format's own library."""

import re
import shutil

import pytest
import safetensors.torch
import torch

from baton import LLM, SamplingParams
from benchmarks.quantize import _library, awq, compressed, gptq, quantize
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.kernels.selection import native_variants
from common_engine.layers.quantization import stack_weights
from common_engine.loading.model_config import read_config
from common_engine.loading.weights import SafetensorsWeights
from common_engine.support.errors import StartupError
from tests.support.models import FAMILIES, edit_json, random_prompt, save_adapter, save_tiny_model
from tests.support.results import errors_against, generate, in_transformers, scored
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
        assert torch.equal(stack_weights({layer: matrix}, to_int8=False).dequantize(), wanted[f"{layer}.weight"]), layer
    model = in_transformers(dequantized)
    assert largest_error(packed, model, kernels="reference") < 1e-4
    assert max(largest_error(packed, model, kernels=kernels) for kernels in native_variants()) < BOUND


@pytest.mark.parametrize("name", ["gptq, reordered", "awq", "fp8", "int8"])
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
    for name in ("awq", "fp8", "int8"):
        llm = LLM(quantize_and_dequantize(plain, name, tmp_path / name)[0], load_format="dummy", kv_cache_size="1MiB")
        assert len(set(generate(llm, [5], max_tokens=9, seed=1, ignore_eos=True).outputs[0].token_ids)) > 5
        assert name in llm._engine.fingerprint["dtype"]


def weights(**changes):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT8 | {"strategy": "channel"} | changes}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ("gptq", {"quant_method": "fp8"}, "quant_method 'fp8'"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"bits": 8}, "bits 8"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 8}, "group_size 8"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"zero_point": False}, "zero_point False"),
        ("awq", {"backend": "llm-awq"}, "backend 'llm-awq'"),
        ("int8", weights() | {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("int8", weights(symmetric=False), "symmetric False"),
        ("int8", weights(num_bits=4), "num_bits 4"),
        ("int8", weights(actorder="group"), "actorder 'group'"),
        ("int8", weights(strategy="tensor_group"), "strategy 'tensor_group'"),
        ("int8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("int8", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (
            "int8",
            {"config_groups": weights()["config_groups"] | {"b": {"weights": FP8 | {"strategy": "tensor"}}}},
            "mixed",
        ),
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
    [("gptq", "awq"), ("fp8", "int8"), ("int8", None), ("gptq", "gptq, one group"), ("awq", "fp8")],
)
def test_weights_in_another_layout_than_the_configured_one_are_refused(plain, tmp_path, stored, claimed):
    packed, _ = quantize_and_dequantize(plain, stored, tmp_path)
    edit_json(packed / "config.json", quantization_config=FORMATS[claimed].config if claimed else None)
    with pytest.raises(StartupError, match="Check that"):
        LLM(packed, kv_cache_size="1MiB")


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
