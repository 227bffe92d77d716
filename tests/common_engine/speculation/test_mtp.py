"""The layers for multi-token prediction that checkpoints ship."""

import functools

import pytest

from baton import LLM
from common_engine.support.errors import StartupError
from tests.support.drafters import draft_regardless
from tests.support.models import FAMILIES, random_prompt, save_tiny_model
from tests.support.mtp import MTP_FAMILIES, add_mtp_layer
from tests.support.results import exact, generate
from tests.support.same_tokens import outcome, together

PROMPT = random_prompt(8, seed=1)
GREEDY = {"temperature": 0, "max_tokens": 28, "logprobs": 1, "ignore_eos": True}


@pytest.fixture(autouse=True)
def _always_draft(monkeypatch):
    draft_regardless(monkeypatch.setattr)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    """Returns a family's tiny model, whose prediction layer knows its completion of the prompt."""

    @functools.cache
    def save(family):
        model = save_tiny_model(tmp_path_factory.mktemp(family), **FAMILIES[family])
        completion = generate(LLM(model, kv_cache_size="8MiB"), PROMPT, **GREEDY).outputs[0].token_ids
        add_mtp_layer(model, family, PROMPT + completion, tmp_path_factory.mktemp("layer"))
        return model

    return save


def acceptance(llm):
    stats = llm._engine.stats()
    return stats.num_accepted_draft_tokens / stats.num_draft_tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        *((family, {}) for family in MTP_FAMILIES),
        ("DeepseekV4", {"pipeline_parallel_size": 2}),
        ("Qwen3_5MoeText", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_a_layer_that_knows_a_completion_drafts_it_and_changes_no_bit(with_mtp, family, parallel):
    plain, drafting = (
        LLM(with_mtp(family), kv_cache_size="8MiB", **parallel | own)
        for own in ({}, {"speculative": "mtp", "num_speculative_tokens": 2})
    )
    assert exact(generate(drafting, PROMPT, **GREEDY)) == exact(generate(plain, PROMPT, **GREEDY))
    assert acceptance(drafting) > 0.7
    if not parallel:
        assert list(map(outcome, together(drafting))) == list(map(outcome, together(plain)))
        assert acceptance(drafting) < 0.7


def test_random_weights_have_a_prediction_layer_too(family_model):
    settings = {"model": family_model("DeepseekV32"), "kv_cache_size": "1MiB", "load_format": "dummy"}
    drafting = LLM(**settings, speculative="mtp")
    assert exact(generate(drafting, PROMPT, **GREEDY)) == exact(generate(LLM(**settings), PROMPT, **GREEDY))
    assert drafting._engine.stats().num_draft_tokens > 0


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("Mistral", "has no layer for multi-token prediction that Baton reads"),
        ("DeepseekV3", "The weights of .* no layer"),
    ],
)
def test_a_model_without_one_is_refused(family_model, family, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(family_model(family), kv_cache_size="1MiB", speculative="mtp")
