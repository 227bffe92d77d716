"""Publishes the results of a benchmark, a simulation or a plan as tables in the terminal, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import rich.table
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from baton.cli.client import without_credentials
from baton.config import ReportSettings
from baton.files import check_file, check_plot, save_plot, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_JSON_VERSION = 1
_SECRET_SETTINGS = ("api_key",)
_URL_SETTINGS = ("url", "costs")
# A column's heading is its JSON key with these parts replaced.
_HEADING_PARTS = {
    "gb_per_s": "GB/s",
    "gflop_per_s": "GFLOP/s",
    "gop_per_s": "GOP/s",
    "_per_s": "/s",
    "gpu": "GPU",
    "percent": "%",
    "slo": "SLO",
}
_PERCENTILES = {"p50_ms": 50, "p90_ms": 90, "p99_ms": 99, "max_ms": 100}

Row = Mapping[str, str | float | None]
# A panel draws one part of the plot.
Panel = Callable[["Axes"], None]


class Table(NamedTuple):
    json_key: str
    rows: Sequence[Row]


class Report(NamedTuple):
    title: str
    tables: list[Table]
    panels: Sequence[Panel]
    notes: Sequence[str] = ()
    # An error that cut the benchmark short is raised only after the partial results have been published.
    error: BaseException | None = None


def publish(settings: ReportSettings, measure: Callable[[Progress], Report]) -> None:
    """Checks the output paths, runs `measure` under a progress bar, and then prints and saves its report."""
    check_file(settings.output_json, "--output-json")
    check_plot(settings.plot)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Drawing the bar takes CPU time from the benchmark, so it is refreshed seldom.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        report = measure(progress)
    _print(report)
    if settings.output_json:
        write_json(report, settings)
    if settings.plot:
        save_plot(settings.plot, report.title, report.panels)
    if report.error:
        raise report.error


def latency_row(name: str, seconds: Sequence[float], counts: Sequence[int] | None = None) -> Row:
    """Returns the mean and the percentiles of a latency, in milliseconds. They are None if it has no samples.

    `counts` says how often each of the values occurred.
    """
    if not seconds:
        return {"latency": name, "mean_ms": None, **dict.fromkeys(_PERCENTILES)}
    samples = np.array(seconds) if counts is None else np.repeat(seconds, counts)
    percentiles = {key: 1e3 * float(np.percentile(samples, rank)) for key, rank in _PERCENTILES.items()}
    return {"latency": name, "mean_ms": 1e3 * float(np.mean(samples)), **percentiles}


def column(rows: Sequence[Row], key: str) -> list[float]:
    """Returns one column of a table as numbers to plot."""
    return [float(row[key] or 0) for row in rows]


def write_json(report: Report, settings: ReportSettings) -> None:
    assert settings.output_json
    values = {name: value for name, value in dataclasses.asdict(settings).items() if name not in _SECRET_SETTINGS}
    for name in _URL_SETTINGS:
        if values.get(name):
            values[name] = without_credentials(values[name])
    content = {"version": _JSON_VERSION, "title": report.title, "settings": values, "notes": report.notes}
    content |= {table.json_key: table.rows for table in report.tables}
    write_file(settings.output_json, json.dumps(content, indent=1) + "\n")


def _print(report: Report) -> None:
    console = Console(width=None if Console().is_terminal else 200)
    console.print(Text(report.title))
    for table in report.tables:
        console.print("", _render(table))
    for note in report.notes:
        console.print(Text(f"\n{note}"))


def _render(table: Table) -> rich.table.Table:
    rendered = rich.table.Table(box=None, pad_edge=False)
    if len(table.rows) == 1:
        # A single row is easier to read transposed.
        rendered.show_header = False
        for key, value in table.rows[0].items():
            if value is not None:
                rendered.add_row(_heading(key), _cell(value))
        return rendered
    keys = list(dict.fromkeys(key for row in table.rows for key in row))
    for key in keys:
        rendered.add_column(_heading(key), justify="right")
    for row in table.rows:
        rendered.add_row(*(_cell(row.get(key)) for key in keys))
    return rendered


def _heading(key: str) -> str:
    for part, replacement in _HEADING_PARTS.items():
        key = key.replace(part, replacement)
    return key.replace("_", " ")


def _cell(value: Any) -> Text:
    if isinstance(value, float):
        return Text(f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}")
    return Text("" if value is None else str(value))
