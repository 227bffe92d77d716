"""Beam search through a router gives the same beams as `LLM.beam_search`."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from baton import BeamSearchParams
from tests.support.cluster import wait_until
from tests.support.models import random_prompt

BEAMS = {"use_beam_search": True, "n": 3, "length_penalty": 0.5, "return_token_ids": True}


def expected(llm, prompts, max_tokens):
    results = llm.beam_search(prompts, BeamSearchParams(beam_width=3, max_tokens=max_tokens, length_penalty=0.5))
    return [
        beam.tokens[len(prompt) :] for prompt, result in zip(prompts, results, strict=True) for beam in result.sequences
    ]


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_completions_have_the_beams_of_llm(api, llm, placement):
    prompts = [random_prompt(100), random_prompt(5)]
    reply = api.complete(prompts, max_tokens=20, logprobs=2, placement=placement, **BEAMS)
    beams = expected(llm, prompts, 20)
    assert [choice["token_ids"] for choice in reply["choices"]] == beams
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in reply["choices"]] == list(map(len, beams))
    assert reply["usage"]["prompt_tokens"] == 105
    assert reply["usage"]["completion_tokens"] == sum(map(len, beams))


def test_chat_has_the_beams_of_llm(api, llm):
    reply = api.chat("Hello", max_tokens=5, **BEAMS)
    assert [choice["token_ids"] for choice in reply["choices"]] == expected(llm, [reply["prompt_token_ids"]], 5)


@pytest.mark.parametrize(
    "field",
    [
        {"stream": True},
        {"temperature": 0.7},
        {"stop": "a"},
        {"early_stopping": True},
        {"beam_width": 4},
        {"n": 20},
        {"length_penalty": 1e9},
        {"length_penalty": 2, "use_beam_search": False},
        {"response_format": {"type": "json_object"}},
    ],
    ids=str,
)
def test_a_field_that_conflicts_with_beam_search_is_refused_by_name(api, field):
    response = api.post(prompt="a", **BEAMS | field)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == next(iter(field))


def test_a_client_that_leaves_ends_its_search(api):
    def computed():
        return api.nodes()["decode-0"]["prompt_tokens_computed"]

    before = computed()
    with api.open_raw(prompt="a", max_tokens=30_000, ignore_eos=True, **BEAMS):
        wait_until(lambda: computed() > before + 100)
    api.wait_until_idle()
    before = computed()
    assert api.complete([5], max_tokens=50, ignore_eos=True)
    assert computed() < before + 50


def test_a_search_stays_on_one_node_and_outlives_it(cluster, llm):
    nodes = {name: cluster.start("decode", name, {"STEP_SECONDS": "0.03"}, faulty=True) for name in ("a", "b")}
    api = cluster.router()
    api.wait_for_nodes("a", "b")

    def busy_nodes():
        counts = {name: node["prompt_tokens_computed"] for name, node in api.nodes().items()}
        return {name: count for name, count in counts.items() if count}

    prompt = random_prompt(50)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(api.complete, prompt, max_tokens=60, **BEAMS)
        wait_until(lambda: sum(busy_nodes().values()) > 150)
        [busy_node] = busy_nodes()
        assert not reply.done()
        nodes[busy_node].kill()
    assert [choice["token_ids"] for choice in reply.result()["choices"]] == expected(llm, [prompt], 60)
    assert api.metric("baton_placements_total", plan="local") == 1
    assert api.metric("baton_ttft_prediction_error_ratio_count") == 1


def test_a_search_is_admitted_as_decode_work_and_preempts_no_prompt(cluster):
    cluster.start(
        "decode",
        "decode",
        {"STEP_SECONDS": "0.01", "FIXED_COSTS": "1"},
        faulty=True,
        max_num_seqs=3,
        max_num_batched_tokens=32,
    )
    api = cluster.router()
    api.wait_for_nodes("decode")
    strict_slo = {"prompt": [5], "headers": {"x-baton-slo-tpot-ms": "0.1"}}
    assert [api.post(max_tokens=count, **strict_slo, **BEAMS).status_code for count in (1, 9)] == [200, 429]
    with api.open_raw(prompt=[5], max_tokens=30_000, ignore_eos=True, **BEAMS):
        wait_until(lambda: api.nodes()["decode"]["prompt_tokens_computed"] > 50)
        assert api.complete(random_prompt(1000), max_tokens=1)
    assert api.nodes()["decode"]["preemptions"] == 0
