"""Each drafter reads its files rightly, which shows only in how many of its drafts are accepted."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

from baton import LLM
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.loading.draft_head_configs import read_eagle3_aux_layers
from common_engine.support.errors import StartupError
from tests.support.drafters import draft_regardless, train
from tests.support.models import VOCAB_SIZE, edit_json, save_tiny_model
from tests.support.real_model import LARGER_MODEL, fetch
from tests.support.results import exact, generate
from tests.support.same_tokens import together

PROMPT = "A relay team passes the baton from runner to runner. The most important thing"
GREEDY = {"temperature": 0, "max_tokens": 40, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    draft_regardless(monkeypatch.setattr)


def acceptance(model, wanted, **settings):
    llm = LLM(model, kv_cache_size="8MiB", num_speculative_tokens=2, **settings)
    assert exact(generate(llm, PROMPT, **GREEDY)) == exact(wanted)
    return llm._engine.stats().num_accepted_draft_tokens / llm._engine.stats().num_draft_tokens


@pytest.fixture(scope="module")
def by_heart(real_model, tmp_path_factory):
    """A completion of the default model, and heads that know it."""
    wanted = generate(LLM(real_model, kv_cache_size="8MiB"), PROMPT, **GREEDY)
    folder = tmp_path_factory.mktemp("heads")
    train(real_model, [wanted.prompt_token_ids + wanted.outputs[0].token_ids], 150, folder)
    return wanted, folder


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["eagle", "eagle3", "medusa"])
def test_heads_that_know_a_completion_of_the_default_model_draft_it(real_model, by_heart, kind):
    wanted, folder = by_heart
    assert acceptance(real_model, wanted, speculative=kind, speculative_model=str(folder / kind)) > 0.7


@pytest.mark.parametrize(
    ("block", "output"),
    [("{}.0.linear", "{}.1"), ("medusa_head.{}.0.linear", "medusa_head.{}.1"), ("blocks.{}.layers.0", "lm_heads.{}")],
)
def test_each_published_layout_of_medusa_gives_the_same_drafts(tiny_model, llm, drafters, tmp_path, block, output):
    source = drafters["medusa"]["speculative_model"]
    wanted = generate(llm, PROMPT, **GREEDY)
    shared = safetensors.torch.load_file(f"{source}/medusa_lm_head.safetensors")
    own = {f"{block.format(name[0])}.{name.rpartition('.')[2]}": weight for name, weight in shared.items()}
    head = safetensors.torch.load_file(tiny_model / "model.safetensors")["lm_head.weight"]
    safetensors.torch.save_file(
        own | {f"{output.format(n)}.weight": head.clone() for n in range(3)}, tmp_path / "a.safetensors"
    )
    (tmp_path / "config.json").write_text("{}")
    engines = [
        LLM(tiny_model, kv_cache_size="1MiB", speculative="medusa", speculative_model=str(f))
        for f in (source, tmp_path)
    ]
    for engine in engines:
        assert exact(generate(engine, PROMPT, **GREEDY)) == exact(wanted)
        together(engine)
    assert (
        engines[0]._engine.stats().num_accepted_draft_tokens
        == engines[1]._engine.stats().num_accepted_draft_tokens
        > 20
    )


def test_each_published_layout_of_eagle3_gives_the_same_drafts(tiny_model, drafters, tmp_path):
    source = Path(drafters["eagle3"]["speculative_model"])
    config = json.loads((source / "config.json").read_text())
    layer_ids = config.pop("eagle_aux_hidden_state_layer_ids")
    weights = safetensors.torch.load_file(source / "model.safetensors")
    weights = {name.replace("midlayer", "layers.0"): weight for name, weight in weights.items()}
    target_weights = safetensors.torch.load_file(tiny_model / "model.safetensors")
    weights["embed_tokens.weight"] = target_weights["model.embed_tokens.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")

    def num_accepted(folder):
        engine = LLM(tiny_model, kv_cache_size="1MiB", speculative="eagle3", speculative_model=str(folder))
        together(engine)
        return engine._engine.stats().num_accepted_draft_tokens

    wanted = num_accepted(source)
    assert wanted > 20
    speculators = {"draft_vocab_size": config["draft_vocab_size"], "eagle_aux_hidden_state_layer_ids": layer_ids}
    speculators |= {"speculators_model_type": "eagle3", "transformer_layer_config": config}
    modelopt = config | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [each - 1 for each in layer_ids]}}
    for layout in (speculators, modelopt):
        (tmp_path / "config.json").write_text(json.dumps(layout))
        assert num_accepted(tmp_path) == wanted
    for changes, reason in (
        ({}, r"from the layers \[2, 1, -1\], and the model has 2"),
        ({"fc_norm": True}, "with fc_norm"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        with pytest.raises(StartupError, match=reason):
            num_accepted(tmp_path)


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        ({}, (1, 17, 32)),
        ({"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}, (0, 16, 31)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 17, 32]}}, (1, 17, 32)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [24, 30, 36]}}, (23, 29, 35)),
    ],
)
def test_both_conventions_for_the_layers_of_eagle3_are_read(tmp_path, config, layers):
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint.of_draft_heads(ModelSettings(model=str(tmp_path)))
    assert read_eagle3_aux_layers(checkpoint, SimpleNamespace(num_layers=36)) == layers


@pytest.mark.exhaustive
def test_the_small_model_drafts_for_the_larger_one(real_model):
    larger = fetch(LARGER_MODEL)
    wanted = generate(LLM(larger, kv_cache_size="8MiB"), PROMPT, **GREEDY)
    assert acceptance(larger, wanted, speculative="draft", speculative_model=str(real_model)) > 0.3


def test_a_drafter_that_does_not_suit_the_model_is_refused_at_the_start(
    tiny_model, tiny_sentencepiece_model, drafters, tmp_path
):
    def refusal(kind, folder):
        with pytest.raises(StartupError) as error:
            LLM(tiny_model, kv_cache_size="1MiB", speculative=kind, speculative_model=str(folder))
        return str(error.value)

    eagle = shutil.copytree(drafters["eagle"]["speculative_model"], tmp_path / "eagle")
    assert "another vocabulary. Its token 4 is '<0x00>'" in refusal("draft", tiny_sentencepiece_model)
    assert f"It has 600 tokens, and the model {VOCAB_SIZE}" in refusal(
        "draft", save_tiny_model(tmp_path, vocab_size=600)
    )
    assert "no Medusa heads" in refusal("medusa", eagle)
    assert "is no EAGLE-3 head" in refusal("eagle3", eagle)
    medusa = shutil.copytree(drafters["medusa"]["speculative_model"], tmp_path / "medusa")
    assert "is no EAGLE head" in refusal("eagle", tiny_model)
    assert "is no EAGLE head" in refusal("eagle", medusa)
    weights = safetensors.torch.load_file(file := medusa / "medusa_lm_head.safetensors")
    safetensors.torch.save_file(
        {name: weight.clone() for name, weight in weights.items() if name != "1.0.linear.weight"}, file
    )
    assert "lacks block 0 of Medusa head 1" in refusal("medusa", medusa)
    edit_json(eagle / "config.json", hidden_size=128)
    assert "is for a hidden size of 128" in refusal("eagle", eagle)
    edit_json(eagle / "config.json", draft_vocab_size=100)
    assert "EAGLE-3" in refusal("eagle", eagle)
    torch.save({}, (eagle / "model.safetensors").rename(eagle / "pytorch_model.bin"))
    assert "loads no pickles" in refusal("eagle", eagle)


@pytest.mark.parametrize(
    "settings",
    [
        {"speculative": "draft"},
        {"speculative": "ngram", "speculative_model": "a"},
        {"speculative_model": "a"},
        {"num_speculative_tokens": 2},
    ],
    ids=json.dumps,
)
def test_a_flag_without_its_companion_is_refused(tiny_model, settings):
    with pytest.raises(StartupError, match="needs --speculative"):
        LLM(tiny_model, **settings)
