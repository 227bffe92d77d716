"""When a client disconnects or stops reading, the nodes stop working for it."""

import contextlib

import pytest

from tests.support.cluster import wait_until
from tests.support.models import random_prompt

# Such requests run far longer than the nodes are given to become idle, so only an abort can end them in time.
ENDLESS = {"max_tokens": 30000, "ignore_eos": True, "n": 4}
HUGE_PROMPT = 32000


def counter(api, node, name):
    return api.nodes()[node][name]


@pytest.mark.parametrize("stream", [True, False])
def test_leaving_during_decode(api, stream):
    with api.open_raw(prompt=random_prompt(100), placement="remote", stream=stream, **ENDLESS):
        wait_until(lambda: counter(api, "decode-0", "running") == 4)
    api.wait_until_idle()


@pytest.mark.parametrize("stream", [True, False])
def test_leaving_while_queued(api, stream):
    with api.open_raw(prompt=[5], **ENDLESS | {"n": 16}):
        wait_until(lambda: counter(api, "decode-0", "running") == 16)
        with api.open_raw(prompt=random_prompt(100), placement="remote", stream=stream):
            wait_until(lambda: counter(api, "decode-0", "waiting") == 1)
        wait_until(lambda: counter(api, "decode-0", "waiting") == 0, 3)
        assert counter(api, "decode-0", "running") == 16


@pytest.mark.parametrize("stream", [True, False])
def test_leaving_during_a_kv_transfer_that_overlaps_prefill(api, stream):
    received = counter(api, "decode-0", "kv_bytes_received")
    with api.counting() as rise:
        with api.open_raw(prompt=random_prompt(HUGE_PROMPT), placement="remote", stream=stream):
            wait_until(lambda: counter(api, "decode-0", "kv_bytes_received") > received)
        api.wait_until_idle()
    assert rise["prefill-0"]["prompt_tokens_computed"] < HUGE_PROMPT - 16
    assert rise["decode-0"]["kv_fetch_failures"] == 0


def test_a_client_that_stops_reading_is_cut_off_and_holds_up_nobody(api):
    stalled = api.open_raw(prompt=[5], stream=True, logprobs=20, receive_buffer=1024, **ENDLESS | {"n": 8})
    with contextlib.closing(stalled):
        wait_until(lambda: counter(api, "decode-0", "running") == 8)
        assert api.complete([6], max_tokens=50, ignore_eos=True)["usage"]["completion_tokens"] == 50
        assert counter(api, "decode-0", "running") == 8
        api.wait_until_idle(30)


def test_a_stop_string_ends_its_choice_on_the_node_too(api):
    body = {"n": 2, "seed": 1, "max_tokens": 2000, "ignore_eos": True, "return_token_ids": True}
    first, second = api.complete([5], **body)["choices"]
    parts = [first["text"][start : start + 8] for start in range(20, 200)]
    stop = next(part for part in parts if part not in second["text"])
    reply = api.complete([5], stop=stop, **body)
    stopped, finished = reply["choices"]
    assert stopped["text"] == first["text"].partition(stop)[0]
    assert stopped["finish_reason"] == "stop"
    assert finished == second
    assert reply["usage"]["completion_tokens"] == len(stopped["token_ids"]) + 2000 < 2200
    api.complete([5], stop=stop, **body | {"n": 1, "max_tokens": 30000})
    api.wait_until_idle(1)
