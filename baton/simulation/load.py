"""A load is the list of requests that a simulation or a benchmark sends, in order of arrival."""

import itertools
import random
import statistics
from typing import NamedTuple

from common_engine.support.errors import StartupError

# Mooncake's traces give a hash id to each segment of this many prompt tokens.
SEGMENT_TOKENS = 512
_BLOCK_SIZES = (16, 32, 64, 128, 256, 512)
_MIN_BLOCKS_PER_PROMPT = 16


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


def with_varied_lengths(load: list[Arrival], range_ratio: float, seed: int) -> list[Arrival]:
    """Moves each length up or down at random, by at most this share of it."""
    rng = random.Random(seed)

    def vary(num_tokens: int) -> int:
        return max(round(num_tokens * rng.uniform(1 - range_ratio, 1 + range_ratio)), 1)

    return [
        each._replace(prompt_tokens=vary(each.prompt_tokens), output_tokens=vary(each.output_tokens)) for each in load
    ]


def rate_of(load: list[Arrival]) -> float:
    if load[-1].seconds == load[0].seconds:
        raise StartupError("All the requests arrive at one moment, so they have no rate. Raise --num-prompts.")
    return (len(load) - 1) / (load[-1].seconds - load[0].seconds)


def at_rate(load: list[Arrival], rate: float) -> list[Arrival]:
    """Returns the same requests with their arrival times scaled to `rate` requests per second."""
    scale = rate_of(load) / rate
    return [arrival._replace(seconds=(arrival.seconds - load[0].seconds) * scale) for arrival in load]


def quick_block_size(load: list[Arrival]) -> int:
    """Returns the largest block size that is still small beside these prompts. A simulation is quicker with it."""
    mean_prompt_tokens = statistics.fmean(arrival.prompt_tokens for arrival in load)
    sizes = (size for size in _BLOCK_SIZES if size * _MIN_BLOCKS_PER_PROMPT <= mean_prompt_tokens)
    return max(sizes, default=_BLOCK_SIZES[0])


def rounded_to_blocks(load: list[Arrival], block_size: int) -> list[Arrival]:
    """Rounds the prompts' lengths so that their last blocks have as many tokens as at the default block size.

    A decode node computes that block after a hand-off, so larger blocks would otherwise give it work that it never has.
    """
    rounded = []
    for arrival in load:
        num_in_last_block = (arrival.prompt_tokens - 1) % _BLOCK_SIZES[0] + 1
        num_full_blocks = round((arrival.prompt_tokens - num_in_last_block) / block_size)
        rounded.append(arrival._replace(prompt_tokens=num_full_blocks * block_size + num_in_last_block))
    return rounded
