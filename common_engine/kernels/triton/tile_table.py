"""The tile sizes that a sweep has found fastest on one model of GPU. They replace the kernels' rules of thumb."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

# These are a launch's tunable constants, such as BLOCK_M and num_warps.
Tiles = dict[str, int]
# This holds all that the best tiles depend on, as JSON values.
Shape = Mapping[str, int | str | None]

_Key = tuple[str, frozenset[tuple[str, int | str | None]]]
_FOLDER = Path(__file__).parent / "tiles"


def table_path(gpu_name: str) -> Path:
    return _FOLDER / (re.sub(r"\W+", "_", gpu_name) + ".jsonl")


class TileTable:
    def __init__(self, entries: Iterable[Mapping[str, Any]] = ()) -> None:
        """Each entry has the keys "kernel", "shape" and "tiles"."""
        self._tiles: dict[_Key, Tiles] = {_key(entry["kernel"], entry["shape"]): entry["tiles"] for entry in entries}

    @classmethod
    def of_gpu(cls, gpu_name: str) -> "TileTable":
        path = table_path(gpu_name)
        return cls(map(json.loads, path.read_text().splitlines())) if path.exists() else cls()

    def choose(self, kernel: str, shape: Shape, default: Tiles) -> Tiles:
        """Batch-invariant kernels must not call this, because a measured table may change their order of adding."""
        return default | self._tiles.get(_key(kernel, shape), {})


def _key(kernel: str, shape: Shape) -> _Key:
    return kernel, frozenset(shape.items())
