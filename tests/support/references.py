"""A process that has the libraries which Baton is compared with: sentence-transformers, LangChain and torchvision.

They stay out of the tests' own process, since transformers behaves differently once it can import torchvision.
"""

import contextlib
import multiprocessing
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_PREFIX = Path(__file__).parents[2] / "build" / "references"


def enable_references():
    import torch

    assert _PREFIX.is_dir(), "Run `make build/references` first."
    sys.path.append(sysconfig.get_path("purelib", vars={"base": _PREFIX}))
    # torchvision's compiled operators do not load beside a CPU build of torch, but its import expects these two.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float iou_threshold) -> Tensor")


@contextlib.contextmanager
def reference_process():
    """Yields a function that calls a module's function in that process, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=enable_references) as process:
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result(timeout=300)
