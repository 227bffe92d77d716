"""`thinking_token_budget`."""

import json

import pytest

from baton import LLM, SamplingParams
from common_engine.support.errors import RequestError
from tests.support import templates
from tests.support.drafters import draft_regardless
from tests.support.models import save_scripted_model

HELLO = [{"role": "user", "content": "Hello"}]
WORDS = [" first", " second", " third", " fourth"]
SCRIPT = ["<think>", *WORDS, "</think>", "Answer.", "<tool_call>"]


def scripted_llm(folder, script, template=templates.THINKING, **settings):
    return LLM(save_scripted_model(folder, script), kv_cache_size="1MiB", chat_template=template, **settings)


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    return scripted_llm(tmp_path_factory.mktemp("thinker"), SCRIPT)


def chat(llm, budget, variables=None, tools=None, **params):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 40, "thinking_token_budget": budget} | params)
    return llm.chat(HELLO, params, use_tqdm=False, chat_template_kwargs=variables, tools=tools)[0].outputs[0]


def tokens_of(llm, output):
    return [llm.get_tokenizer().decode([token_id]) for token_id in output.token_ids]


@pytest.mark.parametrize("budget", [0, 1, 3, 4, 5, 39, -1])
def test_reasoning_ends_at_its_budget_and_the_answer_follows(thinker, budget):
    words = WORDS if budget == -1 else WORDS[:budget]
    assert tokens_of(thinker, chat(thinker, budget))[:-1] == ["<think>", *words, *SCRIPT[-3:]]


def test_reasoning_that_the_prompt_has_opened_is_counted_from_the_first_token(tmp_path):
    llm = scripted_llm(tmp_path, [*WORDS, "</think>", "Answer.", "<think>"])
    assert tokens_of(llm, chat(llm, 2, {"open": True}))[:4] == [*WORDS[:2], "</think>", "Answer."]


@pytest.mark.parametrize(
    ("script", "variables"),
    [(["Use ", *SCRIPT], None), (SCRIPT, {"enable_thinking": False})],
    ids=["the answer mentions the marker", "reasoning is turned off"],
)
def test_an_answer_is_never_cut(tmp_path, script, variables):
    llm = scripted_llm(tmp_path, script)
    assert tokens_of(llm, chat(llm, 1, variables))[:-1] == script


def test_white_space_may_come_before_the_reasoning(tmp_path):
    llm = scripted_llm(tmp_path, ["\n\n", *SCRIPT])
    assert tokens_of(llm, chat(llm, 1))[:5] == ["\n\n", "<think>", " first", "</think>", "Answer."]


def test_a_tool_call_within_the_reasoning_is_not_cut(tmp_path):
    script = ["<think>", " first", "<tool_call>", '{"name": "clock", ', '"arguments": {}}', "</tool_call>", "</think>"]
    llm = scripted_llm(tmp_path, script)
    assert chat(llm, 3, tools=templates.TOOLS).token_ids == chat(llm, None, tools=templates.TOOLS).token_ids


def test_an_end_marker_of_several_tokens_is_forced_whole(tmp_path):
    script = ["<|channel|>", "analysis", "<|message|>", *WORDS, "<|end|>", "Astray.", "<|start|>", "assistant"]
    llm = scripted_llm(tmp_path, script, templates.HERMES, reasoning_parser="openai_gptoss")
    assert tokens_of(llm, chat(llm, 2))[3:-1] == [*WORDS[:2], "<|end|>", "<|start|>", "assistant"]


def test_a_grammar_goes_on_after_the_forced_end_and_speculation_changes_no_token(thinker, tmp_path, monkeypatch):
    # At this temperature the tokens are random, and many of them are parts of characters.
    params = {"temperature": 100, "seed": 1, "n": 16, "max_tokens": 60, "thinking_token_budget": 20}
    params = SamplingParams(structured_outputs={"json": {"enum": [1, 2]}}, **params)
    draft_regardless(monkeypatch.setattr)
    plain, speculative = (
        llm.chat(HELLO, params, use_tqdm=False, chat_template_kwargs={"open": True})[0].outputs
        for llm in (thinker, scripted_llm(tmp_path, SCRIPT, speculative="ngram"))
    )
    assert [output.token_ids for output in plain] == [output.token_ids for output in speculative]
    assert {json.loads(output.text) for output in plain} == {1, 2}
    lengths = [tokens_of(thinker, output).index("</think>") for output in plain]
    assert lengths.count(20) > 4
    assert 20 < max(lengths) <= 23


def test_a_budget_that_cannot_be_kept_is_refused(tiny_model, llm):
    spells_markers = LLM(tiny_model, kv_cache_size="1MiB", chat_template=templates.THINKING)
    with pytest.raises(RequestError, match="'<think>' is not an added token"):
        chat(spells_markers, 5, {"open": True})
    assert chat(spells_markers, 5, {"open": True}, max_tokens=5, ignore_eos=True).finish_reason == "length"
    with pytest.raises(RequestError, match="needs a chat"):
        llm.generate("Hello", SamplingParams(thinking_token_budget=5), use_tqdm=False)
    with pytest.raises(RequestError, match="thinking_token_budget must be an integer from -1"):
        SamplingParams(thinking_token_budget=-2)
