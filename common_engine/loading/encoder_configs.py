"""Reads the `ModelConfig` of a model that has an encoder: BERT and its relatives, T5 and Whisper. It needs no torch."""

from dataclasses import replace

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import AttentionConfig, EncoderConfig, MediaEncoderConfig, ModelConfig
from common_engine.loading.native_config import load_with_transformers
from common_engine.models.hf_config import HFConfig
from common_engine.support.digests import digest_of

# Baton runs the head of a sequence classifier. The other classes here give embeddings, which need no head.
_BERT_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
# T5 has relative positions, and so no limit of its own. This is the length at which it was trained.
_T5_POSITIONS = 512


def read_encoder_config(checkpoint: Checkpoint, stored: HFConfig, *, has_overrides: bool) -> ModelConfig:
    """`stored` is config.json with any overrides."""
    config_object = load_with_transformers(checkpoint, stored if has_overrides else None)
    options = HFConfig(config_object.to_dict())
    read = {"t5": _t5_config, "whisper": _whisper_config}.get(stored["model_type"], _bert_config)
    return replace(read(options, stored), config_digest=digest_of([stored]))


def _bert_config(options: HFConfig, stored: HFConfig) -> ModelConfig:
    architecture = _architecture(options, _BERT_SUFFIXES)
    if options.get("position_embedding_type", "absolute") != "absolute":
        raise ValueError(f"its positions are {options['position_embedding_type']}. Choose a model with absolute ones.")
    if stored.get("auto_map"):
        raise ValueError("it is an encoder with code of its own. Choose a plain BERT, RoBERTa or XLM-RoBERTa.")
    num_heads = options.get_size("num_attention_heads")
    # RoBERTa's positions start after its padding token's id.
    first_position = 0 if options["model_type"] == "bert" else options["pad_token_id"] + 1
    config = _common_config(
        options,
        architecture,
        hidden_size=options.get_size("hidden_size"),
        intermediate_size=options.get_size("intermediate_size"),
        num_layers=options.num_layers,
        num_heads=num_heads,
        head_dim=options.get_size("hidden_size") // num_heads,
        max_positions=options.get_size("max_position_embeddings") - first_position,
        activation=options["hidden_act"],
    )
    # No layer's keys and values outlive that layer, so all of them take turns in the pages of the first.
    first = config.attention_of(0)
    return replace(config, attention=(first, *[replace(first, kv_source=0)] * (config.num_layers - 1)))


def _t5_config(options: HFConfig, stored: HFConfig) -> ModelConfig:
    # transformers ties every T5 unless the weights differ, and keeps what config.json said as this option.
    options.setdefault("scale_decoder_outputs", stored.get("tie_word_embeddings") is not False)
    config = _common_config(
        options,
        _architecture(options, ("ForConditionalGeneration", "WithLMHeadModel")),
        hidden_size=options.get_size("d_model"),
        intermediate_size=options.get_size("d_ff"),
        num_layers=options.get_size("num_decoder_layers"),
        num_heads=options.get_size("num_heads"),
        head_dim=options.get_size("d_kv"),
        max_positions=options.get_size("n_positions", _T5_POSITIONS),
        activation=options["dense_act_fn"],
    )
    return replace(
        config,
        has_gated_mlp=options["is_gated_act"],
        tie_word_embeddings=stored.get("tie_word_embeddings") is not False,
        encoder=EncoderConfig(num_layers=options.get_size("num_layers"), intermediate_size=config.intermediate_size),
    )


def _whisper_config(options: HFConfig, stored: HFConfig) -> ModelConfig:
    num_heads = options.get_size("decoder_attention_heads")
    if options.get_size("encoder_attention_heads") != num_heads:
        raise ValueError("its encoder and its decoder differ in their heads. Choose a model in which they are alike.")
    config = _common_config(
        options,
        _architecture(options, ("ForConditionalGeneration",)),
        hidden_size=options.get_size("d_model"),
        intermediate_size=options.get_size("decoder_ffn_dim"),
        num_layers=options.get_size("decoder_layers"),
        num_heads=num_heads,
        head_dim=options.get_size("d_model") // num_heads,
        max_positions=options.get_size("max_target_positions"),
        activation=options["activation_function"],
    )
    encoder = EncoderConfig(
        num_layers=options.get_size("encoder_layers"),
        intermediate_size=options.get_size("encoder_ffn_dim"),
        fixed_length=options.get_size("max_source_positions"),
    )
    # Each position of the encoder stands for two frames of the spectrogram.
    spectrogram = MediaEncoderConfig(modality="audio", embedding_size=2 * options.get_size("num_mel_bins"))
    return replace(config, encoder=encoder, media_encoder=spectrogram)


def _architecture(options: HFConfig, suffixes: tuple[str, ...]) -> str:
    architecture: str = (options.get("architectures") or [options["model_type"] + suffixes[0]])[0]
    if not architecture.endswith(suffixes):
        raise ValueError(f"it is a {architecture}. Choose a checkpoint whose class ends in {' or '.join(suffixes)}.")
    return architecture


def _common_config(
    options: HFConfig,
    architecture: str,
    *,
    hidden_size: int,
    intermediate_size: int,
    num_layers: int,
    num_heads: int,
    head_dim: int,
    max_positions: int,
    activation: str,
) -> ModelConfig:
    heads: AttentionConfig = HFConfig(num_attention_heads=num_heads, hidden_size=hidden_size, head_dim=head_dim).heads()
    options["activation"] = HFConfig.kernel_activation(activation)
    return ModelConfig(
        architecture=architecture,
        model_type=options["model_type"],
        vocab_size=options.get_size("vocab_size"),
        hidden_size=hidden_size,
        num_layers=num_layers,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=head_dim,
        max_position_embeddings=max_positions,
        attention=(heads,) * num_layers,
        config_digest="",
        intermediate_size=intermediate_size,
        dense_layers=tuple(range(num_layers)),
        has_gated_mlp=False,
        tie_word_embeddings=True,
        hf_config=options,
        dtype=str(options.get("dtype") or "float32"),
    )
