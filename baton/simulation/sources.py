"""The load that the settings describe."""

from pathlib import Path

from baton.simulation.config import LoadSettings
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.traces import read_trace


def read_load(settings: LoadSettings, requests: int, prompt_tokens: int, output_tokens: int) -> list[Arrival]:
    """The numbers are the synthetic load's defaults."""
    if settings.trace:
        load = read_trace(Path(settings.trace).expanduser())[: settings.num_prompts]
        return at_rate(load, settings.request_rate) if settings.request_rate else load
    shape = settings.input_len or prompt_tokens, settings.output_len or output_tokens
    load = synthetic_load(settings.num_prompts or requests, *shape, settings.seed or 0, settings.burstiness or 1)
    return at_rate(load, settings.request_rate or 1)
