"""Tiny random models, saved by transformers so that their files are the real thing."""

import json
import random

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

VOCAB_SIZE = 520
END_TOKEN = 2
# The tiny model's KV block: tokens, layers, KV heads, keys and values, head size, and the bytes of a bfloat16.
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 2
_WINDOWED = {"use_sliding_window": True, "sliding_window": 24}
# These architectures have native model files. Each value holds arguments of `save_tiny_model`.
FAMILIES = {
    "Qwen2": {"family": "Qwen2", "tie_word_embeddings": True, **_WINDOWED, "max_window_layers": 1},
    "Qwen3": {"family": "Qwen3", "head_dim": 32, **_WINDOWED, "layer_types": ["sliding_attention", "full_attention"]},
    "Mistral": {"family": "Mistral", "sliding_window": 37},
    "Mixtral": {"family": "Mixtral", "num_local_experts": 4, "sliding_window": 50},
    "Qwen3Moe": {"family": "Qwen3Moe", "num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    | {"num_hidden_layers": 4, "decoder_sparse_step": 1, "mlp_only_layers": [1]},
}
_GEMMA = {"head_dim": 16, "sliding_window": 21, "query_pre_attn_scalar": 7}
_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_GEMMA4 = {
    "family": "Gemma4Text",
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 21,
    "initializer_range": 0.05,
}
_DEEPSEEK_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_DEEPSEEK_EXPERTS |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 48, "first_k_dense_replace": 1}
_LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 16, "v_head_dim": 20, **_DEEPSEEK_EXPERTS}
# With few heads, many scores are exactly 0 after the ReLU, and transformers breaks such ties arbitrarily.
_INDEXER = {"index_n_heads": 26, "index_head_dim": 32, "index_topk": 40}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 4096}
_DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
_DELTA_NET |= {"linear_value_head_dim": 16, "head_dim": 64, "num_hidden_layers": 3, "initializer_range": 0.08}
_DELTA_NET |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 48}
_MAMBA2 = {"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "head_dim": 64}
_NO_ATTENTION = dict.fromkeys(["num_attention_heads", "num_key_value_heads", "intermediate_size"])
_COMPRESSED = {"num_key_value_heads": 1, "head_dim": 48, "qk_rope_head_dim": 12, "sliding_window": 19}
_COMPRESSED |= {"q_lora_rank": 24, "o_groups": 2, "o_lora_rank": 20, "compress_ratios": [0, 4, 128]}
# With shorter groups than the published 128 tokens, a short prompt fills several.
_COMPRESSED |= {"compress_rate_hca": 16}
FAMILIES |= {
    "GptOss": {"family": "GptOss", "head_dim": 16, "num_local_experts": 6, "sliding_window": 19, "swiglu_limit": 1.5}
    | {"max_position_embeddings": 131072},
    "MiniMaxM2": {"family": "MiniMaxM2", "head_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}},
    "Llama4Text": {"family": "Llama4Text", "head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 80}
    | {"interleave_moe_layer_step": 2, "no_rope_layer_interval": 2, "attention_chunk_size": 40, "floor_scale": 50},
    "Gemma3Text": {"family": "Gemma3Text", **_GEMMA, "layer_types": _SLIDING_THEN_FULL},
    "Gemma4Text": {**_GEMMA4, "layer_types": _SLIDING_THEN_FULL, "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"final_logit_softcapping": 3.0},
    "Gemma4Text-shared_kv": {**_GEMMA4, "layer_types": _SLIDING_THEN_FULL * 2, "num_hidden_layers": 4}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": VOCAB_SIZE},
    "DeepseekV3": {
        "family": "DeepseekV3",
        **_LATENT,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.8},
    },
    "DeepseekV32": {"family": "DeepseekV32", **_LATENT, **_INDEXER},
    "GlmMoeDsa": {"family": "GlmMoeDsa", **_LATENT, **_INDEXER, "indexer_types": ["full", "shared"]},
    "Qwen3Next": {"family": "Qwen3Next", **_DELTA_NET, **_QWEN_EXPERTS, "mlp_only_layers": [0]},
    "Qwen3_5Text": {"family": "Qwen3_5Text", **_DELTA_NET},
    "Qwen3_5MoeText": {"family": "Qwen3_5MoeText", **_DELTA_NET, **_QWEN_EXPERTS},
    "NemotronH": {"family": "NemotronH", **_MAMBA2, **_DEEPSEEK_EXPERTS, "moe_shared_expert_intermediate_size": 48}
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"]}
    | {"num_hidden_layers": 5, "initializer_range": 0.08},
    "Mamba": {"family": "Mamba", **_NO_ATTENTION, "state_size": 12},
    "FalconMamba": {"family": "FalconMamba", **_NO_ATTENTION, "use_bias": True, "use_conv_bias": False}
    | {"expand": 16, "intermediate_size": 96},  # The published model's config also has an `expand` that is not used.
    "Mamba2": {"family": "Mamba2", **_NO_ATTENTION, "num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 16},
    "Jamba": {"family": "Jamba", "num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1}
    | {"num_experts": 4, "mamba_d_state": 8, "initializer_range": 0.08},
    "DeepseekV4": {"family": "DeepseekV4", **_COMPRESSED, **_INDEXER, "index_topk": 9, "swiglu_limit": 1.5}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "intermediate_size": None}
    | {"num_hidden_layers": 3, "num_hash_layers": 1, "hc_mult": 3, "hc_sinkhorn_iters": 4, "rope_parameters": _YARN},
}
# These run on the Transformers backend.
TRANSFORMERS_FAMILIES = {
    "Gemma": {"family": "Gemma", "head_dim": 16},
    "Gemma 2": {"family": "Gemma2", **_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "Phi": {"family": "Phi"},
    "Phi-3": {"family": "Phi3", "pad_token_id": 0, "sliding_window": 30},
    "OLMo": {"family": "Olmo", "clip_qkv": 2.0},
    "OLMo 2": {"family": "Olmo2"},
    "OLMoE": {"family": "Olmoe", "num_experts": 4, "num_experts_per_tok": 2},
    "GPT-2": {"family": "GPT2", "num_key_value_heads": 4},
    "GPT-NeoX": {"family": "GPTNeoX", "num_key_value_heads": 4},
    "Llama with GELU": {"hidden_act": "gelu"},
}
fresh_prompts = random.Random(10**6)
_SPECIALS = ["<unk>", "<s>", "</s>", "<|turn|>"]
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
_CORPUS = [
    "Hello world, hello again world! The quick brown fox jumps over the lazy dog in the world.",
    "A relay team passes the baton from runner to runner, and nobody stops on the way to the finish.",
    'She wrote {"name": "value", "count": 12, "items": [true, false, null]} on the board.\n\n  Then left.',
    "Crème brûlée, naïve café. Привет, мир! 你好，世界。こんにちは 🙂🙂 👩‍🚀",  # noqa: RUF001
    "system user assistant tool function arguments weather city answer question number string object",
]


def save_tiny_model(
    folder,
    *,
    family="Llama",
    tokenizer="byte_level",
    dtype="bfloat16",
    shard_size="1GB",
    seed=0,
    save_original_format=True,
    **overrides,
):
    import torch
    import transformers

    shape = {"hidden_size": 64, "intermediate_size": 112, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 2, "max_position_embeddings": 32768, **shape}
    # With the default of 0.02 attention is uniform, and wrong KV would hardly show.
    config |= {"initializer_range": 0.15, "bos_token_id": 1, "eos_token_id": END_TOKEN, **overrides}
    # None removes a key of the usual shape, which some architectures do not have.
    config = {key: value for key, value in config.items() if value is not None or key not in shape}
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**config))
    randomize_constants(model)
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size=shard_size, save_original_format=save_original_format
    )
    save_tokenizer(folder, tokenizer)
    return folder


def randomize_constants(model):
    """transformers starts some weights at constants, under which a forgotten one would go unseen."""
    import torch

    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "norm" in name.lower() or name.endswith(("bias", "scale", "scalar", ".D", "base")):
                tensor += 0.2 * torch.randn_like(tensor)
            elif name.endswith("tid2eid"):
                tensor.random_(model.config.n_routed_experts)
            elif model.config.model_type == "deepseek_v4" and name.endswith("sinks"):
                tensor.normal_()
            elif name.endswith("mm_input_projection_weight"):
                tensor.normal_(std=0.15)


def save_adapter(model, folder, seed=0, **config):
    """Saves a LoRA adapter with PEFT. Both A and B are random, so that it changes the output."""
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    torch.manual_seed(seed)
    defaults = {"target_modules": "all-linear", "init_lora_weights": False, "r": 8, "lora_alpha": 12}
    peft.get_peft_model(base, peft.LoraConfig(**defaults | config)).save_pretrained(folder)
    return folder


def lora_modules(adapters):
    return [f"{name}={path}" for name, path in adapters.items()]


def save_tokenizer(folder, kind):
    build = {"byte_level": _byte_level, "sentencepiece": _sentencepiece}[kind]
    build().save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": _TEMPLATE}))


def save_scripted_model(folder, script):
    """Saves a model that completes any prompt with the strings in `script`, each of them one token."""
    import safetensors.torch
    import torch

    save_tiny_model(folder, vocab_size=VOCAB_SIZE + len(script))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(script)
    tokenizer.save(str(folder / "tokenizer.json"))
    weights = {
        name: torch.zeros_like(w) for name, w in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    embedding = weights["model.embed_tokens.weight"]
    head = weights["lm_head.weight"]
    ids = [*map(tokenizer.token_to_id, script)]
    weights["model.norm.weight"] += 1
    # The layers add nothing, so the last token's embedding alone picks the next: axis i leads to the i-th string.
    embedding[:, 0] = 1
    embedding[ids] = torch.eye(64, dtype=embedding.dtype)[1 : len(ids) + 1]
    head[[*ids, END_TOKEN], range(len(ids) + 1)] = 8
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompt(length, seed=None):
    """Returns random token ids. With no seed, no cache has seen them."""
    rng = fresh_prompts if seed is None else random.Random(seed)
    return [rng.randrange(len(_SPECIALS), 500) for _ in range(length)]


def _byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=_SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def _sentencepiece():
    """Builds a tokeniser like Llama 2's: words begin with a space mark, and unknown characters fall back to bytes."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator(_CORPUS[:3], trainers.BpeTrainer(vocab_size=250, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    names = [*_SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {name: index for index, name in enumerate(names)}
    merges = [tuple(pair) for pair in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(_SPECIALS)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer
