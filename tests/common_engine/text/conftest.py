import pytest

from common_engine.checkpoint import Checkpoint
from common_engine.config import ModelSettings
from common_engine.text.frontend import Frontend


@pytest.fixture(scope="session", params=["tiny_model", "tiny_sentencepiece_model", "real_model"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def frontend(folder):
    return Frontend(Checkpoint.open(ModelSettings(model=str(folder))))
