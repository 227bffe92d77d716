"""Reads the shapes of a native model's attention, recurrent and expert layers from its config. It needs no torch.

Architectures have several names for the same thing. No rule here depends on which architecture it is, only on the
options that its config class declares.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from common_engine.config import STRIP
from common_engine.config.model_config import (
    AttentionConfig,
    CompressedAttentionConfig,
    IndexerConfig,
    MLAConfig,
    MoEConfig,
    RecurrentConfig,
)
from common_engine.models.hf_config import HFConfig

_MAX_LATENT_KEY_DIM = 576
_MAX_STATE_SIZE = 256
# Mamba-1's channels are divided into at most this many groups, which is then its largest tensor-parallel size.
_MAX_MAMBA_GROUPS = 8
# An architecture that declares one of these options can also have layers of the types beside it.
_LAYER_TYPES_BY_OPTION = {
    "attention_chunk_size": ("chunked_attention",),
    "index_topk": ("indexed_attention", "deepseek_sparse_attention"),
    "linear_num_value_heads": ("linear_attention",),
    "mamba_num_heads": ("linear_attention", "moe", "mlp"),
    "state_size": ("linear_attention",),
    "mamba_d_state": ("linear_attention",),
    "compress_rates": ("compressed_sparse_attention", "heavily_compressed_attention"),
}
_TYPES_WITHOUT_ATTENTION = ("linear_attention", "moe", "mlp")
# Each field of `RecurrentConfig`, with its names in gated delta-net models and in Mamba models.
_RECURRENT_OPTIONS = {
    "num_heads": ("linear_num_value_heads", "mamba_num_heads", "num_heads"),
    "num_groups": ("linear_num_key_heads", "n_groups"),
    "state_size": ("linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size"),
    "head_dim": ("linear_value_head_dim", "mamba_head_dim", "head_dim"),
    "conv_kernel_size": ("linear_conv_kernel_dim", "mamba_d_conv", "conv_kernel"),
}


def layer_fields(options: HFConfig, layer_heads: Sequence[AttentionConfig]) -> dict[str, Any]:
    """Returns the fields of a `ModelConfig` that describe its layers. `layer_heads` has each layer's KV heads."""
    num_layers = len(layer_heads)
    other_types = [each for option, types in _LAYER_TYPES_BY_OPTION.items() if option in options for each in types]
    layer_types = options.layer_types(num_layers, other_types)
    if set(layer_types) <= {"moe", "mlp"}:
        raise ValueError("it has neither attention nor recurrent layers. Fix its config.json.")
    mla = _mla_config(options, num_layers)
    if mla:
        layer_heads = [AttentionConfig(num_kv_heads=1, head_dim=mla.kv_lora_rank + mla.qk_rope_head_dim)] * num_layers
    moe = _moe_config(options, layer_types)
    dense_size_option = _first_declared(options, "intermediate_size_mlp", "intermediate_size")
    if _has_one_part_per_layer(options):
        dense_layers = _indices_of("mlp", layer_types)
    else:
        dense_layers = tuple(layer for layer in range(num_layers) if not (moe and layer in moe.layers))
    return {
        "attention": _attention_configs(options, layer_types, layer_heads),
        "mla": mla,
        "compressed_attention": _compressed_attention_config(options, layer_types),
        "num_residual_streams": options.get_size("hc_mult", 1),
        "recurrent": _recurrent_config(options, layer_types),
        "moe": moe,
        "dense_layers": dense_layers,
        "intermediate_size": options.get_size(dense_size_option) if dense_size_option in options else 0,
        "has_gated_mlp": options.get("mlp_hidden_act") != "relu2",
        "per_layer_embedding_size": options.get("hidden_size_per_layer_input") or 0,
    }


def _has_one_part_per_layer(options: HFConfig) -> bool:
    """In Mamba and Nemotron-H, an MLP does not follow each attention or recurrent layer, but is a layer by itself."""
    return "conv_kernel" in options


def _attention_configs(
    options: HFConfig, layer_types: list[str], layer_heads: Sequence[AttentionConfig]
) -> tuple[AttentionConfig | None, ...]:
    first_sharing_layer = len(layer_types) - (options.get("num_kv_shared_layers") or 0)
    last_with_own_kv: dict[str, int] = {}  # by the layer's type
    configs: list[AttentionConfig | None] = []
    for index, layer_type in enumerate(layer_types):
        if layer_type in _TYPES_WITHOUT_ATTENTION:
            configs.append(None)
            continue
        if index < first_sharing_layer:
            last_with_own_kv[layer_type] = index
        elif layer_type not in last_with_own_kv:
            raise ValueError(f"its layer {index} shares its KV, but no earlier layer of its type has any.")
        if layer_heads[index] != layer_heads[layer_types.index(layer_type)]:
            raise ValueError(f"its {layer_type} layers differ in their heads. Choose a model in which they are alike.")
        window = options.window_of(layer_type)
        kv_source = None if index < first_sharing_layer else last_with_own_kv[layer_type]
        is_chunked = window > 0 and layer_type == "chunked_attention"
        configs.append(
            dataclasses.replace(layer_heads[index], window=window, is_chunked=is_chunked, kv_source=kv_source)
        )
    return tuple(configs)


def _mla_config(options: HFConfig, num_layers: int) -> MLAConfig | None:
    if "kv_lora_rank" not in options:
        return None
    indexer = None
    if "index_topk" in options:
        indexer = _indexer_config(options, _indices_of("full", options.get("indexer_types") or ["full"] * num_layers))
        if 0 not in indexer.layers:
            raise ValueError("its first layer has no indexer of its own. Fix its config.json.")
    rope_dim = _whole_strips(options, "qk_rope_head_dim", _MAX_LATENT_KEY_DIM)
    return MLAConfig(
        q_lora_rank=options.get_size("q_lora_rank") if options.get("q_lora_rank") else 0,
        kv_lora_rank=_whole_strips(options, "kv_lora_rank", _MAX_LATENT_KEY_DIM - rope_dim),
        qk_nope_head_dim=options.get_size("qk_nope_head_dim"),
        qk_rope_head_dim=rope_dim,
        v_head_dim=options.get_size("v_head_dim"),
        indexer=indexer,
    )


def _indexer_config(options: HFConfig, layers: tuple[int, ...]) -> IndexerConfig:
    return IndexerConfig(
        num_heads=options.get_size("index_n_heads"),
        head_dim=_whole_strips(options, "index_head_dim", _MAX_LATENT_KEY_DIM),
        top_k=options.get_size("index_topk"),
        layers=layers,
    )


def _compressed_attention_config(options: HFConfig, layer_types: list[str]) -> CompressedAttentionConfig | None:
    if "compress_rates" not in options:
        return None
    ratios = HFConfig(options["compress_rates"])
    indexer = _indexer_config(options, _indices_of("compressed_sparse_attention", layer_types))
    _check_compressed_attention_options(options)
    return CompressedAttentionConfig(
        compress_ratios=tuple(0 if each == "sliding_attention" else ratios.get_size(each) for each in layer_types),
        indexer=indexer,
        q_lora_rank=options.get_size("q_lora_rank"),
        rope_dim=_compressed_rope_dim(options, indexer),
        o_groups=options.get_size("o_groups"),
        o_lora_rank=options.get_size("o_lora_rank"),
    )


def _compressed_rope_dim(options: HFConfig, indexer: IndexerConfig) -> int:
    head_dim = _whole_strips(options, "head_dim", _MAX_LATENT_KEY_DIM)
    sizes = {int(head_dim * rope.get("partial_rotary_factor", 1)) for rope in options["rope_parameters"].values()}
    rope_dim = sizes.pop()
    if sizes or rope_dim not in range(2, min(head_dim, indexer.head_dim) + 1, 2):
        raise ValueError(
            "its RoPE must rotate one even number of values in all its heads, the indexer's too. "
            "Fix partial_rotary_factor or qk_rope_head_dim in its config.json."
        )
    return rope_dim


def _check_compressed_attention_options(options: HFConfig) -> None:
    for key in ("sliding_window", "hc_sinkhorn_iters"):
        options.get_size(key)
    if not options["hc_eps"] > 0:
        raise ValueError(f"hc_eps is {options['hc_eps']} in its config.json. Set it to a positive number.")
    if options["num_key_value_heads"] != 1:
        raise ValueError("compressed attention has one KV head. Set num_key_value_heads to 1 in its config.json.")
    if options.get_size("num_attention_heads") % options.get_size("o_groups"):
        raise ValueError("its num_attention_heads is no multiple of its o_groups. Fix its config.json.")
    if options["scoring_func"] not in ("sqrtsoftplus", "sigmoid"):
        raise ValueError(f"its scoring_func is {options['scoring_func']}. Choose a model with sqrtsoftplus or sigmoid.")


def _recurrent_config(options: HFConfig, layer_types: list[str]) -> RecurrentConfig | None:
    layers = _indices_of("linear_attention", layer_types)
    if not layers:
        return None
    names = {field: _first_declared(options, *candidates) for field, candidates in _RECURRENT_OPTIONS.items()}
    if names["num_groups"] not in options:
        return _mamba1_config(options, layers, names)
    sizes = {field: options.get_size(name) for field, name in names.items()}
    _whole_strips(options, names["state_size"], _MAX_STATE_SIZE)
    _whole_strips(options, names["head_dim"], _MAX_STATE_SIZE)
    if sizes["num_heads"] % sizes["num_groups"]:
        raise ValueError(f"its {names['num_heads']} is no multiple of its {names['num_groups']}. Fix its config.json.")
    return RecurrentConfig(layers=layers, **sizes)


def _mamba1_config(options: HFConfig, layers: tuple[int, ...], names: dict[str, str]) -> RecurrentConfig:
    if "mamba_expand" in options:
        num_channels = options.get_size("mamba_expand") * options.get_size("hidden_size")
    else:
        num_channels = options.get_size("intermediate_size")
    if num_channels % STRIP:
        raise ValueError(f"its Mamba layers have {num_channels} channels. Choose a model with a multiple of {STRIP}.")
    return RecurrentConfig(
        layers=layers,
        num_heads=num_channels // STRIP,
        num_groups=math.gcd(num_channels // STRIP, _MAX_MAMBA_GROUPS),
        state_size=options.get_size(names["state_size"]),
        head_dim=STRIP,
        conv_kernel_size=options.get_size(names["conv_kernel_size"]),
        dt_rank=options.get_size(_first_declared(options, "mamba_dt_rank", "time_step_rank")),
    )


def _moe_config(options: HFConfig, layer_types: list[str]) -> MoEConfig | None:
    top_k_option = _first_declared(options, "top_k_experts", "num_experts_per_tok")
    if top_k_option not in options or not options.get("enable_moe_block", True):
        return None
    num_experts = options.get_size(_first_declared(options, "n_routed_experts", "num_experts", "num_local_experts"))
    if num_experts == 1 and "expert_layer_period" in options:
        return None  # Jamba then has plain MLPs.
    top_k = options.get_size(top_k_option)
    if top_k > num_experts:
        raise ValueError(f"a token takes more than its {num_experts} experts. Fix its config.json.")
    if "n_group" in options:
        _check_expert_groups(options, num_experts, top_k)
    intermediate_size = options.get_size("moe_intermediate_size", options.get("intermediate_size"))
    return MoEConfig(
        num_experts=num_experts,
        top_k=top_k,
        intermediate_size=intermediate_size,
        layers=_moe_layers(options, layer_types),
        shared_intermediate_size=_shared_expert_size(options, intermediate_size),
        latent_size=options.get("moe_latent_size") or 0,
    )


def _check_expert_groups(options: HFConfig, num_experts: int, top_k: int) -> None:
    num_groups = options.get_size("n_group")
    group_size, remainder = divmod(num_experts, num_groups)
    if remainder or group_size < 2 or options.get_size("topk_group") * group_size < top_k:
        raise ValueError(f"its n_group and topk_group do not suit its {num_experts} experts. Fix its config.json.")


def _moe_layers(options: HFConfig, layer_types: list[str]) -> tuple[int, ...]:
    if _has_one_part_per_layer(options):
        return _indices_of("moe", layer_types)
    if options.get("mlp_layer_types"):
        return tuple(layer for layer, mlp_type in enumerate(options["mlp_layer_types"]) if mlp_type != "dense")
    if "expert_layer_period" in options:
        return tuple(range(options["expert_layer_offset"], len(layer_types), options.get_size("expert_layer_period")))
    if "moe_layers" in options:
        return tuple(layer for layer in options["moe_layers"] if layer < len(layer_types))
    step = options.get_size("decoder_sparse_step", 1)
    dense_layers = {*(options.get("mlp_only_layers") or ()), *range(options.get("first_k_dense_replace") or 0)}
    return tuple(layer for layer in range(step - 1, len(layer_types), step) if layer not in dense_layers)


def _shared_expert_size(options: HFConfig, expert_size: int) -> int:
    size_option = _first_declared(options, "moe_shared_expert_intermediate_size", "shared_expert_intermediate_size")
    if size_option in options:
        return options.get_size(size_option)
    # With either of these options, an MLP of the usual size runs beside the experts.
    if "intermediate_size_mlp" in options or "enable_moe_block" in options:
        return options.get_size("intermediate_size")
    if "compress_rates" in options:
        return expert_size  # DeepSeek-V4 has one shared expert, whatever its config says.
    return expert_size * (options.get("n_shared_experts") or 0)


def _whole_strips(options: HFConfig, key: str, limit: int) -> int:
    size = options.get_size(key)
    if size % STRIP or size > limit:
        raise ValueError(f"its {key} is {size}. Choose a model in which that is a multiple of {STRIP}, up to {limit}.")
    return size


def _first_declared(options: HFConfig, *names: str) -> str:
    """Returns the first of these names that the config has, or else the last."""
    return next((name for name in names if name in options), names[-1])


def _indices_of(value: str, values: Sequence[str]) -> tuple[int, ...]:
    return tuple(index for index, each in enumerate(values) if each == value)
