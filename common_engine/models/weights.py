"""Makes a worker's part of each layer. They go to the device one by one, so loading needs little memory beside."""

import torch
from torch.nn import functional

from common_engine.kernels.interface import Kernels, Linear, Norm, Table
from common_engine.models.parallel_layers import SharedTable, SummedLinear
from common_engine.models.peers import Peers
from common_engine.models.split import Cut
from common_engine.models.tensors import Tensors


class Weights:
    def __init__(self, tensors: Tensors, kernels: Kernels, peers: Peers) -> None:
        self.split = peers.split
        self._read, self._kernels, self._peers = tensors.read, kernels, peers

    def norm(self, name: str, size: int, epsilon: float) -> Norm:
        weight = self._read(f"{name}.weight", size)
        return Norm(weight.to(self._kernels.device.place, torch.float32, copy=True), epsilon)

    def spreading(self, outputs: dict[str, Cut], inputs: int, *, bias: bool = False, gated: bool = False) -> Linear:
        """One product for all the named layers, which yields this worker's outputs side by side."""
        weights = [self._read(f"{name}.weight", cut.size, inputs)[cut.own] for name, cut in outputs.items()]
        biases = [self._read(f"{name}.bias", cut.size)[cut.own] for name, cut in outputs.items() if bias]
        return self._kernels.pack(torch.cat(weights), torch.cat(biases) if bias else None, gated=gated)

    def joining(self, name: str, outputs: int, inputs: Cut, *, bias: bool = False) -> Linear:
        """It takes this worker's inputs, and yields all the outputs."""
        weight = self._read(f"{name}.weight", outputs, inputs.size)[:, inputs.own]
        has_bias = bias and self.split.index == 0
        part = self._kernels.pack(weight, self._read(f"{name}.bias", outputs) if has_bias else None)
        return part if self.split.width == 1 else SummedLinear(part, self._peers)

    def table(self, name: str, vocab_size: int, hidden_size: int) -> Table:
        """An embedding, an output head, or both."""
        weight = self._read(f"{name}.weight", vocab_size, hidden_size)
        if self.split.width == 1:
            return self._kernels.pack(weight, None)
        share = -(-vocab_size // self.split.width)
        own = weight[self.split.index * share :][:share]
        part = self._kernels.pack(functional.pad(own, (0, 0, 0, share - len(own))), None)
        return SharedTable(part, self._peers, share, vocab_size)
