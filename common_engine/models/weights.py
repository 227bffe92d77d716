"""Makes a worker's part of each layer. They go to the device one by one, so loading needs little memory beside."""

from collections.abc import Iterator

import torch

from common_engine.config.model_config import ExpertConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Kernels, LinearKernel, MoEKernel, MoERouting, RMSNormParams
from common_engine.kernels.quantization import Weight
from common_engine.layers.lora import Banks, Site
from common_engine.layers.parallel import SharedTable, SummedExperts, SummedLinear
from common_engine.layers.quantization import Matrix, kind_of, stack_weights, unlike
from common_engine.loading.tensors import Tensors


class Weights:
    def __init__(
        self,
        tensors: Tensors,
        kernels: Kernels,
        peers: ProcessGroup,
        *,
        round_to_int8: bool,
        banks: Banks | None = None,
    ) -> None:
        self.split = peers.split
        self.tensors = tensors
        self.place = kernels.device.torch_device
        self._kernels = kernels
        self._peers = peers
        self._round_to_int8 = round_to_int8
        self._banks = banks

    def reading(self, tensors: Tensors) -> "Weights":
        return Weights(tensors, self._kernels, self._peers, round_to_int8=self._round_to_int8, banks=self._banks)

    def norm(self, size: int, epsilon: float, *names: str) -> RMSNormParams:
        """With several names, its weight has a row for each."""
        weight = torch.stack([self.tensors.read(f"{name}.weight", size) for name in names]).squeeze(0)
        return RMSNormParams(weight.to(self.place, torch.float32), epsilon)

    def spreading(
        self, outputs: dict[str, ShardSlice], inputs: int, *, bias: bool = False, gated: bool = False
    ) -> LinearKernel:
        """One product for all the named layers, which yields this worker's outputs side by side."""
        return self._linear(Site(outputs, ShardSlice.whole(inputs)), bias=bias, gated=gated)

    def joining(self, name: str, outputs: int, inputs: ShardSlice, *, bias: bool = False) -> LinearKernel:
        """It takes this worker's inputs, and yields all the outputs."""
        part = self._linear(Site({name: ShardSlice.whole(outputs)}, inputs), bias=bias and self.split.index == 0)
        return part if self.split.width == 1 else SummedLinear(part, self._peers)

    def whole(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> LinearKernel:
        """Every worker has all of it, and it takes no adapter."""
        weight = stack_weights({name: self.tensors.matrix(name, outputs, inputs)}, round_to_int8=self._round_to_int8)
        return self._kernels.create_linear(weight, self.tensors.read(f"{name}.bias", outputs) if bias else None)

    def router(self, name: str, experts: int, hidden_size: int) -> LinearKernel:
        """It is never rounded, since a small error in it changes a token's experts."""
        weight = stack_weights({name: self.tensors.matrix(name, experts, hidden_size)}, round_to_int8=False)
        return self._kernels.create_linear(weight, None)

    def experts(self, prefix: str, config: ExpertConfig, hidden_size: int) -> MoEKernel:
        """Each worker has some of the experts whole, or else a part of every one."""
        split = self.split
        hidden = ShardSlice.whole(hidden_size)
        own = split.units(config.count) if split.by_expert else range(config.count)
        inner = ShardSlice.whole(config.size) if split.by_expert else split.cut(config.size)

        def pairs() -> Iterator[tuple[Weight, Weight]]:
            kinds = set()
            for number in own:
                gate, up, down = (f"{prefix}.{number}.{name}" for name in config.projections)
                sides = self._read(Site({gate: inner, up: inner}, hidden)), self._read(Site({down: hidden}, inner))
                kinds.add(tuple(kind_of(part) for side in sides for part in side.values()))
                if len(kinds) > 1:
                    raise unlike(f"{prefix}.{own[0]}", f"{prefix}.{number}")
                yield self._stacked(sides[0]), self._stacked(sides[1])

        def fused_pairs() -> Iterator[tuple[Weight, Weight]]:
            gates_and_ups = self.tensors.read(f"{prefix}.gate_up_proj", config.count, 2 * config.size, hidden_size)
            downs = self.tensors.read(f"{prefix}.down_proj", config.count, hidden_size, config.size)
            for number in own:
                gate, up = gates_and_ups[number].chunk(2)
                gate_and_up = self._stacked({"gate": gate[inner.own], "up": up[inner.own]})
                yield gate_and_up, self._stacked({"down": downs[number][:, inner.own]})

        routing = MoERouting(config.count, own, config.active, config.renormalize)
        part = self._kernels.create_moe(fused_pairs() if config.fused else pairs(), routing)
        return part if split.width == 1 else SummedExperts(part, self._peers)

    def embedding(self, name: str, vocab_size: int, hidden_size: int) -> LinearKernel:
        """It can serve as the output head too."""
        return self._table(name, self.tensors.read(f"{name}.weight", vocab_size, hidden_size), vocab_size)

    def head(self, name: str, vocab_size: int, hidden_size: int) -> LinearKernel:
        return self._table(name, self.tensors.matrix(name, vocab_size, hidden_size), vocab_size)

    def _table(self, name: str, weight: Matrix, vocab_size: int) -> LinearKernel:
        if self.split.width == 1:
            return self._kernels.create_linear(self._stacked({name: weight}), None)
        share = -(-vocab_size // self.split.width)
        rows = torch.arange(self.split.index * share, (self.split.index + 1) * share).clamp(max=vocab_size - 1)
        part = self._kernels.create_linear(self._stacked({name: weight[rows, :]}), None)
        return SharedTable(part, self._peers, share, vocab_size)

    def _linear(self, site: Site, *, bias: bool, gated: bool = False) -> LinearKernel:
        biases = [self.tensors.read(f"{name}.bias", cut.size)[cut.own] for name, cut in site.outputs.items() if bias]
        bank = self._banks.room_at(site) if self._banks else None
        weight = self._stacked(self._read(site))
        layer = self._kernels.create_linear(weight, torch.cat(biases) if bias else None, gated=gated, lora=bank)
        if self._banks and bank:
            self._banks.attach(site, layer)
        return layer

    def _read(self, site: Site) -> dict[str, Matrix]:
        read = self.tensors.matrix
        inputs = site.inputs
        return {name: read(name, cut.size, inputs.size)[cut.own, inputs.own] for name, cut in site.outputs.items()}

    def _stacked(self, parts: dict[str, Matrix]) -> Weight:
        return stack_weights(parts, round_to_int8=self._round_to_int8)
