"""Where the Triton kernels run: on a GPU under `make test-gpu`, and otherwise in the interpreter."""

import os

import pytest

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
TRITON = {"device": DEVICE, "kernels": "triton", "kv_cache_size": "1MiB"}
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="this needs a GPU: make test-gpu")
