"""Writes the result files and plots of commands. A path is checked first, so that a typo does not waste a long run."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common_engine.support.errors import StartupError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_file(name: str | None, flag: str) -> None:
    if not name:
        return
    path = Path(name).expanduser()
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise StartupError(f"{flag} must be a file in a folder that you can write, not {name}.")


def write_file(name: str, text: str) -> None:
    try:
        Path(name).expanduser().write_text(text)
    except OSError as error:
        raise StartupError(f"Cannot write {name}: {error.strerror}.") from None


def check_plot(name: str | None) -> None:
    if not name:
        return
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise StartupError("--plot needs an extra. Install it: pip install '.[plot]'.") from None
    if Path(name).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise StartupError(f"--plot must be a .png, .svg or .pdf file, not {name}.")
    check_file(name, "--plot")


def save_plot(name: str, title: str, panels: Sequence[Callable[["Axes"], None]]) -> None:
    """Draws the panels side by side in one figure."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(5 * len(panels), 7), 4), layout="constrained")
    figure.suptitle(title, wrap=True)
    for axes, draw in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw(axes)
        axes.grid(alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    try:
        figure.savefig(Path(name).expanduser())
    except OSError as error:
        raise StartupError(f"Cannot write {name}: {error.strerror}. Check --plot.") from None


def draw_distribution(
    axes: "Axes", title: str, seconds: Sequence[float], requests: int, limit: float = math.inf
) -> None:
    """Plots the cumulative distribution of a latency, with `limit` as its SLO.

    Requests that were shed or failed have no latency, so the line can end below 100%.
    """
    percent_of_requests = 100 * np.arange(1, len(seconds) + 1) / max(requests, 1)
    axes.plot(np.sort(seconds) * 1e3, percent_of_requests)
    if not seconds:
        axes.text(0.5, 0.5, "No request has this latency.", horizontalalignment="center", transform=axes.transAxes)
    if math.isfinite(limit):
        axes.axvline(limit * 1e3, color="tab:red", linestyle="--", label="SLO")
    axes.set(xlabel=f"{title}, ms", ylabel="% of all requests", xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 101))
