"""Compiles transformers' decoder with torch.compile, which fuses the operations between Baton's kernels.

Those kernels are opaque custom ops in `layers.py`, so the whole decoder is one graph. torch always specialises a size
of 1, so it compiles twice: for one token, and for any larger number.
"""

from collections.abc import Callable

import torch

# It maps the input ids and the positions, each [1, num_tokens], to the final hidden states.
Decoder = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Every model in a process shares the code that is compiled, and so the limit on its variants.
_MAX_VARIANTS = 256


def is_worthwhile(device: torch.device) -> bool:
    """On a CPU it would need a C++ compiler at run time, and would change how the logits are rounded."""
    return device.type == "cuda"


def compiling(decoder: Decoder) -> Decoder:
    """Returns a decoder that compiles whatever it has not yet compiled, and raises if it cannot."""
    # There are only a few distinct kernels, which is too few to pay for a pool of compiler processes.
    compiled = torch.compile(decoder, fullgraph=True, dynamic=False, options={"compile_threads": 1})

    def run(input_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if input_ids.shape[1] > 1:
            torch._dynamo.mark_dynamic(input_ids, 1)
            torch._dynamo.mark_dynamic(positions, 1)
        with torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS):
            return compiled(input_ids, positions)

    return run


def precompiled(decoder: Decoder) -> Decoder:
    """Returns a decoder that runs what `compiling` has compiled. It runs anything else eagerly, and never compiles."""
    run: Decoder = torch._dynamo.run(decoder)
    return run
