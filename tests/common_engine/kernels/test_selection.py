import importlib

import pytest

from baton import LLM
from common_engine.kernels import selection
from common_engine.support.errors import StartupError


def test_the_native_kernels_are_built_and_are_the_default():
    # Without them, every test of a variant would have nothing to run on.
    assert selection.native_variants()[-1] == "portable"
    assert selection.select_kernels("auto", "bfloat16", 1).name == selection.native_variants()[0]


def test_without_native_kernels_the_reference_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(selection, "native_variants", list)
    assert selection.select_kernels("auto", "bfloat16", 1).name == "reference"
    assert "Install a C++ compiler" in caplog.text
    with pytest.raises(StartupError, match="--kernels avx2 cannot run"):
        selection.select_kernels("avx2", "bfloat16", 1)


@pytest.mark.parametrize(
    ("name", "options", "interprets", "message"),
    [
        ("reference", {"deterministic": True}, "1", "cannot be --deterministic"),
        ("triton", {}, "0", "set TRITON_INTERPRET=1"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(name, options, interprets, message, monkeypatch):
    # Triton reads TRITON_INTERPRET when it is imported, so import it before changing that for this test.
    importlib.import_module("triton")
    monkeypatch.setenv("TRITON_INTERPRET", interprets)
    with pytest.raises(StartupError, match=message):
        selection.select_kernels(name, "bfloat16", 1, **options)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [("DeepseekV3", {}, "has no layer that"), ("Qwen3", {"deterministic": True}, "is not batch-invariant")],
)
def test_flash_attention_is_refused_where_it_would_not_apply(family_model, family, settings, message):
    with pytest.raises(StartupError, match=message):
        LLM(family_model(family), attention_backend="FLASH_ATTN", kernels="triton", **settings)
