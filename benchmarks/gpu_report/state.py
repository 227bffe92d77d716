"""What is known so far. It is the content of report.json, from which a later call resumes."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import PARTS, ReportError
from benchmarks.gpu_report.item import Item, Result, Row

FORMAT_VERSION = 1
# Results from machines that differ in one of these must not be mixed.
_MACHINE_IDENTITY = ("gpu", "torch", "triton")
# An item that has been cut off this often would otherwise use up every later call too.
_MAX_TIMES_CUT_OFF = 2


@dataclass
class State:
    machine: Row
    # Each call has its date, its commit and the digest of its source.
    calls: list[Row] = field(default_factory=list)
    # This maps each part to its items' results, by name.
    parts: dict[str, dict[str, Result]] = field(default_factory=lambda: {part: {} for part in PARTS})

    @classmethod
    def load(cls, path: Path, machine: Row) -> "State":
        if not path.exists():
            return cls(machine)
        advice = "Delete that file, or choose another --output."
        try:
            saved = json.loads(path.read_text())
            if saved["version"] != FORMAT_VERSION:
                raise ReportError(f"{path} has format version {saved['version']}, not {FORMAT_VERSION}. {advice}")
            for key in _MACHINE_IDENTITY:
                if saved["machine"][key] != machine[key]:
                    raise ReportError(f"The {key} in {path} is {saved['machine'][key]}, not {machine[key]}. {advice}")
            parts = {part: {name: Result(**each) for name, each in saved["parts"][part].items()} for part in PARTS}
            return cls(machine, saved["calls"], parts)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ReportError(f"{path} is damaged, or is not a GPU report. {advice}") from None

    @property
    def is_rehearsal(self) -> bool:
        return self.machine["gpu"] is None

    def plan(self, part: str, items: Iterable[Item]) -> None:
        """Makes these the part's items. Those that it had already keep their results."""
        self.parts[part] = {item.name: self.parts[part].get(item.name, Result()) for item in items if item.part == part}

    def result_of(self, item: Item) -> Result:
        return self.parts[item.part][item.name]

    def forget(self, item: Item) -> None:
        self.parts[item.part][item.name] = Result()

    def record(self, item: Item, result: Result) -> None:
        result.source = self.calls[-1]["source"]
        if result.status == "pending":
            result.times_cut_off = self.result_of(item).times_cut_off + 1
            if result.times_cut_off >= _MAX_TIMES_CUT_OFF:
                result.status = "failed"
                result.reason = f"--time-limit stopped it in {result.times_cut_off} calls."
        self.parts[item.part][item.name] = result

    def counts(self, part: str) -> Counter[str]:
        return Counter(result.status for result in self.parts[part].values())

    def rows(self, part: str, name: str | None = None) -> list[Row]:
        results = [result for each, result in self.parts[part].items() if name in (None, each)]
        return [row for result in results for row in result.rows]

    def with_status(self, status: str) -> list[tuple[str, str, Result]]:
        """Returns the part, the name and the result of each such item."""
        named = [(part, name, result) for part, results in self.parts.items() for name, result in results.items()]
        return [(part, name, result) for part, name, result in named if result.status == status]

    def to_json(self, targets: list[Row]) -> dict[str, Any]:
        parts = {part: {name: vars(each) for name, each in results.items()} for part, results in self.parts.items()}
        heading = {"version": FORMAT_VERSION, "is_rehearsal": self.is_rehearsal, "targets": targets}
        return heading | {"machine": self.machine, "calls": self.calls, "parts": parts}
