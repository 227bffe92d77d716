"""The files that commands write. Each is checked before the work is done, rather than after."""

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
    path = Path(name or "").expanduser()
    if name and (
        path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
    ):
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


def save_plot(name: str, title: str, drawings: Sequence[Callable[["Axes"], None]]) -> None:
    """Side by side."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(5 * len(drawings), 7), 4), layout="constrained")
    figure.suptitle(title, wrap=True)
    for axes, draw in zip(figure.subplots(1, len(drawings), squeeze=False)[0], drawings, strict=True):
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
    """Requests that were shed or failed have no latency, so the line ends below 100%."""
    axes.plot(np.sort(seconds) * 1e3, 100 * np.arange(1, len(seconds) + 1) / max(requests, 1))
    if not seconds:
        axes.text(0.5, 0.5, "No request has one.", horizontalalignment="center", transform=axes.transAxes)
    if math.isfinite(limit):
        axes.axvline(limit * 1e3, color="tab:red", linestyle="--", label="SLO")
    axes.set(xlabel=f"{title}, ms", ylabel="% of all requests", xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 101))
