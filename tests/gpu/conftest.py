"""`make test-gpu` runs these on a GPU, with nothing installed but torch's usual companions.

CI runs them too, in Triton's interpreter, so that they are known to be right before they meet one.
"""

import pytest
import torch

from common_engine.distributed.device_selection import find_gpus
from tests.support.device import ON_GPU


def pytest_configure():
    if ON_GPU and not (found := find_gpus())[0]:
        pytest.exit(f"These tests need a GPU, but {found[1]}.", 1)


@pytest.fixture(autouse=True)
def _seed(quick_interpreter):
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_step_fails(caplog):
    """The engine gets past a step that fails, by running its chunks alone, and that would hide the fault."""
    yield
    assert [record.message for record in caplog.get_records("call") if record.message.startswith("A step")] == []


@pytest.fixture(autouse=True)
def _no_kernel_is_refused(caplog):
    """Triton takes over from a library's kernel that fails its check, and that would hide the fault."""
    yield
    assert [record.message for record in caplog.get_records("call") if "is refused" in record.message] == []
