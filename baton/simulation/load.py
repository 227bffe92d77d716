"""The requests of a simulation."""

import itertools
import random
from typing import NamedTuple

from common_engine.support.errors import StartupError

# Mooncake's traces name each run of this many prompt tokens.
SEGMENT_TOKENS = 512


class Arrival(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    segments: tuple[int, ...] = ()  # equal numbers stand for equal text; with none, the prompt is like no other
    text: str | None = None  # the real prompt, where the load has one


def synthetic_load(
    requests: int, prompt_tokens: int, output_tokens: int, seed: int, burstiness: float = 1
) -> list[Arrival]:
    """One a second, with gaps from a gamma distribution. At a burstiness of 1, they are Poisson arrivals."""
    chance = random.Random(seed)
    times = itertools.accumulate(chance.gammavariate(burstiness, 1 / burstiness) for _ in range(requests))
    return [Arrival(seconds, prompt_tokens, output_tokens) for seconds in times]


def rate_of(load: list[Arrival]) -> float:
    if load[-1].seconds == load[0].seconds:
        raise StartupError("All the requests arrive at one moment, so they have no rate. Raise --num-prompts.")
    return (len(load) - 1) / (load[-1].seconds - load[0].seconds)


def at_rate(load: list[Arrival], rate: float) -> list[Arrival]:
    """The same pattern, played faster or slower."""
    scale = rate_of(load) / rate
    return [arrival._replace(seconds=(arrival.seconds - load[0].seconds) * scale) for arrival in load]
