"""`baton bench roofline`: measures this machine's bandwidth and peak FLOP/s, and how near a decode step gets."""

import math
from functools import partial
from typing import TYPE_CHECKING

import torch
from rich.progress import Progress

from baton.bench.config import RooflineSettings
from baton.bench.limits import Roofline
from baton.bench.presets import CLOSED_LOOPS
from baton.report import Report, Row, Table, column, publish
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

_MIN_RUNS = 3
_MIN_SECONDS = 0.3
# With async scheduling, the host prepares each step while the one before it runs, so several are timed in a row.
_MAX_ASYNC_STEPS = 32


def run(settings: RooflineSettings) -> None:
    publish(settings, partial(_measure, settings))


def _measure(settings: RooflineSettings, progress: Progress) -> Report:
    checkpoint = Checkpoint.open(settings)
    model = read_config(checkpoint, settings)
    model.require_decoder("baton bench")
    settings = with_device(settings)
    engine = load_engine(settings, checkpoint, owns_process=True)
    context_len = settings.input_len
    if context_len >= engine.limits.context:
        raise StartupError(f"--input-len must be below {engine.limits.context}, the most that this engine holds.")
    num_threads = settings.threads or usable_cores()
    kernels = select_kernels(engine.kernels, model.dtype, num_threads, device=open_device(settings.device))
    measure_ceilings = partial(kernels.ceilings, integer_bits=model.integer_activation_bits)
    samples = [measure_ceilings()]
    step_seconds = {}
    for batch_size in progress.track(_batch_sizes(engine.dummy_steps.max_batch_size(context_len)), description="Steps"):
        step_seconds[batch_size] = _best_step_seconds(engine, engine.dummy_steps.decode(batch_size, context_len))
        samples.append(measure_ceilings())
    # Other work on the machine can only lower a measured ceiling, so the highest sample of each is the best one.
    ceilings = Ceilings(*(max(values) for values in zip(*samples, strict=True)))
    floor = Roofline(model, ceilings)
    machine_row: Row = {
        "bandwidth_gb_per_s": ceilings.bytes_per_s / 1e9,
        "peak_gflop_per_s": ceilings.operations_per_s / 1e9,
        "integer_peak_gop_per_s": ceilings.matmul_operations_per_s / 1e9 if model.integer_activation_bits else None,
        "bound_by_arithmetic_from_batch": floor.compute_bound_batch_size,
    }
    step_rows = [_step_row(floor, batch_size, context_len, seconds) for batch_size, seconds in step_seconds.items()]
    preset_rows = [_preset_row(floor, name) for name in CLOSED_LOOPS]
    hardware = torch.cuda.get_device_name() if settings.device == "cuda" else f"{num_threads} threads"
    title = f"{settings.model} in {engine.fingerprint['dtype']}: {engine.kernels} kernels, {hardware}"
    tables = [Table("machine", [machine_row]), Table("steps", step_rows), Table("preset_limits", preset_rows)]
    return Report(title, tables, [partial(_draw, rows=step_rows, ridge_batch_size=floor.compute_bound_batch_size)])


def _batch_sizes(max_batch_size: int) -> list[int]:
    powers_of_two = {2**exponent for exponent in range(max_batch_size.bit_length())}
    return sorted(powers_of_two | {max_batch_size})


def _best_step_seconds(engine: Engine, chunks: list[Chunk]) -> float:
    engine.dummy_steps.write_blocks(chunks)
    # The first step is not counted, because it finds the blocks that were just written in the CPU's cache.
    engine.dummy_steps.seconds_per_step(chunks)
    num_steps = 1
    if engine.config.async_scheduling:
        num_steps = min(_MAX_ASYNC_STEPS, math.ceil(_MIN_SECONDS / engine.dummy_steps.seconds_per_step(chunks)))
    times: list[float] = []
    while len(times) < _MIN_RUNS or sum(times) * num_steps < _MIN_SECONDS:
        times.append(engine.dummy_steps.seconds_per_step(chunks, num_steps))
    return min(times)


def _step_row(floor: Roofline, batch_size: int, context_len: int, seconds: float) -> Row:
    limit_seconds = floor.step(batch_size, context_len)
    return {
        "batch": batch_size,
        "step_ms": 1e3 * seconds,
        "limit_ms": 1e3 * limit_seconds,
        "percent_of_limit": 100 * limit_seconds / seconds,
        "tokens_per_s": batch_size / seconds,
        "bound_by": "bandwidth" if batch_size < floor.compute_bound_batch_size else "arithmetic",
    }


def _preset_row(floor: Roofline, name: str) -> Row:
    """Returns the best result that the hardware allows for a preset of `baton bench serve`."""
    workload = CLOSED_LOOPS[name]
    seconds = floor.round_of(workload)
    if workload.output_tokens == 1:
        return {"preset": name, "least_ttft_ms": 1e3 * seconds}
    return {"preset": name, "most_output_tokens_per_s": workload.clients * workload.output_tokens / seconds}


def _draw(axes: "Axes", rows: list[Row], ridge_batch_size: float) -> None:
    batch_sizes = column(rows, "batch")
    axes.loglog(batch_sizes, column(rows, "step_ms"), marker="o", label="measured")
    axes.loglog(batch_sizes, column(rows, "limit_ms"), linestyle="--", label="limit")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", subs=(2, 5))
    axes.yaxis.set_minor_formatter("{x:g}")
    axes.axvline(ridge_batch_size, color="grey", linestyle=":", label="compute-bound from here")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:g}")
    axes.set(xlabel="Batch size", ylabel="Step time, ms")
