"""Writes the report's folder. All but the profiler's traces follows from the state."""

import json
from collections.abc import Iterable
from pathlib import Path

from benchmarks.gpu_report import markdown, targets
from benchmarks.gpu_report.item import Row
from benchmarks.gpu_report.state import State
from common_engine.kernels.triton.tile_table import table_path

JSON_REPORT = "report.json"


def write_reports(state: State, folder: Path) -> None:
    verdicts = targets.judge(state)
    winners = sweep_winners(state)
    table_name = table_path(state.machine["gpu"] or "rehearsal").name
    trials = [{"operation": name, **row} for name, result in state.parts["sweep"].items() for row in result.rows]
    write_atomically(folder / JSON_REPORT, json.dumps(state.to_json(verdicts), indent=1).encode() + b"\n")
    write_atomically(folder / "report.md", markdown.report(state, verdicts, winners, table_name).encode())
    _write_lines(folder / "sweep.jsonl", trials)
    _write_lines(folder / table_name, [{key: row[key] for key in ("kernel", "shape", "tiles")} for row in winners])


def sweep_winners(state: State) -> list[Row]:
    """Returns the trial with the best tiles for each kernel and shape, unless those are the default ones."""
    winners: dict[str, Row] = {}
    for name, result in state.parts["sweep"].items():
        # Each faster trial of an operation has beaten the one before it.
        last = {_launch_key(row): row for row in result.rows if row["outcome"] == "faster"}
        for key, row in last.items():
            if key not in winners or row["speedup"] > winners[key]["speedup"]:
                winners[key] = {"operation": name, **row}
    return [winners[key] for key in sorted(winners)]


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the call is killed, the file has either its old content or its new."""
    unfinished = path.with_name(".unfinished")
    unfinished.unlink(missing_ok=True)
    unfinished.write_bytes(content)
    unfinished.replace(path)


def _launch_key(row: Row) -> str:
    return json.dumps([row["kernel"], row["shape"]], sort_keys=True)


def _write_lines(path: Path, rows: Iterable[Row]) -> None:
    if content := "".join(json.dumps(row) + "\n" for row in rows):
        write_atomically(path, content.encode())
    else:
        path.unlink(missing_ok=True)
