"""The real models, which `make test` fetches once so that the tests need no network."""

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import DEFAULT_MODEL, ModelSettings

LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"


def fetch(model=DEFAULT_MODEL):
    return Checkpoint.open(ModelSettings(model=model)).with_weights().folder


if __name__ == "__main__":
    for name in (DEFAULT_MODEL, LARGER_MODEL, GPT2):
        fetch(name)
