"""Disaggregated serving: a prefill node computes a prompt's whole blocks, and a decode node fetches them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import BLOCK_BYTES, END_TOKEN, random_prompt
from tests.support.results import undisturbed

pytestmark = pytest.mark.quick

SEEDED = {"seed": 3, "max_tokens": 20, "ignore_eos": True}


@pytest.mark.parametrize(("length", "blocks", "tail"), [(1000, 62, 8), (200, 12, 8), (32, 1, 16), (16, 0, 16)])
def test_remote_placement_moves_whole_blocks_and_decode_computes_the_tail(api, llm, length, blocks, tail):
    prompt = random_prompt(length)
    with api.counting() as rise:
        output = api.generate(prompt, placement="remote", **SEEDED)
    assert output == undisturbed(llm, prompt, **SEEDED)
    decode = rise["decode-0"]
    prefill = rise["prefill-0"]
    assert decode["kv_bytes_received"] == blocks * BLOCK_BYTES
    assert decode["kv_fetch_failures"] == 0
    assert decode["prompt_tokens_computed"] == tail
    assert prefill["prompt_tokens_computed"] == blocks * 16


def test_local_placement_leaves_prefill_alone(api, llm):
    prompt = random_prompt(200)
    with api.counting() as rise:
        assert api.generate(prompt, placement="local", **SEEDED) == undisturbed(llm, prompt, **SEEDED)
    assert rise["decode-0"]["prompt_tokens_computed"] == 200
    assert rise["prefill-0"]["prompt_tokens_computed"] == 0


@pytest.mark.parametrize(("placement", "prefill"), [("remote", "prefill-0"), ("local", None)])
def test_headers_name_the_nodes_and_the_request(api, placement, prefill):
    headers = api.post(prompt=random_prompt(40), placement=placement, headers={"x-request-id": "mine"}).headers
    assert headers.get("x-baton-prefill-node") == prefill
    assert headers["x-baton-decode-node"] == "decode-0"
    assert headers["x-request-id"] == "mine"


def test_concurrent_requests_of_mixed_placements_get_the_same_tokens(api, llm):
    prefix = random_prompt(100)
    prompts = [prefix[: 10 * index] + random_prompt(150) for index in range(20)]
    with ThreadPoolExecutor(20) as pool:
        outputs = pool.map(
            lambda i: api.generate(prompts[i], placement=("remote", "local")[i % 2], **SEEDED), range(20)
        )
    assert list(outputs) == [undisturbed(llm, prompt, **SEEDED) for prompt in prompts]


def test_the_choices_of_a_request_share_one_prefill_and_one_transfer(api, llm):
    prompt = random_prompt(200)
    with api.counting() as rise:
        output = api.generate(prompt, placement="remote", n=4, **SEEDED)
    assert output == undisturbed(llm, prompt, n=4, **SEEDED)
    assert rise["prefill-0"]["prompt_tokens_computed"] == 192
    assert rise["decode-0"]["kv_bytes_received"] == 12 * BLOCK_BYTES


def test_a_completion_can_end_at_its_first_token(api):
    short = api.complete(random_prompt(50), placement="remote", max_tokens=1, ignore_eos=True)
    assert short["usage"]["completion_tokens"] == 1
    assert short["choices"][0]["finish_reason"] == "length"
    (empty,) = api.complete(random_prompt(50), placement="remote", logit_bias={END_TOKEN: 100})["choices"]
    assert empty["text"] == ""
    assert empty["finish_reason"] == "stop"


def test_prompt_logprobs_run_whole_on_decode(api):
    prompt = random_prompt(100)
    with api.counting() as rise:
        first, second = (api.complete(prompt, placement="remote", prompt_logprobs=1)["choices"][0] for _ in range(2))
    assert first["prompt_logprobs"] == second["prompt_logprobs"]
    assert all(str(token) in entry for token, entry in zip(prompt[1:], first["prompt_logprobs"][1:], strict=True))
    assert rise["decode-0"]["prompt_tokens_computed"] == 200
    assert rise["prefill-0"]["prompt_tokens_computed"] == 0


def test_cached_tokens_are_those_that_no_node_computed(api):
    prompt = random_prompt(200)
    usages = [api.complete(prompt, placement="remote", cache_salt=salt)["usage"] for salt in "ABA"]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 192]
