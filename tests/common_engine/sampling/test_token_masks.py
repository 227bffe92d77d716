"""`allowed_token_ids` and `bad_words`."""

import itertools

import pytest

from baton import LLM, SamplingParams
from common_engine.protocol.request import Limits, Request
from common_engine.support.errors import RequestError
from tests.support.drafters import draft_regardless
from tests.support.results import generate

FREE = {"max_tokens": 200, "seed": 1, "ignore_eos": True}


def ids_of(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def test_only_allowed_tokens_come_and_no_bad_word_is_completed(llm, tiny_model, monkeypatch):
    allowed = [token for letter in "qzj" for token in ids_of(llm, letter)]
    assert ids_of(llm, "qzj") == allowed
    plain = generate(llm, "Hello", allowed_token_ids=allowed, **FREE).outputs[0].text
    assert set(plain) == set("qzj")
    assert "qz" in plain
    assert "zzz" in plain
    params = {"allowed_token_ids": allowed, "bad_words": ["qz", "zzz"], **FREE}
    text = generate(llm, "Hello", **params).outputs[0].text
    assert set(map("".join, itertools.pairwise(text))) == set(map("".join, itertools.product("qzj", repeat=2))) - {"qz"}
    assert "zzz" not in text
    draft_regardless(monkeypatch.setattr)
    speculating = LLM(tiny_model, kv_cache_size="1MiB", speculative="ngram")
    assert generate(speculating, "Hello", **params).outputs[0].text == text


def test_a_word_that_begins_in_the_prompt_is_not_bad_and_a_grammar_is_narrowed(llm):
    z = ids_of(llm, "z")
    assert generate(llm, "q", allowed_token_ids=z, bad_words=["qz"], max_tokens=1).outputs[0].text == "z"
    choice = {"structured_outputs": {"choice": ["q", "z", "j"]}, "bad_words": ["q", "j"], "n": 8}
    assert {output.text for output in generate(llm, "Hello", **choice).outputs} == {"z"}
    with pytest.raises(RequestError, match="No token is left"):
        generate(llm, "Hello", allowed_token_ids=z, bad_words=["z"])
    with pytest.raises(RequestError, match="min_tokens cannot be met"):
        generate(llm, "Hello", allowed_token_ids=z, stop_token_ids=z, min_tokens=2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("allowed_token_ids", []), ("allowed_token_ids", [10**6]), ("bad_words", "word"), ("bad_words", [" "])],
)
def test_a_bad_value_is_refused_by_name(llm, name, value):
    with pytest.raises(RequestError) as refusal:
        generate(llm, "Hello", **{name: value})
    assert refusal.value.param == name


def test_a_node_that_would_drop_the_fields_gets_no_such_request():
    earlier_release = Limits(100, 100, 100, takes_priorities=True, supports_token_masks=False)
    assert earlier_release.admits(Request([1]))
    assert not earlier_release.admits(Request([1], SamplingParams(allowed_token_ids=[1])))
