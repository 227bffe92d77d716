"""Tiny random models that have an encoder or a pooler, and what sentence-transformers makes of them."""

import json

from tokenizers import Tokenizer, processors

from tests.support.models import VOCAB_SIZE, edit_json, randomize_constants, save_tiny_model, save_tokenizer

MAX_LENGTH = 96
_PAD_TOKEN = 0


def save_encoder(folder, family="Bert", num_labels=None, dtype="float32", **overrides):
    """With `num_labels` it is a classifier. Otherwise it has no sentence-transformers files until `add_pooling`."""
    import torch
    import transformers

    options = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 112, "num_hidden_layers": 2}
    options |= {"num_attention_heads": 4, "initializer_range": 0.15, "pad_token_id": _PAD_TOKEN}
    # RoBERTa's positions start after the padding token's id, and it has no segments.
    is_bert = family == "Bert"
    options |= {"max_position_embeddings": MAX_LENGTH + (not is_bert), "type_vocab_size": 2 if is_bert else 1}
    config = getattr(transformers, f"{family}Config")(**options | overrides, num_labels=num_labels or 2)
    torch.manual_seed(0)
    model_class = transformers.AutoModelForSequenceClassification if num_labels else transformers.AutoModel
    model = model_class.from_config(config)
    randomize_constants(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _save_tokenizer(folder, single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1")
    input_names = ["input_ids", "attention_mask", *["token_type_ids"] * is_bert]
    edit_json(folder / "tokenizer_config.json", model_input_names=input_names, model_max_length=MAX_LENGTH)
    return folder


def save_decoder_embedder(folder, dtype="float32"):
    """Like Qwen3-Embedding, it has no LM head, pools its last token, and has a prompt for queries."""
    import transformers

    save_tiny_model(folder, family="Qwen3", head_dim=16, dtype=dtype)
    transformers.AutoModel.from_pretrained(folder).save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    _save_tokenizer(folder, single="$A </s>", pair="$A $B </s>")
    return add_pooling(folder, "lasttoken", prompts={"query": "Find the answer to the question: ", "document": ""})


def add_pooling(folder, mode, *, normalizes=True, dense_size=None, include_prompt=True, prompts=None, **options):
    """Writes the files of sentence-transformers, as most published models have them."""
    import safetensors.torch
    import torch

    flag = {"cls": "cls_token", "lasttoken": mode, "mean_sqrt_len_tokens": mode}.get(mode, f"{mode}_tokens")
    pooling = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
    configs = {"Transformer": None, "Pooling": pooling | {"include_prompt": include_prompt}}
    if dense_size:
        activation = "torch.nn.modules.activation.Tanh"
        configs["Dense"] = {"in_features": 64, "out_features": dense_size, "activation_function": activation}
    if normalizes:
        configs["Normalize"] = None
    modules = []
    for index, (kind, config) in enumerate(configs.items()):
        path = f"{index}_{kind}" if index else ""
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
        if config:
            (folder / path).mkdir()
            (folder / path / "config.json").write_text(json.dumps(config))
    if dense_size:
        weights = {"linear.weight": 0.1 * torch.randn(dense_size, 64), "linear.bias": torch.randn(dense_size)}
        safetensors.torch.save_file(weights, folder / "2_Dense" / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 80} | options))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts or {}}))
    return folder


def save_t5(folder, dtype="float32", **overrides):
    import torch
    import transformers

    options = {"vocab_size": VOCAB_SIZE, "d_model": 64, "d_ff": 112, "d_kv": 32, "num_heads": 4, "num_layers": 3}
    options |= {"num_decoder_layers": 2, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20}
    options |= {"decoder_start_token_id": _PAD_TOKEN, "eos_token_id": 2}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**options | overrides))
    randomize_constants(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    _save_tokenizer(folder, single="$A </s>", pair="$A </s> $B </s>")
    return folder


def _save_tokenizer(folder, *, single, pair):
    save_tokenizer(folder, "byte_level")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 1), ("</s>", 2)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", pad_token="<unk>", chat_template=None)


def embed_in_sentence_transformers(folder, texts, **options):
    """Like the next function, it runs in the reference process."""
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(str(folder), model_kwargs={"dtype": "float32"})
    return model.encode(texts, **options)


def score_in_sentence_transformers(folder, pairs):
    import sentence_transformers

    return sentence_transformers.CrossEncoder(str(folder), model_kwargs={"dtype": "float32"}).predict(pairs)
