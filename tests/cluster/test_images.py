"""Images through a router and the three pools: what is encoded where, and what happens when a node dies."""

import base64
import sys
from urllib.parse import quote

import openai
import pytest

from baton import LLM, SamplingParams
from tests.support.cluster import Cluster, baton_up, run_baton, wait_until
from tests.support.image_server import image_server
from tests.support.results import chosen
from tests.support.vision import data_url, image_file, picture, user_message
from tests.support.workload import join_stream

CHAT = "/v1/chat/completions"
SEEDED = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
TOWER_LOADED = "Loaded the vision tower"
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("Qwen3VL")


@pytest.fixture(scope="module")
def expected(model):
    """A function that gives the output that a cluster must give."""
    llm = LLM(model, kv_cache_size="8MiB")
    return lambda messages, **params: chosen(
        llm.chat(messages, SamplingParams(**SEEDED | params, logprobs=0), use_tqdm=False)[0]
    )


@pytest.fixture(scope="module")
def three_pools(model, tmp_path_factory):
    settings = {"encode": 1, "allowed_media_domains": ["127.0.0.1"], "limit_mm_per_prompt": '{"image": 3}'}
    settings |= {"max_image_size": "100KiB", "max_image_pixels": 1_000_000, "served_model_name": "tiny"}
    with baton_up(tmp_path_factory.mktemp("images"), model, **settings) as (_, api):
        yield api


def question(seed):
    return [user_message(picture(64, 64, seed), "What is this?")]


def output_of(api, messages, **body):
    return join_stream(api.events(CHAT, messages=messages, logprobs=True, return_token_ids=True, **SEEDED | body))


def totals(rise, counter):
    return {name: counters[counter] for name, counters in rise.items() if counters[counter]}


@pytest.mark.parametrize("connector", ["tcp", pytest.param("nixl", marks=needs_linux), "store"])
def test_embeddings_cross_each_connector_and_decode_loads_no_tower(model, expected, tmp_path, connector):
    with Cluster(tmp_path, model) as cluster:
        cluster.node_settings = {"connector": connector} | (
            {"store": tmp_path.as_uri()} if connector == "store" else {}
        )
        for role in ("encode", "prefill", "decode"):
            cluster.start(role, role)
        api = cluster.router(placement="remote")
        api.wait_for_nodes("encode", "prefill", "decode")
        # The second prompt ends so soon after its image that the decode node computes some of the image's tokens.
        for messages in (question(1), [user_message("What is in this?", picture(64, 56, seed=2))]):
            with api.counting() as rise:
                assert output_of(api, messages) == expected(messages)
            assert totals(rise, "media_encoded") == {"encode": 1}
            assert rise["prefill"]["media_from_peer"] == 1
            assert rise["decode"]["blocks_from_prefill"] >= 4
            assert not totals(rise, "media_fetch_failures")
        with api.counting() as rise:
            assert api.post(CHAT, messages=[user_message(image_file(picture(64, 64))[:-900])]).status_code == 400
        assert not totals(rise, "kv_fetch_failures")
        assert TOWER_LOADED in cluster.processes["encode"].log
        assert TOWER_LOADED not in cluster.processes["decode"].log


def test_without_an_encode_pool_the_node_that_computes_the_prompt_encodes(model, expected, tmp_path):
    with Cluster(tmp_path, model) as cluster:
        for role in ("prefill", "decode"):
            cluster.start(role, role)
        api = cluster.router()
        api.wait_for_nodes("prefill", "decode")
        for seed, (placement, encoder) in enumerate([("remote", "prefill"), ("local", "decode")]):
            assert TOWER_LOADED not in cluster.processes["decode"].log
            messages = [user_message("What is in this?", picture(64, 56, seed))]
            with api.counting() as rise:
                assert output_of(api, messages, placement=placement) == expected(messages)
            assert totals(rise, "media_encoded") == {encoder: 1}


@pytest.mark.parametrize("doomed", ["encode", "prefill", "decode"])
def test_killing_a_node_in_the_middle_of_its_work_changes_no_token(model, expected, tmp_path, doomed):
    with Cluster(tmp_path, model) as cluster:
        for role in ("encode", "prefill", "decode"):
            cluster.start(role, role, faulty=True, **{} if role == "encode" else {"max_num_batched_tokens": 32})
        api = cluster.router(placement="remote")
        api.wait_for_nodes("encode", "prefill", "decode")
        messages = question(1)
        # The prefill node stops within the image, and the decode node after some output.
        fault = {"encode": "hold_encoder", "prefill": "hold_at_32", "decode": "hold_at_100"}[doomed]
        cluster.switch(doomed, fault).touch()
        body = SEEDED | {"max_tokens": 60, "logprobs": True, "return_token_ids": True}
        with api.stream(CHAT, messages=messages, **body) as response:
            wait_until(cluster.switch(doomed, "held").exists)
            cluster.processes[doomed].kill()
            if doomed == "decode":
                cluster.start("decode", "spare")
            assert join_stream(list(response.events)) == expected(messages, max_tokens=60)
        api.wait_until_idle()


def test_two_pictures_of_one_size_share_no_block(three_pools, expected):
    first = picture(64, 64, seed=10)
    second = first.copy()
    second.putpixel((63, 63), (1, 2, 3))
    for image, is_cached in ((first, False), (second, False), (first, True)):
        messages = [user_message(image, "What is this?")]
        usage = three_pools.chat(messages, **SEEDED)["usage"]
        assert (usage["prompt_tokens_details"]["cached_tokens"] > 0) == is_cached
        assert output_of(three_pools, messages) == expected(messages)


def test_a_picture_is_encoded_once_for_later_turns_and_for_other_prompts(three_pools, expected):
    image = picture(64, 48, seed=11)
    first_turn = [user_message(image, "What is this?")]
    second_turn = [*first_turn, {"role": "assistant", "content": "A flag."}, user_message("Whose?")]
    other_prompt = [user_message("Here is a picture, twice:", image, image)]
    with three_pools.counting() as rise:
        for messages in (first_turn, second_turn, other_prompt):
            assert output_of(three_pools, messages) == expected(messages)
    assert sum(totals(rise, "media_encoded").values()) == 1
    with three_pools.counting() as rise:
        three_pools.chat(first_turn, cache_salt="another tenant", **SEEDED)
    assert sum(totals(rise, "media_encoded").values()) == 1


def test_the_openai_package_sends_images_to_chat_and_to_responses(three_pools):
    image = picture(40, 40, seed=12)
    parts = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": "What is this?"}]
    with openai.OpenAI(base_url=f"{three_pools.url}/v1", api_key="none", max_retries=0) as client:
        chat = client.chat.completions.create(
            model="tiny", messages=[user_message(image, "What is this?")], temperature=0, max_tokens=16
        )
        response = client.responses.create(
            model="tiny", input=[{"role": "user", "content": parts}], temperature=0, max_output_tokens=16
        )
    assert response.usage.input_tokens == chat.usage.prompt_tokens > 25
    assert response.output_text == chat.choices[0].message.content
    tokenized = three_pools.post("/tokenize", messages=[user_message(image, "What is this?")])
    assert tokenized.json()["count"] == chat.usage.prompt_tokens


def test_base64_may_be_in_lines_percent_encoded_or_in_the_alphabet_for_urls(three_pools, expected):
    file = image_file(picture(32, 32, seed=16))
    for text in (
        base64.encodebytes(file).decode(),
        base64.urlsafe_b64encode(file).decode(),
        quote(base64.b64encode(file)),
    ):
        assert output_of(three_pools, with_url(f"data:image/png;base64,{text}")) == expected([user_message(file)])


def with_url(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def test_a_url_is_fetched_only_from_an_allowed_host_even_after_a_redirect(three_pools, expected):
    image = picture(32, 32, seed=13)
    with image_server(image_file(image)) as server:
        assert output_of(three_pools, with_url(server.redirect_to(server.url))) == expected([user_message(image)])
        other_name = server.url.replace("127.0.0.1", "localhost")
        for url, num_requests in ((other_name, 0), (server.redirect_to(other_name), 1)):
            server.paths.clear()
            refusal = three_pools.post(CHAT, messages=with_url(url))
            assert refusal.status_code == 400
            assert "--allowed-media-domains" in refusal.text
            assert len(server.paths) == num_requests


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user_message(*[picture(8, 8)] * 4)], "4 images, and the limit is 3"),
        ([user_message(image_file(picture(300, 300), "BMP"))], "--max-image-size"),
        ([user_message(image_file(picture(1001, 1000).convert("1", dither=0)))], "--max-image-pixels"),
        ([user_message(picture(900, 2))], "cannot take an image of 900 x 2"),
        ([user_message(b"%PDF-1.7")], "none of the formats"),
        ([user_message(image_file(picture(64, 64, seed=14))[:-900])], "damaged"),
        ([user_message(picture(8, 8), "<|image_pad|>")], "Remove that token"),
        (with_url("data:image/png;base64,b'AAAA'"), "not valid base64"),
        (with_url(base64.b64encode(b"an image").decode()), "must start with data:"),
        (with_url("file:///picture.png"), "must start with data:"),
    ],
)
def test_a_bad_image_gets_400_with_the_cause(three_pools, messages, cause):
    refusal = three_pools.post(CHAT, messages=messages)
    assert refusal.status_code == 400
    assert cause in refusal.json()["error"]["message"]
    three_pools.wait_until_idle()


def test_choices_share_one_transfer_of_their_image(three_pools, expected):
    messages = [user_message("What is in this?", picture(64, 56, seed=15))]
    with three_pools.counting() as rise:
        assert output_of(three_pools, messages, n=8, placement="local") == expected(messages, n=8)
    assert totals(rise, "media_from_peer") == {"decode-0": 1}


@pytest.mark.parametrize(("name", "value"), [("mm_processor_kwargs", {"max_pixels": 1024}), ("use_beam_search", True)])
def test_some_fields_are_refused_only_beside_images(three_pools, name, value):
    options = {name: value, "max_tokens": 1}
    assert three_pools.post(CHAT, messages=question(1), **options).json()["error"]["param"] == name
    assert three_pools.post(CHAT, messages=[user_message("Only text.")], **options).status_code == 200


def test_an_encode_pool_is_refused_for_a_model_without_images(tiny_model):
    result = run_baton("up", tiny_model, "--encode", 1, "--port", 0)
    assert result.returncode != 0
    assert "An encode node is for images" in result.stderr
