"""Tiny random vision models of each family, pictures for them, and what transformers makes of both."""

import base64
import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from tests.support.models import FAMILIES, edit_json, randomize_constants, save_tokenizer

_TEXT = {"vocab_size": 600, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 4096}
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_TOWER |= {"initializer_range": 0.15}
_NORMALIZED = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}


def _text_of(family):
    return {name: value for name, value in FAMILIES[family].items() if name != "family"}


def _idefics3(name):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    return {
        "config": {"text_config": {"model_type": "llama"}, "vision_config": _TOWER | {"image_size": 16}}
        | {"scale_factor": 2, "pad_token_id": 0},
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
        | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"},
        "other_tokens": tiles,
        "marker": "<image>",
        "image_processor": {"image_processor_type": f"{name}ImageProcessor", "size": {"longest_edge": 48}}
        | {"max_image_size": {"longest_edge": 16}},
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
    }


def _qwen(text, deepstack):
    tower = {"hidden_size": 32, "intermediate_size": 48, "depth": 3, "num_heads": 2, "patch_size": 4}
    tower |= {"out_hidden_size": 64, "num_position_embeddings": 36, "initializer_range": 0.15}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    return {
        "config": {"text_config": text | {"rope_parameters": rope}}
        | {"vision_config": tower | {"deepstack_visual_indexes": deepstack}},
        "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
        | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
        "marker": "<|vision_start|><|image_pad|><|vision_end|>",
        "image_processor": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
        | {"size": {"shortest_edge": 256, "longest_edge": 4096}},
        "processor": {"processor_class": "Qwen3VLProcessor"},
    }


def _gemma4(text):
    tower = _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 700, "standardize": True}
    return {
        "config": {"text_config": text, "vision_config": tower},
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "marker": "<|image|>",
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        "processor": {"processor_class": "Gemma4Processor"},
    }


# The part of a name before any hyphen is that of the config's class in transformers.
VISION_FAMILIES = {
    "Idefics3": _idefics3("Idefics3"),
    "SmolVLM": _idefics3("SmolVLM"),
    "Qwen3VL": _qwen({"num_hidden_layers": 3}, deepstack=[0, 1]),
    "Qwen3VLMoe": _qwen({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}, deepstack=[1]),
    "Qwen3_5": _qwen(_text_of("Qwen3_5Text"), deepstack=[]),
    "Qwen3_5Moe": _qwen(_text_of("Qwen3_5MoeText"), deepstack=[]),
    "Gemma3": {
        "config": {"text_config": _text_of("Gemma3Text"), "vision_config": _TOWER | {"image_size": 48}}
        | {"mm_tokens_per_image": 36},
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "marker": "<start_of_image>",
        "image_processor": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 48, "width": 48}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 36},
    },
    "Gemma4": _gemma4(_text_of("Gemma4Text") | {"use_bidirectional_attention": "vision"}),
    "Gemma4-shared_kv": _gemma4(_text_of("Gemma4Text-shared_kv") | {"vocab_size_per_layer_input": 600}),
    "Llama4": {
        "config": {
            "text_config": _text_of("Llama4Text"),
            "vision_config": _TOWER
            | {"image_size": 16, "intermediate_size": 128}
            | {"projector_input_dim": 40, "projector_output_dim": 40, "vision_output_dim": 40},
        },
        "tokens": {"image_token": "<|patch|>", "boi_token": "<|image_start|>", "eoi_token": "<|image_end|>"},
        "other_tokens": ["<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>"],
        "marker": "<|image|>",
        "image_processor": {"image_processor_type": "Llama4ImageProcessor", "size": {"height": 16, "width": 16}},
        "processor": {"processor_class": "Llama4Processor", "patch_size": 4},
    },
    "Kimi_K25": {
        "config": {
            "text_config": _text_of("DeepseekV3") | {"model_type": "deepseek_v3", "head_dim": None},
            "vision_config": _TOWER | {"pos_emb_height": 6, "pos_emb_width": 6},
            "projection_hidden_size": 32,
        },
        "tokens": {"image_token": "<|media_pad|>", "video_token": "<|video|>"}
        | {"vision_start_token": "<|media_begin|>", "vision_end_token": "<|media_end|>"},
        "marker": "<|media_begin|><|media_pad|><|media_end|>",
        "image_processor": {"image_processor_type": "Kimi_K25ImageProcessor", "patch_size": 4, "max_patches": 200},
        "processor": {"processor_class": "Kimi_K25Processor"},
    },
}
_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def save_vision_model(folder, name, dtype="float32"):
    import torch
    import transformers

    family = VISION_FAMILIES[name]
    save_tokenizer(folder, "byte_level")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*family["tokens"].values(), *family.get("other_tokens", ())])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("MARKER", family["marker"])
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=family["tokens"], pad_token="<unk>")
    (folder / "chat_template.jinja").write_text(template)
    (folder / "preprocessor_config.json").write_text(json.dumps(_NORMALIZED | family["image_processor"]))
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))

    text = {key: value for key, value in (_TEXT | family["config"]["text_config"]).items() if value is not None}
    options = family["config"] | {"text_config": text}
    config = getattr(transformers, f"{name.partition('-')[0]}Config")(**json.loads(json.dumps(options)))
    for role, token in family["tokens"].items():
        if hasattr(config, f"{role}_id"):
            setattr(config, f"{role}_id", tokenizer.token_to_id(token))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize_constants(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    """Returns blurred patches of colour, which any flip or turn changes."""
    patches = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def image_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    """Takes one of Pillow's images, or a file's bytes."""
    data = image if isinstance(image, bytes) else image_file(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def user_message(*parts):
    """A part is text, or an image as `data_url` takes it."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def load_processor(folder):
    """Returns transformers' processor. Most families' need the reference process, for their video's sake."""
    import transformers

    processor_class = getattr(
        transformers, json.loads((folder / "processor_config.json").read_text())["processor_class"]
    )
    unused_parts = {
        "Qwen3VLProcessor": lambda: {"video_processor": transformers.Qwen3VLVideoProcessor()},
        "Kimi_K25Processor": lambda: {"video_processor": transformers.Kimi_K25VideoProcessor()},
        "SmolVLMProcessor": lambda: {"video_processor": transformers.SmolVLMVideoProcessor()},
        "Gemma4Processor": lambda: {
            "video_processor": transformers.Gemma4VideoProcessor(),
            "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
        },
    }
    if processor_class.__name__ == "Idefics3Processor":
        return processor_class.from_pretrained(folder, backend="pil")
    options = json.loads((folder / "processor_config.json").read_text())
    del options["processor_class"]
    return processor_class(
        image_processor=transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
        tokenizer=transformers.AutoTokenizer.from_pretrained(folder),
        chat_template=(folder / "chat_template.jinja").read_text(),
        **unused_parts.get(processor_class.__name__, dict)(),
        **options,
    )


def _with_pillow_images(message):
    """transformers would read a URL with torchvision's compiled code, which does not load here."""

    def convert(part):
        if part["type"] != "image_url":
            return part
        data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        return {"type": "image", "image": Image.open(io.BytesIO(data))}

    content = message["content"]
    return message if isinstance(content, str) else message | {"content": list(map(convert, content))}


def logprobs_in_transformers(folder, messages, output_ids):
    """Returns the prompt's token ids, and the logprobs of the whole vocabulary before each of the output tokens."""
    import torch
    import transformers

    inputs = load_processor(folder).apply_chat_template(
        list(map(_with_pillow_images, messages)),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt_ids = inputs["input_ids"][0].tolist()
    inputs["input_ids"] = torch.tensor([prompt_ids + output_ids[:-1]])
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(output_ids) - 1))
    inputs["pixel_values"] = inputs["pixel_values"].float()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return prompt_ids, model(**inputs).logits[0, len(prompt_ids) - 1 :].log_softmax(-1).numpy()
