"""Medusa heads, in the layouts of the original code, of text-generation-inference and of vLLM."""

import itertools
import re
from collections.abc import Collection

import torch
from torch.nn import functional

from common_engine.config.model_config import ModelConfig
from common_engine.models.decoder import Ends
from common_engine.models.weights import Weights
from common_engine.support.errors import StartupError

_PREFIX = r"(?:medusa_heads?\.)?"
_BLOCK = re.compile(_PREFIX + r"(?:(\d+)\.(\d+)\.linear|blocks\.(\d+)\.layers\.(\d+))\.weight")
_OUTPUT = re.compile(_PREFIX + r"(?:(\d+)\.\d+|lm_heads\.(\d+))\.weight")


class MedusaHeads:
    """A head is residual blocks, and then an output layer: its own, or else the model's."""

    def __init__(self, config: ModelConfig, weights: Weights, names: Collection[str], ends: Ends) -> None:
        self.hidden_size, self._model_head, self._norm = config.hidden_size, ends.head, ends.norm
        blocks, outputs, whole = (
            _numbered(_BLOCK, names),
            _numbered(_OUTPUT, names),
            weights.split.cut(config.hidden_size),
        )
        self.count = max((head + 1 for head, *_ in blocks.keys() | outputs.keys()), default=0)
        if not self.count or (outputs and sorted(outputs) != [(head,) for head in range(self.count)]):
            raise StartupError(
                "--speculative-model holds no Medusa heads in a known layout. docs/speculation.md has them."
            )
        depth = max((layer + 1 for _, layer in blocks), default=0)
        if lacking := set(itertools.product(range(self.count), range(depth))) - blocks.keys():
            head, layer = min(lacking)
            raise StartupError(f"--speculative-model lacks block {layer} of Medusa head {head}. Fetch it again.")
        self._blocks = [
            [
                weights.spreading({name: whole}, config.hidden_size, bias=f"{name}.bias" in names)
                for (own, _), name in sorted(blocks.items())
                if own == head
            ]
            for head in range(self.count)
        ]
        self._outputs = [
            weights.head(name, config.vocab_size, config.hidden_size) for _, name in sorted(outputs.items())
        ]

    def logits(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        """Of the first heads, each on hidden states of its own, end to end."""
        states = []
        for x, blocks in zip(inputs, self._blocks, strict=False):
            x = functional.rms_norm(x, x.shape[1:], self._norm.weight, self._norm.eps)
            for block in blocks:
                x = x + functional.silu(block(x))
            states.append(x)
        if not self._outputs:
            return self._model_head(torch.cat(states))
        return torch.cat([output(x) for output, x in zip(self._outputs, states, strict=False)])


def _numbered(pattern: re.Pattern[str], names: Collection[str]) -> dict[tuple[int, ...], str]:
    matches = filter(None, map(pattern.fullmatch, names))
    return {tuple(int(part) for part in match.groups() if part): match[0].removesuffix(".weight") for match in matches}
