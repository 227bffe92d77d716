import pytest
import torch

from common_engine.kernels.cpu.variants import native_variants


@pytest.fixture(params=native_variants())
def variant(request):
    return request.param


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
