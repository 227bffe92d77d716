"""`make gpu-report`: tests and measures the GPU path, in calls that each end in time. See docs/gpu-report.md."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# The parts run in this order, so that a short time on a GPU yields the most valuable results.
PARTS = ("tests", "serving", "roofline", "attention", "hand-off", "profile", "sweep")


class ReportError(Exception):
    """The report cannot start or go on, for a reason that the user can fix."""
