"""Runs `baton bench roofline`."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from baton.bench import roofline
from baton.bench.config import RooflineSettings
from benchmarks.gpu_report.item import Row
from benchmarks.gpu_report.parts.model import engine_settings
from benchmarks.gpu_report.workloads import Workload


def measure(workload: Workload, deterministic: bool) -> Iterator[Row]:
    """Yields the machine's ceilings, and then a row for each batch size."""
    path = Path(tempfile.mkdtemp(), "results.json")
    settings = engine_settings(workload) | {"max_num_seqs": workload.roofline_max_batch_size}
    # Only decode steps are judged, so larger graphs would only lengthen the start.
    settings["max_cudagraph_capture_size"] = workload.roofline_max_batch_size
    roofline.run(
        RooflineSettings(**settings, deterministic=deterministic, input_len=workload.input_len, output_json=str(path))
    )
    results = json.loads(path.read_text())
    (ceilings,) = results["machine"]
    yield {"context_len": workload.input_len} | {key: value for key, value in ceilings.items() if value is not None}
    yield from results["steps"]
