"""A benchmark's results, as tables, as JSON and as a plot."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import rich.table
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text

from baton.bench.config import ReportSettings
from baton.cli.client import without_credentials
from baton.files import check_file, check_plot, save_plot, write_file

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_JSON_VERSION = 1
_SECRETS = ("api_key",)
_URLS = ("url", "costs")
_UNITS = {
    "gb_per_s": "GB/s",
    "gflop_per_s": "GFLOP/s",
    "gop_per_s": "GOP/s",
    "_per_s": "/s",
    "percent": "%",
    "slo": "SLO",
}
Row = Mapping[str, str | float | None]
Drawing = Callable[["Axes"], None]


class Table(NamedTuple):
    name: str  # its key in the JSON
    rows: Sequence[Row]


class Report(NamedTuple):
    title: str
    tables: list[Table]
    drawings: list[Drawing]
    notes: Sequence[str] = ()
    ending: BaseException | None = None  # raised once what was measured until then is out


def publish(settings: ReportSettings, measure: Callable[[Progress], Report]) -> None:
    check_file(settings.output_json, "--output-json")
    check_plot(settings.plot)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Drawing takes time from what is measured, so it is seldom done.
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1) as progress:
        report = measure(progress)
    _print(report)
    if settings.output_json:
        given = {name: value for name, value in dataclasses.asdict(settings).items() if name not in _SECRETS}
        for name in _URLS:
            if given.get(name):
                given[name] = without_credentials(given[name])
        content = {"version": _JSON_VERSION, "title": report.title, "settings": given, "notes": report.notes}
        text = json.dumps(content | {table.name: table.rows for table in report.tables}, indent=1)
        write_file(settings.output_json, text + "\n")
    if settings.plot:
        save_plot(settings.plot, report.title, report.drawings)
    if report.ending:
        raise report.ending


def spread(name: str, seconds: Sequence[float]) -> Row:
    """The mean and percentiles, in milliseconds."""
    values = [np.mean(seconds), *np.percentile(seconds, (50, 90, 99, 100))] if len(seconds) else [None] * 5
    keys = ("mean_ms", "p50_ms", "p90_ms", "p99_ms", "max_ms")
    return {"latency": name} | {k: v if v is None else float(v) * 1e3 for k, v in zip(keys, values, strict=True)}


def _print(report: Report) -> None:
    console = Console(width=None if Console().is_terminal else 200)
    console.print(Text(report.title))
    for table in report.tables:
        shown = rich.table.Table(box=None, pad_edge=False)
        columns = list(dict.fromkeys(k for r in table.rows for k in r))
        if len(table.rows) == 1:  # it reads better downwards
            shown.show_header = False
            for key, value in table.rows[0].items():
                if value is not None:
                    shown.add_row(_label(key), _cell(value))
        else:
            for key in columns:
                shown.add_column(_label(key), justify="right")
            for row in table.rows:
                shown.add_row(*(_cell(row.get(key)) for key in columns))
        console.print("", shown)
    for note in report.notes:
        console.print(Text(f"\n{note}"))


def _label(key: str) -> str:
    for spelt, unit in _UNITS.items():
        key = key.replace(spelt, unit)
    return key.replace("_", " ")


def _cell(value: Any) -> Text:
    if isinstance(value, float):
        return Text(f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}")
    return Text("" if value is None else str(value))
