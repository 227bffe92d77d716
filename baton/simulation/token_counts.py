"""Counts the tokens of real text, with the best tokeniser that a command can reach."""

import math
import sys
from collections.abc import Sequence

from baton.cli.client import connect
from baton.config import ClientSettings
from baton.simulation.config import CostSettings, GpuSettings, LoadSettings
from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.tokenizer import VOCABULARY_FILES, Tokenizer

_BYTES_PER_TOKEN = 4


def count_tokens(settings: LoadSettings, texts: Sequence[str]) -> list[int]:
    counts: Sequence[int | None] = [None] * len(texts)
    if isinstance(settings, ClientSettings):
        counts = _count_on_server(settings, texts)
    elif isinstance(settings, CostSettings) and settings.costs_router:
        counts = _count_on_server(settings.costs_router, texts)
    elif isinstance(settings, GpuSettings) and settings.describes_a_gpu:
        counts = _count_locally(Checkpoint.open(settings), texts)
    num_uncounted = counts.count(None)
    if num_uncounted:
        print(
            f"No tokeniser counted {num_uncounted} of {len(texts)} texts, "
            f"so each {_BYTES_PER_TOKEN} bytes count as a token.",
            file=sys.stderr,
        )
    return [
        count or math.ceil(len(text.encode()) / _BYTES_PER_TOKEN) for count, text in zip(counts, texts, strict=True)
    ]


def _count_on_server(settings: ClientSettings, texts: Sequence[str]) -> list[int | None]:
    """Baton and vLLM have /tokenize, but OpenAI's API does not."""
    counts: list[int | None] = []
    with connect(settings) as client:
        for text in texts:
            response = client.post("/tokenize", json={"prompt": text, "add_special_tokens": False})
            if response.status_code in (401, 404, 405):
                return [None] * len(texts)
            counts.append(response.json().get("count") if response.is_success else None)
    return counts


def _count_locally(checkpoint: Checkpoint, texts: Sequence[str]) -> Sequence[int | None]:
    """A model that is only simulated may have nothing but its config.json."""
    if not any((checkpoint.folder / name).is_file() for name in VOCABULARY_FILES):
        return [None] * len(texts)
    tokenizer = Tokenizer(checkpoint)
    return [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
