"""The report for people to read, and the summary with which a call ends."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.gpu_report import targets
from benchmarks.gpu_report.item import Row
from benchmarks.gpu_report.state import State

_REHEARSAL = (
    "**This is a rehearsal.** It ran a tiny model and a few tests on a CPU, in Triton's interpreter. "
    "Its times say nothing about a GPU, and it judges no target."
)
_STATUSES = ("passed", "failed", "skipped", "pending")
# report.json has the logs of all the failures.
_MAX_LOGS = 20
_MAX_LOG_LINES = 40
_MAX_SUMMARY_FAILURES = 12
_SUMMARY_WIDTH = 160


def report(state: State, verdicts: list[Row], winners: list[Row], table_name: str) -> str:
    blocks = ["# Baton GPU report", _REHEARSAL if state.is_rehearsal else ""]
    blocks += ["## Targets", table(verdicts), targets.PEER_CREDIT]
    blocks += ["## Machine", table([{"name": key, "value": value} for key, value in state.machine.items()])]
    blocks += ["## Progress", table(_progress(state))]
    blocks += ["## Calls", "The source is a digest of the code.", table(state.calls), _note_on_older_results(state)]
    for heading, *content in _sections(state, winners, table_name):
        # A section's tables are empty until its part has run.
        if any(block.startswith("|") for block in content):
            blocks += [f"## {heading}", *content]
    for part, name, result in state.with_status("failed")[:_MAX_LOGS]:
        lines = result.log.splitlines()[-_MAX_LOG_LINES:]
        blocks += [f"### Log of {part}: {name}", "\n".join(f"    {line}" for line in lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def summary(state: State) -> str:
    failures = [f"FAILED {part}: {name}: {_cell(result.reason)}" for part, name, result in state.with_status("failed")]
    lines = [line[:_SUMMARY_WIDTH] for line in failures[:_MAX_SUMMARY_FAILURES]]
    if len(failures) > len(lines):
        lines.append(f"The report has {len(failures) - len(lines)} more failures.")
    blocks = ["\n".join(lines), _REHEARSAL if state.is_rehearsal else "", table(_progress(state))]
    return "\n\n".join(filter(None, [*blocks, table(targets.judge(state))]))


def table(rows: Sequence[Row]) -> str:
    """The columns are aligned, so that the table also reads well in a terminal."""
    if not rows:
        return ""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [[key.replace("_", " ") for key in keys], *([_cell(row.get(key)) for key in keys] for row in rows)]
    widths = [min(max(map(len, column)), 60) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        return " ".join(f"{key}={each}" for key, each in value.items())
    # Markdown would take a bar for the end of the cell, and a name in angle brackets for HTML.
    return "" if value is None else " ".join(str(value).split()).replace("|", "\\|").replace("<", "\\<")


def _progress(state: State) -> list[Row]:
    return [
        {"part": part}
        | {status: state.counts(part)[status] for status in _STATUSES}
        | {"process_seconds": round(sum(result.seconds for result in results.values()))}
        for part, results in state.parts.items()
    ]


def _note_on_older_results(state: State) -> str:
    results = [result for results in state.parts.values() for result in results.values() if result.status != "pending"]
    num_older = sum(result.source != state.calls[-1]["source"] for result in results)
    return f"The source has changed since {num_older} of the {len(results)} results." if num_older else ""


def _sections(state: State, winners: list[Row], table_name: str) -> Iterator[list[str]]:
    """Yields each section's heading, followed by its paragraphs and tables."""
    failures = [{"part": part, "item": name, "reason": each.reason} for part, name, each in state.with_status("failed")]
    yield ["Failures", table(failures)]
    skips = Counter((part, result.reason) for part, _, result in state.with_status("skipped"))
    yield ["Skipped", table([{"part": part, "items": count, "reason": why} for (part, why), count in skips.items()])]
    yield ["Aggregated serving", "One node, with random weights, in a closed loop.", table(state.rows("serving"))]
    yield ["Hand-off", "A prefill node and a decode node, with every prompt on both.", table(state.rows("hand-off"))]
    ceilings = [row for row in state.rows("roofline", "default") if "batch" not in row]
    yield ["Roofline", table(ceilings), table(targets.roofline_rows(state))]
    yield ["Attention", "One layer, in microseconds.", table(targets.attention_rows(state))]
    profiles = state.rows("profile")
    blocks = [table([{key: value for key, value in row.items() if key != "kernels"} for row in profiles])]
    for row in profiles:
        blocks += [f"### Top kernels: {row['step']}", table(row["kernels"])]
    yield ["Profile", "The profiler slows the host, so the idle share is an upper bound.", *blocks]
    outcomes = Counter(row["outcome"] for row in state.rows("sweep"))
    columns = ("operation", "kernel", "tiles", "us", "speedup")
    advice = f"To use these tiles, copy `{table_name}` to `common_engine/kernels/triton/tiles/`."
    yield [
        "Tile sweep",
        table([{"outcome": outcome, "trials": count} for outcome, count in outcomes.items()]),
        table([{key: row[key] for key in columns} for row in winners]),
        advice if winners and not state.is_rehearsal else "",
    ]
