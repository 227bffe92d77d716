"""A load is the list of requests that a simulation or a benchmark sends, in order of arrival."""

import itertools
import random
from typing import NamedTuple

from common_engine.support.errors import StartupError

# Mooncake's traces give a hash id to each segment of this many prompt tokens.
SEGMENT_TOKENS = 512


class Arrival(NamedTuple):
    """One request, which arrives `seconds` after the load begins."""

    seconds: float
    prompt_tokens: int
    output_tokens: int
    # These are the hash ids of the prompt's segments. Equal ids mean equal text, and with none the prompt is unique.
    segments: tuple[int, ...] = ()
    # This is the prompt itself, if the load has real text.
    text: str | None = None


def synthetic_load(
    requests: int, prompt_tokens: int, output_tokens: int, seed: int, burstiness: float = 1
) -> list[Arrival]:
    """Makes one request per second on average, at gamma-distributed intervals. A burstiness of 1 gives Poisson."""
    rng = random.Random(seed)
    times = itertools.accumulate(rng.gammavariate(burstiness, 1 / burstiness) for _ in range(requests))
    return [Arrival(seconds, prompt_tokens, output_tokens) for seconds in times]


def rate_of(load: list[Arrival]) -> float:
    if load[-1].seconds == load[0].seconds:
        raise StartupError("All the requests arrive at one moment, so they have no rate. Raise --num-prompts.")
    return (len(load) - 1) / (load[-1].seconds - load[0].seconds)


def at_rate(load: list[Arrival], rate: float) -> list[Arrival]:
    """Returns the same requests with their arrival times scaled to `rate` requests per second."""
    scale = rate_of(load) / rate
    return [arrival._replace(seconds=(arrival.seconds - load[0].seconds) * scale) for arrival in load]
