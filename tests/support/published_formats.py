"""Tiny checkpoints in the quantised formats that their architectures are published in."""

from benchmarks.quantize import compressed, deepseek_fp4, fp8, modelopt, mxfp4, quantize
from tests.support.models import FAMILIES, save_tiny_model
from tests.support.results import in_transformers


def with_config(weight_format, **changes):
    return weight_format._replace(config=weight_format.config | changes)


NOT_EXPERTS = r"^(?!.*\.experts\.)"
MIXED_LAYERS = {f"model.layers.{layer}.mixer.out_proj": {"quant_algo": "FP8"} for layer in (0, 4)}
MIXED_LAYERS |= {"backbone.layers.1.mixer.experts": {"quant_algo": "NVFP4", "group_size": 16}}
# Each has the architecture that a format is published with, the format, and the layers that have another or none.
PUBLISHED = {
    "DeepSeek-V3.2": ("DeepseekV32", fp8(16, "ue8m0"), {"weights_proj": None}),
    "Qwen3.5, stacked": ("Qwen3_5MoeText", fp8(32), {"in_proj_[ab]|shared_expert_gate": None}),
    "DeepSeek-V4": (
        "DeepseekV4",
        with_config(fp8(16, "ue8m0"), expert_dtype="fp4"),
        {r"\.experts\.": deepseek_fp4(), "compressor": None},
    ),
    "gpt-oss": ("GptOss", mxfp4(), {NOT_EXPERTS: None}),
    "Kimi": (
        "DeepseekV3",
        compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=16),
        {NOT_EXPERTS: None},
    ),
    "Qwen3 NVFP4": ("Qwen3Moe", modelopt("NVFP4"), {}),
    "Llama 4 NVFP4": ("Llama4Text", modelopt("NVFP4"), {"self_attn": None}),
    "Nemotron, mixed": (
        "NemotronH",
        with_config(modelopt("NVFP4"), quant_algo="MIXED_PRECISION", quantized_layers=MIXED_LAYERS),
        {"out_proj": modelopt("FP8"), NOT_EXPERTS: None},
    ),
}


def save_as_published(folder, name):
    family, weight_format, exceptions = PUBLISHED[name]
    # Two workers' halves of an expert of this size end in the middle of a group.
    sizes = {"intermediate_size": 96} if family == "GptOss" else {}
    plain = save_tiny_model(
        folder / "plain", dtype="float32", save_original_format="stacked" not in name, **FAMILIES[family] | sizes
    )
    packed = quantize(
        plain, weight_format, folder / "packed", dequantized=folder / "dequantized", exceptions=exceptions
    )
    return packed, in_transformers(folder / "dequantized")
