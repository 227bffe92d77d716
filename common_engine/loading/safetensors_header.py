"""Finds the tensors in a safetensors file. It needs no torch."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from common_engine.support.errors import StartupError, first_line

_LENGTH_BYTES = 8  # of the number that gives the header's length


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: list[int]
    start: int
    size: int


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The safetensors library checks the file, but does not give a tensor's offset, so the header is parsed here."""
    try:
        with safe_open(path, framework="numpy") as checked, path.open("rb") as file:
            names = checked.keys()
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"Cannot read {path} ({first_line(error)}). Delete it and fetch it again.") from None
    tensors = {}
    for name in names:
        start, end = header[name]["data_offsets"]
        tensors[name] = StoredTensor(
            path, header[name]["dtype"], header[name]["shape"], _LENGTH_BYTES + length + start, end - start
        )
    return tensors
