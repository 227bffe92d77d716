"""`--hf-overrides`, and what a slow load shows."""

import json
import logging
import re
import shutil

import pytest

from baton import LLM
from baton.cli.config_file import read_config_file
from baton.cli.main import KNOWN_SETTINGS
from baton.vllm_flags.translation import Problems
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.loading import progress
from common_engine.loading.model_config import read_config
from common_engine.support.errors import StartupError
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.results import exact, generate, scored

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("options", [{}, {"hidden_act": "gelu"}], ids=["native", "Transformers backend"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_overrides_act_as_an_edit_of_the_config_and_keep_its_rope_theta(tmp_path, options, key):
    model = save_tiny_model(tmp_path / "model", rope_parameters={"rope_type": "default", "rope_theta": 5e5}, **options)
    edited = shutil.copytree(model, tmp_path / "edited")
    edit_json(edited / "config.json", rope_parameters=YARN | {"rope_theta": 5e5}, rms_norm_eps=0.1)
    engines = [
        LLM(model, kv_cache_size="1MiB", hf_overrides={key: YARN, "rms_norm_eps": 0.1}),
        LLM(edited, kv_cache_size="1MiB"),
        LLM(model, kv_cache_size="1MiB"),
    ]
    overridden, expected, plain = (exact(generate(llm, random_prompt(40, 0), **scored(3))) for llm in engines)
    assert overridden == expected != plain
    assert engines[0]._engine.fingerprint != engines[2]._engine.fingerprint


def test_an_override_of_a_nested_config_keeps_its_other_keys(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"a": 1, "b": 2}, "id2label": {"0": "x"}}')
    settings = ModelSettings(model=str(tmp_path), hf_overrides='{"text_config": {"b": 3}, "id2label": {"1": "y"}}')
    assert Checkpoint.open(settings).json("config.json") == {"text_config": {"a": 1, "b": 3}, "id2label": {"1": "y"}}


@pytest.mark.parametrize(("text", "reason"), [("{'a': 1}", "is not valid JSON"), ("[1]", "must be a JSON object")])
def test_bad_overrides_are_refused(text, reason):
    with pytest.raises(StartupError, match=f"--hf-overrides {reason}"):
        ModelSettings(hf_overrides=text)


@pytest.mark.parametrize(
    "text",
    [
        'hf-overrides: {"a": {"theta": 1e6, "type": "4"}, "b": [true, null]}',
        """hf-overrides: '{"a": {"theta": 1e6, "type": "4"}, "b": [true, null]}'""",
        "hf_overrides:\n  a:\n    theta: 1e6\n    type: '4'\n  b: [True, ~]",
    ],
)
def test_a_config_file_may_give_overrides_as_json_or_as_a_mapping(tmp_path, text):
    (tmp_path / "baton.yaml").write_text(text)
    value = read_config_file(tmp_path / "baton.yaml", KNOWN_SETTINGS, Problems())["hf_overrides"].value
    assert ModelSettings(hf_overrides=value).config_overrides() == {"a": {"theta": 1e6, "type": "4"}, "b": [True, None]}


def test_a_slow_load_logs_its_bytes_and_the_time_left(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_LOG_INTERVAL_SECONDS", 0)
    caplog.set_level(logging.INFO, "baton.engine")
    LLM(tiny_model, kv_cache_size="1MiB")
    lines = re.findall(r"Loading weights: ([\d.]+) KiB of ([\d.]+) KiB, about \d:\d\d:\d\d left", caplog.text)
    shares = [float(done) / float(total) for done, total in lines]
    assert shares == sorted(shares)
    assert shares[0] < 0.5 < 0.98 < shares[-1]


def test_an_override_reaches_a_text_config_and_keeps_its_partial_rope(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    text_config = {"model_type": "qwen3_5_text", "max_position_embeddings": 32768, "rope_parameters": rope}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text_config}))
    settings = ModelSettings(model=str(tmp_path), hf_overrides=json.dumps({"rope_scaling": YARN}))
    config = read_config(Checkpoint.open(settings))
    assert config.max_position_embeddings == 4 * 32768
    assert config.hf_config["rope_parameters"].items() >= (rope | YARN).items()


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"rope_theta": 1e6}])
def test_one_rope_cannot_override_those_of_several_layer_types(family_model, overrides):
    with pytest.raises(StartupError, match="a RoPE for each of full_attention, sliding_attention"):
        LLM(family_model("Gemma3Text"), hf_overrides=overrides)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("stored_name", "given_name"), [("dtype", "torch_dtype"), ("torch_dtype", "dtype")])
def test_an_option_is_overridden_under_whichever_name_the_config_has(tmp_path, is_nested, stored_name, given_name):
    rope = YARN | {"rope_theta": 5e5, "partial_rotary_factor": 0.5}
    stored = {"model_type": "qwen3_5_text", "rope_parameters": rope, stored_name: "bfloat16"}
    if is_nested:
        stored = {"model_type": "qwen3_5", "text_config": stored, stored_name: "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    overrides = json.dumps({"rope_theta": 1e6, given_name: "float16"})
    config = read_config(Checkpoint.open(ModelSettings(model=str(tmp_path), hf_overrides=overrides)))
    assert config.hf_config["rope_parameters"].items() >= (rope | {"rope_theta": 1e6}).items()
    assert config.dtype == "float16"


def test_a_refusal_says_that_the_config_was_overridden(tiny_model):
    with pytest.raises(StartupError, match="with these --hf-overrides"):
        LLM(tiny_model, hf_overrides={"hidden_size": "wide"})
