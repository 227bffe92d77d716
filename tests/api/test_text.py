"""Echo, tokenisation, stop strings and sampling defaults, through the router."""

import json

import pytest
import transformers

from baton import SamplingParams
from tests.support.cluster import baton_up
from tests.support.models import random_prompt
from tests.support.templates import TOOLS

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"temperature": 0, "max_tokens": 8}


def joined(events, index):
    """Puts one choice of a streamed completion back together."""
    choices = [choice for event in events[:-1] for choice in event["choices"] if choice["index"] == index]
    logprobs = {key: [item for choice in choices for item in choice["logprobs"][key]] for key in choices[0]["logprobs"]}
    return "".join(choice["text"] for choice in choices), logprobs


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_echo_scores_each_prompt_for_each_choice_streamed_or_not(api, placement):
    prompts = ["Hello world, the quick brown fox. " * 9, "Héllo"]
    body = {"prompt": prompts, "echo": True, "logprobs": 1, "n": 2, "seed": 1, "max_tokens": 3, "placement": placement}
    plain = api.complete(**body | {"echo": False})
    whole = api.complete(**body)
    events = api.events(**body)
    for index, choice in enumerate(whole["choices"]):
        prompt = prompts[index // 2]
        logprobs = choice["logprobs"]
        assert choice["text"] == prompt + plain["choices"][index]["text"]
        assert logprobs["token_logprobs"][-3:] == plain["choices"][index]["logprobs"]["token_logprobs"]
        assert [value is None for value in logprobs["token_logprobs"][:2]] == [True, False]
        assert logprobs["text_offset"][-3] == len(prompt)
        assert joined(events, index) == (choice["text"], logprobs)


def test_echo_with_no_tokens_only_scores(api):
    reply = api.complete(random_prompt(5), echo=True, logprobs=0, max_tokens=0)
    (choice,) = reply["choices"]
    assert len(choice["logprobs"]["tokens"]) == 5
    assert reply["usage"]["completion_tokens"] == 0
    assert choice["finish_reason"] == "length"


def test_a_chat_has_the_same_ids_everywhere_and_one_start_token(tiny_sentencepiece_model, tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(tiny_sentencepiece_model)
    ids = reference.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    with baton_up(tmp_path, tiny_sentencepiece_model, prefill=0) as (_, api):
        assert api.chat(HELLO, return_token_ids=True, **GREEDY)["prompt_token_ids"] == ids
        assert api.post("/tokenize", messages=HELLO).json()["tokens"] == ids
        counted = api.post("/tokenize", prompt="Hello 世界", return_token_strs=True).json()
        assert counted["tokens"] == reference.encode("Hello 世界")
        assert counted["count"] == len(counted["tokens"])
        assert counted["token_strs"][0] == "<s>"
        assert counted["max_model_len"] == 32768
        assert api.post("/detokenize", tokens=counted["tokens"][1:]).json() == {"prompt": "Hello 世界"}
        (echoed,) = api.complete("Hello world", echo=True, logprobs=0, max_tokens=0)["choices"]
        assert echoed["text"] == "Hello world"
        assert echoed["logprobs"]["text_offset"] == [0, 0, 5]


def test_tokenize_counts_the_tools(api):
    usage = api.chat(HELLO, tools=TOOLS, max_tokens=1)["usage"]
    assert api.post("/tokenize", messages=HELLO, tools=TOOLS).json()["count"] == usage["prompt_tokens"] > 100


def test_a_text_part_is_its_string_and_an_image_is_refused(api):
    parts = [{"type": "text", "text": "Hello"}]
    assert api.chat([{"role": "user", "content": parts}], **GREEDY)["choices"] == api.chat(HELLO, **GREEDY)["choices"]
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refusal = api.post(CHAT, messages=[{"role": "user", "content": [*parts, image]}])
    assert refusal.status_code == 400
    assert "takes no image" in refusal.text


@pytest.mark.parametrize("stop", [["ld", "or"], ["or", "ld"]])
def test_the_stop_string_that_ends_first_wins(api, stop):
    (token,) = api.post("/tokenize", prompt=" world").json()["tokens"]
    (choice,) = api.complete("Hello", logit_bias={token: 100}, stop=stop)["choices"]
    assert choice["text"] == " w"
    assert choice["finish_reason"] == "stop"
    assert choice["stop_reason"] == "or"


def test_continuous_usage_counts_up(api):
    options = {"include_usage": True, "continuous_usage_stats": True}
    events = api.events(prompt="Hello", max_completion_tokens=3, ignore_eos=True, stream_options=options)
    assert [event["usage"]["completion_tokens"] for event in events[:-1]] == [1, 2, 3, 3]


def test_a_chat_can_echo_and_score_its_prompt(api):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    plain = api.chat(messages, continue_final_message=True, prompt_logprobs=0, **GREEDY)
    echoed = api.chat(messages, continue_final_message=True, echo=True, **GREEDY)
    assert echoed["choices"][0]["message"]["content"] == "Well," + plain["choices"][0]["message"]["content"]
    assert len(plain["prompt_logprobs"]) == plain["usage"]["prompt_tokens"]


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_a_chat_with_structured_output_is_the_same_as_offline(api, llm, placement):
    messages = [{"role": "user", "content": placement * 30}]
    settings = {"n": 3, "seed": 1, "max_tokens": 60}
    reply = api.chat(messages, response_format={"type": "json_object"}, placement=placement, **settings)
    params = SamplingParams(structured_outputs={"json_object": True}, **settings)
    texts = [output.text for output in llm.chat(messages, params, use_tqdm=False)[0].outputs]
    assert [choice["message"]["content"] for choice in reply["choices"]] == texts
    assert {text[0] for text in texts} == {"{"}


def test_defaults_come_from_the_generation_config(tiny_model, tmp_path, llm):
    model = tmp_path / "model"
    model.mkdir()
    for path in tiny_model.iterdir():
        (model / path.name).write_bytes(path.read_bytes())
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": 2}))
    greedy = llm.generate("Hello", SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].text
    with baton_up(tmp_path, model, prefill=0) as (_, api):
        assert api.complete("Hello")["choices"][0]["text"] == greedy
        assert api.complete("Hello", top_k=0, seed=1)["choices"][0]["text"] != greedy
