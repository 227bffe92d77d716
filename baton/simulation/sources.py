"""The load that the settings describe."""

import math
from pathlib import Path

from baton.simulation.config import AT_ONCE_RATE, LoadSettings
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.sharegpt import holds_conversations, read_first_turns
from baton.simulation.token_counts import count_tokens
from baton.simulation.traces import read_trace
from common_engine.config.fields import flag
from common_engine.support.errors import StartupError
from router.slo import Slo

# Queues absorb much of a load that lasts fewer TTFT limits than this, so the nodes would seem faster than they are.
STEADY_TTFTS = 10
_MOST_DEFAULT_REQUESTS = 20_000


def read_load(settings: LoadSettings, requests: int, prompt_tokens: int, output_tokens: int) -> list[Arrival]:
    """The numbers are the defaults for what neither the settings nor a trace say."""
    requests = settings.num_prompts or requests
    if not settings.trace:
        load = _arrivals(settings, requests, settings.input_len or prompt_tokens, settings.output_len or output_tokens)
        return at_rate(load, settings.request_rate or 1)
    path = Path(settings.trace).expanduser()
    if holds_conversations(path):
        return at_rate(_conversations(settings, path, requests), settings.request_rate or 1)
    for name in ("output_len", "burstiness", "seed"):
        if getattr(settings, name) is not None:
            raise StartupError(f"{flag(name)} is for a synthetic load or a ShareGPT file. Drop it or --trace.")
    load = read_trace(path)[: settings.num_prompts]
    return at_rate(load, settings.request_rate) if settings.request_rate else load


def steady_requests(least: int, rate: float | None, slo: Slo) -> int:
    """How many requests a simulation at this rate needs by default, so that its queues settle."""
    if slo.base_ttft == math.inf or (rate or 1) >= AT_ONCE_RATE:
        return least
    # The margin covers the chance in the arrivals, and a search that ends a little above this rate.
    needed = 1.2 * STEADY_TTFTS * slo.base_ttft * (rate or 1)
    return max(least, round(min(needed, _MOST_DEFAULT_REQUESTS)))


def _arrivals(settings: LoadSettings, requests: int, prompt_tokens: int, output_tokens: int) -> list[Arrival]:
    return synthetic_load(requests, prompt_tokens, output_tokens, settings.seed or 0, settings.burstiness or 1)


def _conversations(settings: LoadSettings, path: Path, requests: int) -> list[Arrival]:
    turns = read_first_turns(path, requests)
    counts = count_tokens(settings, [text for turn in turns for text in turn])
    arrivals = _arrivals(settings, len(turns), 1, 1)
    return [
        Arrival(arrival.seconds, prompt_tokens, settings.output_len or output_tokens, text=turn.prompt)
        for arrival, turn, prompt_tokens, output_tokens in zip(arrivals, turns, counts[::2], counts[1::2], strict=True)
    ]
