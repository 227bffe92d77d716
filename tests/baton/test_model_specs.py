import pytest

from baton.cli.model_specs import read_model_specs
from baton.config import UpSettings
from common_engine.support.errors import StartupError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a=b").mkdir()
    (tmp_path / "own.yaml").write_text("model: org/own\nmax-model-len: 64\ndecode: 3")
    (tmp_path / "port.yaml").write_text("model: org/own\nport: 1")
    (tmp_path / "nameless.yaml").write_text("decode: 3")
    (tmp_path / "shares.yaml").write_text("chat: {traffic: {v1: 9, v2: 1}}")


def test_each_model_has_the_commands_flags_unless_its_file_sets_them():
    specs = ["chat@v1=org/model", "chat@v2=org/model@next", "a=b", "own.yaml"]
    models = read_model_specs(UpSettings(models=specs, models_file="shares.yaml", max_model_len=128))
    assert [(each.served_names, each.model_version, each.model, each.revision) for each in models] == [
        (["chat"], "v1", "org/model", None),
        (["chat"], "v2", "org/model", "next"),
        (["a=b"], None, "a=b", None),
        (["org/own"], None, "org/own", None),
    ]
    assert [(each.max_model_len, each.decode) for each in models[2:]] == [(128, 1), (64, 3)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"models": ["org/a", "org/a"]}, "Two models are named org/a"),
        ({"models": ["chat@v1=org/a", "chat@v2=org/b"]}, "Give their shares in a --models-file"),
        ({"models": ["chat@v 1=org/a"]}, "--model-version must be"),
        ({"models": ["org/a", "org/b"], "revision": "main"}, "--revision is for one model"),
        ({"models": ["port.yaml"]}, "sets port, which is not a setting of one model's nodes"),
        ({"models": ["nameless.yaml"]}, "lacks `model: NAME`"),
        ({"models": ["missing.yaml"]}, "Cannot read missing.yaml"),
    ],
)
def test_models_that_cannot_be_served_together_are_refused(settings, message):
    with pytest.raises(StartupError, match=message):
        read_model_specs(UpSettings(**settings))
