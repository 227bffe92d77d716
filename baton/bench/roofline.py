"""`baton bench roofline`: this machine's ceilings, and how near a step comes to them."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from rich.progress import Progress

from baton.bench.config import RooflineSettings
from baton.bench.limits import Floor
from baton.bench.presets import CLOSED_LOOPS
from baton.bench.report import Report, Row, Table, publish
from common_engine.checkpoint.files import Checkpoint
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device_selection import with_device
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.kernels.interface import Ceilings
from common_engine.kernels.selection import select_kernels
from common_engine.loading.model_config import read_config
from common_engine.scheduler.output import Chunk
from common_engine.support.errors import StartupError
from common_engine.support.resources import usable_cores

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEAST_RUNS, _LEAST_SECONDS = 3, 0.3
# On a GPU, the host prepares each step while the one before runs, so they are timed in a row.
_QUEUED_STEPS = 32


def run(settings: RooflineSettings) -> None:
    publish(settings, partial(_measure, settings))


def _measure(settings: RooflineSettings, progress: Progress) -> Report:
    checkpoint, context, threads = Checkpoint.open(settings), settings.input_len, settings.threads or usable_cores()
    settings, model = with_device(settings), read_config(checkpoint, settings)
    engine, device = load_engine(settings, checkpoint, owns_process=True), open_device(settings.device)
    if context >= engine.limits.context:
        raise StartupError(f"--input-len must be below {engine.limits.context}, the most that this engine holds.")
    kernels = select_kernels(engine.kernels, model.dtype, threads, device=device)
    probe = partial(kernels.ceilings, on_integers=model.has_integer_weights)
    most, seconds, probes = engine.dummy_steps.max_batch_size(context), {}, [probe()]
    for batch in progress.track(sorted({*(1 << n for n in range(most.bit_length())), most}), description="Steps"):
        seconds[batch] = _best_seconds(engine, engine.dummy_steps.decode(batch, context))
        probes.append(probe())
    # Neighbours on the machine only ever lower a ceiling.
    ceilings = Ceilings(*map(max, zip(*probes, strict=True)))
    floor = Floor(model, ceilings)
    machine: Row = {
        "bandwidth_gb_per_s": ceilings.bytes_per_s / 1e9,
        "peak_gflop_per_s": ceilings.operations_per_s / 1e9,
        "integer_peak_gop_per_s": ceilings.products_per_s / 1e9 if model.has_integer_weights else None,
        "bound_by_arithmetic_from_batch": floor.turning_batch,
    }
    rows: list[Row] = [
        {
            "batch": batch,
            "step_ms": 1e3 * taken,
            "limit_ms": 1e3 * floor.step(batch, context),
            "percent_of_limit": 100 * floor.step(batch, context) / taken,
            "tokens_per_s": batch / taken,
            "bound_by": "bandwidth" if batch < floor.turning_batch else "arithmetic",
        }
        for batch, taken in seconds.items()
    ]
    presets: list[Row] = [
        {"preset": name, "most_output_tokens_per_s": shape.clients * shape.output_tokens / floor.round_of(shape)}
        if shape.output_tokens > 1
        else {"preset": name, "least_ttft_ms": 1e3 * floor.round_of(shape)}
        for name, shape in CLOSED_LOOPS.items()
    ]
    means = torch.cuda.get_device_name() if settings.device == "cuda" else f"{threads} threads"
    title = f"{settings.model} in {engine.fingerprint['dtype']}: {engine.kernels} kernels, {means}"
    tables = [Table("machine", [machine]), Table("steps", rows), Table("preset_limits", presets)]
    return Report(title, tables, [partial(_draw, rows=rows, turning_batch=floor.turning_batch)])


def _best_seconds(engine: Engine, chunks: list[Chunk]) -> float:
    times: list[float] = []
    count = _QUEUED_STEPS if engine.config.async_scheduling else 1
    engine.dummy_steps.write_blocks(chunks)
    engine.dummy_steps.seconds_per_step(chunks)  # this one finds the cleared blocks in the CPU's cache
    while len(times) < _LEAST_RUNS or sum(times) * count < _LEAST_SECONDS:
        times.append(engine.dummy_steps.seconds_per_step(chunks, count))
    return min(times)


def _draw(axes: "Axes", rows: list[Row], turning_batch: float) -> None:
    batches, taken, least = ([float(row[key] or 0) for row in rows] for key in ("batch", "step_ms", "limit_ms"))
    axes.loglog(batches, taken, marker="o", label="measured")
    axes.loglog(batches, least, linestyle="--", label="limit")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", subs=(2, 5))
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.axvline(turning_batch, color="grey", linestyle=":", label="bound by arithmetic from here")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(xlabel="Sequences in a step", ylabel="Step time, ms")
