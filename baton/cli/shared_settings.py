"""Which settings of other commands a command must refuse, when it finds them in a shared file or in variables.

Commands may share one file, so most keys that a command does not know are meant for another. But a setting that would
have changed this command's result must not be dropped in silence.
"""

import dataclasses
from typing import Any

from baton.bench.config import LatencySettings, ReportSettings, ServeSettings, ThroughputSettings
from baton.config import UpSettings
from baton.simulation.config import CostSettings
from common_engine.config import EngineSettings, NodeSettings, TransferSettings
from common_engine.config.fields import Settings

Fields = dict[str, dataclasses.Field[Any]]

_LOAD = {
    "trace",
    "scale",
    "preset",
    "request_rate",
    "burstiness",
    "max_concurrency",
    "num_prompts",
    "batch_size",
    "input_len",
    "output_len",
    "random_range_ratio",
}
_POOLS = {"prefill", "decode", "placement"}
# A simulation computes nothing, so it needs no weights and no device.
_IRRELEVANT_TO_SIMULATION = {"load_format", "device"}


def refused_settings(kind: type[Settings]) -> Fields:
    """The settings that bear on what the command does, but that it cannot honour."""
    relevant: Fields = {}
    if kind is UpSettings:
        relevant |= _fields(NodeSettings)
    if issubclass(kind, ReportSettings | CostSettings):
        benchmarks = _fields(LatencySettings, ThroughputSettings, ServeSettings)
        relevant |= {name: benchmarks[name] for name in _LOAD}
    if issubclass(kind, ReportSettings) and issubclass(kind, EngineSettings):
        relevant |= _fields(TransferSettings)
    if issubclass(kind, CostSettings):
        nodes = _fields(EngineSettings, TransferSettings)
        relevant |= {name: field for name, field in nodes.items() if name not in _IRRELEVANT_TO_SIMULATION}
        relevant |= {name: _fields(UpSettings)[name] for name in _POOLS}
    own = _fields(kind)
    return {name: field for name, field in relevant.items() if name not in own}


def _fields(*kinds: type[Settings]) -> Fields:
    return {field.name: field for kind in kinds for field in dataclasses.fields(kind)}
