import functools

import pytest

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import InputSettings, ModelSettings
from common_engine.frontend.input_processor import InputProcessor


@pytest.fixture(scope="session", params=["tiny_model", "tiny_sentencepiece_model", "real_model"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def frontend(folder):
    return InputProcessor(Checkpoint.open(ModelSettings(model=str(folder))))


@pytest.fixture(scope="session")
def frontend_with(tiny_model):
    """Returns a function that makes the tiny model's input processor with a chat template, or its own for None."""
    checkpoint = Checkpoint.open(ModelSettings(model=str(tiny_model)))
    return functools.cache(lambda template: InputProcessor(checkpoint, InputSettings(chat_template=template)))
