"""Builds the load that the settings describe: a synthetic one, a trace or ShareGPT conversations."""

import math
from pathlib import Path

from baton.simulation.config import AT_ONCE_RATE, LoadSettings
from baton.simulation.load import Arrival, at_rate, synthetic_load, with_varied_lengths
from baton.simulation.sharegpt import holds_conversations, parse_first_turns
from baton.simulation.token_counts import count_tokens
from baton.simulation.trace_files import read_text
from baton.simulation.traces import parse_trace
from common_engine.config.fields import flag
from common_engine.support.errors import StartupError
from router.slo import Slo

# A load must last this many times the TTFT SLO. Queues absorb much of a shorter one, so the nodes would seem faster
# than they are.
STEADY_STATE_TTFTS = 10
_MAX_DEFAULT_REQUESTS = 20_000


def read_load(
    settings: LoadSettings, num_requests: int, num_prompt_tokens: int, num_output_tokens: int
) -> list[Arrival]:
    """The three numbers are the command's defaults, which apply where neither the settings nor a trace give one."""
    num_requests = settings.num_prompts or num_requests
    if not settings.trace:
        num_prompt_tokens = settings.input_len or num_prompt_tokens
        num_output_tokens = settings.output_len or num_output_tokens
        load = _synthetic(settings, num_requests, num_prompt_tokens, num_output_tokens)
        load = with_varied_lengths(load, settings.random_range_ratio or 0, settings.seed or 0)
        return at_rate(load, settings.request_rate or 1)
    path = Path(settings.trace).expanduser()
    text = read_text(path)
    if holds_conversations(text):
        return at_rate(_conversations(settings, path, text, num_requests), settings.request_rate or 1)
    for name in ("output_len", "burstiness", "seed"):
        if getattr(settings, name) is not None:
            raise StartupError(f"{flag(name)} is for a synthetic load or a ShareGPT file. Drop it or --trace.")
    load = parse_trace(path, text)[: settings.num_prompts]
    return at_rate(load, settings.request_rate) if settings.request_rate else load


def num_requests_for_steady_state(minimum: int, rate: float | None, slo: Slo) -> int:
    """Returns how many requests a simulation at this rate needs by default, so that its queues settle."""
    rate = rate or 1
    if slo.base_ttft == math.inf or rate >= AT_ONCE_RATE:
        return minimum
    # The margin covers the randomness of the arrivals, and a search that ends a little above this rate.
    needed = 1.2 * STEADY_STATE_TTFTS * slo.base_ttft * rate
    return max(minimum, round(min(needed, _MAX_DEFAULT_REQUESTS)))


def _synthetic(
    settings: LoadSettings, num_requests: int, num_prompt_tokens: int, num_output_tokens: int
) -> list[Arrival]:
    return synthetic_load(
        num_requests, num_prompt_tokens, num_output_tokens, seed=settings.seed or 0, burstiness=settings.burstiness or 1
    )


def _conversations(settings: LoadSettings, path: Path, text: str, num_requests: int) -> list[Arrival]:
    """ShareGPT has no arrival times, so the conversations take those of a synthetic load."""
    turns = parse_first_turns(path, text, num_requests)
    counts = count_tokens(settings, [message for turn in turns for message in turn])
    prompt_counts = counts[::2]
    output_counts = counts[1::2]
    arrivals = _synthetic(settings, len(turns), num_prompt_tokens=1, num_output_tokens=1)
    return [
        Arrival(arrival.seconds, num_prompt_tokens, settings.output_len or num_output_tokens, text=turn.prompt)
        for arrival, turn, num_prompt_tokens, num_output_tokens in zip(
            arrivals, turns, prompt_counts, output_counts, strict=True
        )
    ]
