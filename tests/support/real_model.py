"""The real models, which the Makefile downloads first so that the tests need no network."""

import sys

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, ModelSettings

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"


def fetch(model=DEFAULT_MODEL):
    """Returns the model's folder in the Hugging Face cache."""
    return Checkpoint.open(ModelSettings(model=model)).with_weights().folder


if __name__ == "__main__":
    fetch(DEFAULT_MODEL)
    # Only exhaustive tests use the others.
    if "--all" in sys.argv:
        fetch(LARGER_MODEL)
        fetch(GPT2)
