"""Gives a native model's weights the names that its file uses, whatever a checkpoint wraps around them."""

import re

# A multimodal checkpoint keeps its language model under one of several prefixes, and Mamba's names differ from Llama's.
_RENAMINGS = [
    (re.compile(r"^(language_model\.model|model\.language_model|model\.text_model|backbone)\."), "model."),
    (re.compile(r"^language_model\.lm_head\."), "lm_head."),
    # transformers saves Kimi K2.5's layers under this name, though the published checkpoint does not.
    (re.compile(r"^model\.blocks\."), "model.layers."),
    (re.compile(r"^model\.embeddings?\."), "model.embed_tokens."),
    (re.compile(r"^model\.(norm_f|final_layernorm)\."), "model.norm."),
    # DeepSeek-V4 is published with names of its own, and without the prefix.
    (re.compile(r"^(model\.)?head\."), "lm_head."),
    (re.compile(r"^(model\.)?embed\."), "model.embed_tokens."),
    (re.compile(r"^(model\.)?hc_head_"), "model.hc_head.hc_"),
    (re.compile(r"^(?=layers\.|norm\.|embed_tokens\.)"), "model."),
    # BERT has a prefix only beside a head, and its oldest checkpoints have TensorFlow's names for a layer norm.
    (re.compile(r"^(bert|roberta)\."), ""),
    (re.compile(r"\.LayerNorm\.gamma$"), ".LayerNorm.weight"),
    (re.compile(r"\.LayerNorm\.beta$"), ".LayerNorm.bias"),
    # These are the embeddings of BERT, T5 and Whisper, and Whisper's LM head.
    (re.compile(r"^(embeddings\.word_embeddings|shared|(model\.)?decoder\.embed_tokens)\."), "model.embed_tokens."),
    (re.compile(r"^proj_out\."), "lm_head."),
]
_DEEPSEEK_V4_LAYER = re.compile(r"(model\.layers|mtp)\.\d+\.(attn|ffn|hc)[._]")
# These parts of the names within such a layer are replaced in this order.
_DEEPSEEK_V4_PARTS = {
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".hc_attn_": ".attn_hc.",
    ".hc_ffn_": ".ffn_hc.",
    ".attn.": ".self_attn.",
    ".ffn.": ".mlp.",
    ".attn_sink": ".sinks",
    ".indexer.compressor.": ".compressor.indexer.",
    ".indexer.weights_proj.": ".compressor.indexer.scorer.weights_proj.",
    ".indexer.wq_b.": ".compressor.indexer.q_b_proj.",
    ".wq_a.": ".q_a_proj.",
    ".wq_b.": ".q_b_proj.",
    ".q_norm.": ".q_a_norm.",
    ".wkv.": ".kv_proj.",
    ".wgate.": ".gate_proj.",
    ".norm.": ".kv_norm.",
    ".ape": ".position_bias",
    ".wo_a.": ".o_a_proj.",
    ".wo_b.": ".o_b_proj.",
    ".gate.bias": ".gate.e_score_correction_bias",
    ".shared_experts.w1.": ".shared_experts.gate_proj.",
    ".shared_experts.w2.": ".shared_experts.down_proj.",
    ".shared_experts.w3.": ".shared_experts.up_proj.",
}
# The scale of a layer's keys, of its values or of both in an fp8 KV cache. Older tools give it to the projection.
# Encoders and draft layers number their layers from 0 too, so they are left out.
KV_SCALE = re.compile(
    r"(?!mtp\.|.*(?:vision|visual|audio))\D*\.(?P<layer>\d+)\..*\.(?:(?P<of>k|v|kv)_scale|(?P<projection>k|v)_proj\.output_scale)"
)
_STACKED_EXPERTS = re.compile(r"(?P<prefix>.*\.experts)\.(?P<projection>(?:gate_up|up|down)_proj)(?:_(?P<suffix>\w+))?")
_STACKED_SUFFIXES = {None: "weight", "scale": "weight_scale", "scale_inv": "weight_scale_inv"}


def native_name(stored_name: str) -> str:
    name = stored_name
    for pattern, replacement in _RENAMINGS:
        name = pattern.sub(replacement, name)
    if _DEEPSEEK_V4_LAYER.match(name):
        for stored_part, native_part in _DEEPSEEK_V4_PARTS.items():
            name = name.replace(stored_part, native_part)
    return name


def native_module_name(stored_name: str) -> str:
    """Renames a whole layer, as an adapter names it."""
    return native_name(f"{stored_name}.").removesuffix(".")


def expert_names(name: str, num_experts: int) -> list[str]:
    """If a tensor holds all the experts of a layer, returns the name that each one's part would have by itself."""
    match = _STACKED_EXPERTS.fullmatch(name)
    if match is None:
        return []
    suffix = _STACKED_SUFFIXES.get(match["suffix"], match["suffix"])
    return [f"{match['prefix']}.{expert}.{match['projection']}.{suffix}" for expert in range(num_experts)]
