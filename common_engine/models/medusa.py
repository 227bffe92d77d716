"""Medusa heads, in the checkpoint layouts of the original code, of text-generation-inference and of vLLM."""

import itertools
import re
from collections.abc import Collection

import torch
from torch.nn import functional

from common_engine.layers.context import ModelContext
from common_engine.layers.linear import ReplicatedLinear
from common_engine.layers.vocab_parallel_embedding import LMHead
from common_engine.models.interfaces import SupportsDraftHeads
from common_engine.support.errors import StartupError

_PREFIX = r"(?:medusa_heads?\.)?"
_RESIDUAL_BLOCK = re.compile(_PREFIX + r"(?:(\d+)\.(\d+)\.linear|blocks\.(\d+)\.layers\.(\d+))\.weight")
_LM_HEAD = re.compile(_PREFIX + r"(?:(\d+)\.\d+|lm_heads\.(\d+))\.weight")


class MedusaHeads:
    """Each head is a stack of residual blocks, followed by its own LM head or by the target model's."""

    def __init__(self, ctx: ModelContext, weight_names: Collection[str], target: SupportsDraftHeads) -> None:
        self.hidden_size = ctx.config.hidden_size
        self._target = target
        blocks = _find_layers(_RESIDUAL_BLOCK, weight_names)
        lm_heads = _find_layers(_LM_HEAD, weight_names)
        self.num_heads = max((head + 1 for head, *_ in blocks.keys() | lm_heads.keys()), default=0)
        if not self.num_heads or (lm_heads and sorted(lm_heads) != [(head,) for head in range(self.num_heads)]):
            raise StartupError(
                "--speculative-model holds no Medusa heads in a known layout. docs/speculation.md has them."
            )
        depth = max((layer + 1 for _, layer in blocks), default=0)
        if missing := set(itertools.product(range(self.num_heads), range(depth))) - blocks.keys():
            head, layer = min(missing)
            raise StartupError(f"--speculative-model lacks block {layer} of Medusa head {head}. Fetch it again.")

        def build_block(prefix: str) -> ReplicatedLinear:
            has_bias = f"{prefix}.bias" in weight_names
            return ReplicatedLinear(ctx, prefix, self.hidden_size, self.hidden_size, bias=has_bias)

        self._blocks = [[build_block(blocks[head, layer]) for layer in range(depth)] for head in range(self.num_heads)]
        self._lm_heads = [LMHead(ctx, prefix) for _, prefix in sorted(lm_heads.items())]

    def logits(self, hidden_states_by_head: list[torch.Tensor]) -> torch.Tensor:
        """Runs the first heads, each on its own rows of hidden states, and returns their logits end to end."""
        outputs = []
        for hidden_states, blocks in zip(hidden_states_by_head, self._blocks, strict=False):
            x = self._target.norm(hidden_states)
            for block in blocks:
                x = x + functional.silu(block(x, None))
            outputs.append(x)
        if not self._lm_heads:
            return self._target.lm_head(torch.cat(outputs))
        return torch.cat([lm_head(x) for lm_head, x in zip(self._lm_heads, outputs, strict=False)])


def _find_layers(pattern: re.Pattern[str], weight_names: Collection[str]) -> dict[tuple[int, ...], str]:
    """Returns the prefix of each weight that matches, keyed by the numbers in its name."""
    layers = {}
    for name in weight_names:
        if match := pattern.fullmatch(name):
            numbers = tuple(int(group) for group in match.groups() if group)
            layers[numbers] = name.removesuffix(".weight")
    return layers
