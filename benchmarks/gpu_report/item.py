"""An item is the unit of work that is run, saved and resumed: one test, or one measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Row = dict[str, Any]
Status = Literal["passed", "failed", "skipped", "pending"]


@dataclass(frozen=True)
class Item:
    part: str
    name: str
    # This is `module:function`, so that only the item's own process imports it. The function yields rows.
    function: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    # An item is left for the next call if less time than this remains.
    expected_seconds: float = 0
    timeout: float = 400
    # Items of one group may run at once. An item with none runs alone.
    group: str | None = None


@dataclass
class Result:
    status: Status = "pending"
    seconds: float = 0
    # An item that fails keeps the rows that it had yielded.
    rows: list[Row] = field(default_factory=list)
    reason: str = ""
    log: str = ""
    # This counts the calls whose time limit stopped the item.
    times_cut_off: int = 0
    # This is the digest of the source that gave the result.
    source: str = ""


class Skipped(Exception):
    """The item cannot run on this machine, for the reason that is given."""


class Failed(Exception):
    """The item has found a fault, which its log and this message describe. A traceback would add nothing."""
