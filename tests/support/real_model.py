"""The real models, which the Makefile downloads first so that the tests need no network."""

import sys

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, ModelSettings

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN_T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"


def fetch(model=DEFAULT_MODEL):
    """Returns the model's folder in the Hugging Face cache."""
    return Checkpoint.open(ModelSettings(model=model)).with_weights().folder


if __name__ == "__main__":
    fetch(DEFAULT_MODEL)
    # Only exhaustive tests use the others.
    if "--all" in sys.argv:
        for model in (LARGER_MODEL, GPT2, VISION_MODEL, EMBEDDING_MODEL, RERANKER, FLAN_T5, WHISPER):
            fetch(model)
