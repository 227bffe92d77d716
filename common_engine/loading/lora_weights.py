"""Reads the weights of a LoRA adapter that loading/lora.py has found and checked."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open

from common_engine.layers.lora import LoRAModule, LoRAReader
from common_engine.loading.lora import LoRAAdapter, tensor_name
from common_engine.loading.weight_names import native_module_name
from common_engine.support.digests import file_digest
from common_engine.support.errors import StartupError


class LoRAFile:
    def __init__(self, adapter: LoRAAdapter, *, is_native: bool) -> None:
        """With `is_native`, its modules go by the names that native models use."""
        self._adapter = adapter
        self._stored_names = {native_module_name(name) if is_native else name: name for name in adapter.modules}
        self.name = adapter.name
        self.digest = adapter.digest
        self.modules: Mapping[str, LoRAModule] = {
            name: adapter.modules[stored] for name, stored in self._stored_names.items()
        }

    @contextlib.contextmanager
    def open(self) -> Iterator[LoRAReader]:
        self._check_unchanged()
        # Tensors are read one at a time, so that other threads can run in between. The file is not mapped,
        # because a mapped file that shrank would end the process.
        with safe_open(self._adapter.path, framework="pt", backend="pread") as file:
            yield lambda module: (self._read(file, module, "A"), self._read(file, module, "B"))
        self._check_unchanged()

    def _read(self, file: Any, module: str, matrix: str) -> torch.Tensor:
        name = tensor_name(self._stored_names[module], matrix)
        tensor: torch.Tensor = file.get_tensor(name)
        if not tensor.float().sum().isfinite():
            raise StartupError(f"Cannot serve the adapter {self.name}: {name} is not finite. Train it again.")
        return tensor

    def _check_unchanged(self) -> None:
        """The adapter's KV blocks are keyed by the content that the node announced, so no other may be loaded."""
        path = self._adapter.path
        if file_digest(path) != self._adapter.file_digest:
            raise StartupError(f"{path} has changed since this node found it. Restart the node, or load it again.")
