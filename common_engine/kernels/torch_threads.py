"""Keeps torch to one thread for a while, where Baton's kernels use the cores."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """More threads would spin beside the kernels' own, and their number would change how a sum is rounded."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(num_threads)
