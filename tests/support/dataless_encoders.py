"""Serves a request with a model of each kind that has an encoder, on the GPU with no data."""

import tempfile
from pathlib import Path

import numpy as np
import transformers

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine_builder import load_engine
from common_engine.protocol.events import EncodeMedia
from common_engine.protocol.media import MediaItem
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import PoolingSpec, Request, Task

_PARAMS = SamplingParams(seed=1, max_tokens=3)
_POOLING = PoolingSpec(start=0, end=30, is_bidirectional=True, second_segment_start=9)


def _media(length, **fields):
    return (MediaItem(digest=b"", data=b"", offset=0, length=length, num_embeddings=length, **fields),)


def _cases():
    """transformers' default configs have the shapes of published models, with fewer layers here."""
    qwen_text = {"num_hidden_layers": 2, "num_key_value_heads": 8}
    return {
        "XLMRobertaModel": (
            transformers.XLMRobertaConfig(num_hidden_layers=2),
            Request([5] * 30, task=Task.EMBED, pooling=_POOLING),
        ),
        "T5ForConditionalGeneration": (
            transformers.T5Config(num_layers=2),
            Request([0], _PARAMS, encoder_prompt=[5] * 30),
        ),
        "WhisperForConditionalGeneration": (
            transformers.WhisperConfig(),
            Request([1, 2], _PARAMS, encoder_prompt=[0] * 1500, media=_media(1500)),
        ),
        "Qwen3VLForConditionalGeneration": (
            transformers.Qwen3VLConfig(text_config=qwen_text, vision_config={"deepstack_visual_indexes": [1]}),
            Request([7] * 24 + [5] * 6, _PARAMS, media=_media(24, grid_width=6)),
        ),
    }


def serve_encoder_models(dtype):
    """Returns the types of the events of each model's request."""
    return {name: _serve(name, config, request, dtype) for name, (config, request) in _cases().items()}


def _serve(architecture, config, request, dtype):
    with tempfile.TemporaryDirectory() as folder:
        config.architectures = [architecture]
        config.save_pretrained(folder)
        Path(folder, "preprocessor_config.json").write_text("{}")
        sizes = {"max_num_seqs": 5, "max_num_batched_tokens": 40, "max_model_len": 400}
        settings = EngineSettings(model=folder, load_format="dummy", dtype=dtype, **sizes)
        engine = load_engine(settings, Checkpoint.open(settings))
    events = []

    def on_events(new_events):
        events.extend(new_events)
        for event in new_events:
            if isinstance(event, EncodeMedia):
                shape = (request.media[0].num_embeddings, engine.media_encoder.bytes_per_token)
                engine.finish_encoding(event, {b"": np.zeros(shape, np.uint8)})

    engine.add_request(0, request)
    while engine.step(on_events):
        pass
    return [getattr(event, "message", type(event).__name__) for event in events]
