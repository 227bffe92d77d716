"""Searches for the fastest tiles of each launch in an operation, by changing one constant at a time.

Compiling is most of the work, so several sweeps run at once. A lock lets only one of them time anything.
"""

import contextlib
import fcntl
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu_report.item import Row, Skipped
from benchmarks.gpu_report.parts import operations
from benchmarks.gpu_report.parts.operations import Operation, Timer
from benchmarks.gpu_report.workloads import Workload
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device import Device
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.kernels.triton.tile_table import Shape, Tiles, TileTable

# A smaller gain may be noise.
_MIN_SPEEDUP = 1.02
# This bounds the relative error of each output row. Another order of adding in bfloat16 stays well below it.
_MAX_ERROR = 0.02


class Launch(NamedTuple):
    kernel: str
    shape: tuple[tuple[str, int | str | None], ...]


class RecordingTable(TileTable):
    """Notes the launches that ask for tiles, and gives them those that are on trial."""

    def __init__(self) -> None:
        super().__init__()
        self.defaults: dict[Launch, Tiles] = {}
        self.tiles: dict[Launch, Tiles] = {}

    def choose(self, kernel: str, shape: Shape, default: Tiles) -> Tiles:
        launch = Launch(kernel, tuple(shape.items()))
        self.defaults[launch] = default
        return default | self.tiles.get(launch, {})


def sweep(workload: Workload, operation: str, sizes: dict[str, Any], lock_path: Path) -> Iterator[Row]:
    device = open_device(workload.device)

    def build(table: TileTable) -> list[Operation]:
        kernels = TritonKernels(operations.DTYPE, device, deterministic=False, tile_table=table)
        if operation != "attention":
            return [getattr(operations, operation)(kernels, workload, **sizes)]
        # Attention has the same tiles at every batch size and length, so they must suit several.
        cases = workload.sweep_attention_cases[sizes["phase"]]
        # In decode a model runs the kernel that also writes the KV, which needs more registers.
        stores_kv = sizes["phase"] == "decode"
        return [operations.attention(kernels, workload, case, sizes["kv_dtype"], stores_kv=stores_kv) for case in cases]

    search = TileSearch(device, build, lock_path)
    if not search.launches:
        raise Skipped("No kernel with tiles runs at this size. It is torch's or cuBLAS's.")
    for launch in search.launches:
        # A prefill also launches the decode kernel, which then has nothing to do.
        if launch.kernel.startswith(sizes.get("phase", "")):
            yield from search.tune(launch, workload.sweep_max_candidates)


def neighbours(tiles: Tiles) -> Iterator[tuple[str, int]]:
    for name, value in tiles.items():
        values = (value + 1, value - 1) if name == "num_stages" else (max(2 * value, 1), value // 2)
        yield from ((name, each) for each in values if each >= 1)


class TileSearch:
    def __init__(self, device: Device, build: Callable[[TileTable], list[Operation]], lock_path: Path) -> None:
        """`build` makes the operations. A candidate's time is the geometric mean of theirs."""
        self._device = device
        self._build = build
        self._lock_path = lock_path
        self._table = RecordingTable()
        # No graph may be freed while another is still to be replayed.
        self._all_timers: list[Timer] = []
        self._operations = self._build_operations()
        # Packing the weights and checking a backend launch kernels too, but no step runs those.
        self._table.defaults.clear()
        self._expected = self._outputs()
        self.launches = list(self._table.defaults)

    def tune(self, launch: Launch, max_candidates: int) -> Iterator[Row]:
        """Yields a row for each trial, and leaves the launch with the fastest tiles."""
        best = self._table.defaults[launch]
        best_timers = self._timers(launch, best)
        best_seconds = self._seconds(best_timers)
        speedup = 1.0
        row = {"kernel": launch.kernel, "shape": dict(launch.shape)}
        yield row | {"tiles": best, "outcome": "default", "us": 1e6 * best_seconds, "speedup": speedup}
        tried = [best]
        changes = list(neighbours(best))
        while changes and len(tried) <= max_candidates:
            name, value = changes.pop(0)
            candidate = best | {name: value}
            if candidate in tried:
                continue
            tried.append(candidate)
            # The log then names the candidate, should it crash or hang.
            print(f"Trying {launch.kernel} with {candidate}")
            if rejection := self._check(launch, candidate):
                yield row | {"tiles": candidate} | rejection
                if rejection["outcome"] == "wrong result":
                    # A wrong kernel may have written anywhere, such as to the counters that all launches share.
                    self._operations = self._build_operations()
                    best_timers = self._timers(launch, best)
                continue
            timers = self._timers(launch, candidate)
            seconds = self._seconds(timers)
            if best_seconds / seconds > _MIN_SPEEDUP:
                # The GPU's clock drifts, so a gain counts only if it holds when the two are timed side by side.
                best_seconds = self._seconds(best_timers)
                seconds = self._seconds(timers)
            gain = best_seconds / seconds
            outcome = "faster" if gain > _MIN_SPEEDUP else "no faster"
            yield row | {"tiles": candidate, "outcome": outcome, "us": 1e6 * seconds, "speedup": speedup * gain}
            if outcome == "faster":
                best, best_timers, best_seconds = candidate, timers, seconds
                speedup *= gain
                self._table.tiles[launch] = best
                # Another step in the same direction goes first, with the changes that have yet to be tried.
                changes = sorted(neighbours(best), key=lambda change: change not in changes and change[0] != name)

    def _check(self, launch: Launch, candidate: Tiles) -> Row | None:
        """Compiles the candidate, and returns why it cannot be used, if it cannot."""
        # The allocator will hand out this run's memory again. What a candidate fails to write is then wrong.
        self._outputs(input_factor=-2)
        try:
            with self._trying(launch, candidate):
                outputs = self._outputs()
        except Exception as error:
            # This raises after a fault that leaves CUDA unusable.
            self._device.synchronize()
            return {"outcome": "does not compile", "error": type(error).__name__}
        return None if all(map(_is_close, outputs, self._expected)) else {"outcome": "wrong result"}

    def _build_operations(self) -> list[Operation]:
        torch.manual_seed(0)
        return self._build(self._table)

    def _outputs(self, input_factor: float = 1) -> list[torch.Tensor]:
        return [operation.call(0, operation.input * input_factor).float() for operation in self._operations]

    def _timers(self, launch: Launch, tiles: Tiles) -> list[Timer]:
        # On a CPU nothing is captured, so every replay asks for its tiles again.
        with_tiles = self._trying(launch, tiles)
        timers = [Timer(self._device, each._replace(call=with_tiles(each.call))) for each in self._operations]
        self._all_timers += timers
        return timers

    def _seconds(self, timers: list[Timer]) -> float:
        with self._lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return statistics.geometric_mean([timer.seconds_per_call() for timer in timers])

    @contextlib.contextmanager
    def _trying(self, launch: Launch, candidate: Tiles) -> Iterator[None]:
        chosen = self._table.tiles
        self._table.tiles = chosen | {launch: candidate}
        try:
            yield
        finally:
            self._table.tiles = chosen


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool(((actual - expected).norm(dim=1) <= _MAX_ERROR * expected.norm(dim=1)).all())
