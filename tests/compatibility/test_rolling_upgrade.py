"""Routers and nodes of the previous release and of the working tree serve requests together."""

import os
import signal
import subprocess
import sys

import pytest

from baton import LLM
from tests.compatibility import cases, release
from tests.support.cluster import Cluster, wait_until
from tests.support.models import random_prompt
from tests.support.results import undisturbed
from tests.support.workload import join_stream

pytestmark = pytest.mark.exhaustive

SHORT = {"seed": 3, "max_tokens": 20, "ignore_eos": True}
# The first node must still be decoding when the test stops it.
LONG = SHORT | {"max_tokens": 4000}
SETTINGS = {"max_model_len": 8192, "max_num_seqs": 4, "kv_cache_size": "16MiB"}


@pytest.fixture(scope="module")
def old():
    """The environment of a process that runs the previous release."""
    if not release.is_in_history():
        pytest.skip("The previous release is not in this clone's history. Run: git fetch --unshallow")
    folder = release.install()
    variables = release.environment(folder)
    command = [sys.executable, "-c", "import baton; print(baton.__file__)"]
    assert subprocess.check_output(command, env=os.environ | variables, text=True).startswith(str(folder))
    return variables


def wait_for_exactly(routers, *names):
    for api in routers:
        wait_until(lambda api=api: api.ready_nodes() == set(names), what=f"only {names} being ready")


def check_hand_off(routers, llm, *, prefill, decode, kv_moves):
    wait_for_exactly(routers, prefill, decode)
    for api in routers:
        prompt = random_prompt(200)
        with api.counting() as rise:
            assert api.generate(prompt, placement="remote", **SHORT) == undisturbed(llm, prompt, **SHORT)
        # The tokens are the same whether the decode node fetched the blocks or computed them again.
        if kv_moves:
            assert rise[prefill]["prompt_tokens_computed"] == 192
            assert rise[decode]["prompt_tokens_computed"] == 8
            assert rise[decode]["blocks_from_prefill"] == 12
            assert rise[decode]["kv_fetch_failures"] == 0
        else:
            assert rise[decode]["prompt_tokens_computed"] == 200
            assert rise[decode]["kv_bytes_received"] == 0


# The previous release has no KV cache groups, so it exchanges no KV for a model that mixes window and full layers.
@pytest.mark.parametrize(("name", "kv_moves"), [("Llama", True), ("Qwen3-interleaved", False)])
def test_each_release_hands_off_to_the_other_and_streams_move_from_old_to_new(tmp_path, old, name, kv_moves):
    model = cases.save(cases.CASES[name], tmp_path).model
    llm = LLM(model, **SETTINGS)
    with Cluster(tmp_path, model) as cluster:
        cluster.node_settings = SETTINGS
        old_decode = cluster.start("decode", "old-decode", old)
        new_prefill = cluster.start("prefill", "new-prefill")
        routers = [cluster.router("old-router", env=old), cluster.router("new-router")]
        check_hand_off(routers, llm, prefill="new-prefill", decode="old-decode", kv_moves=kv_moves)

        new_prefill.signal(signal.SIGTERM)
        cluster.start("prefill", "old-prefill", old)
        wait_for_exactly(routers, "old-prefill", "old-decode")
        prompt = random_prompt(200)
        body = {"prompt": prompt, "placement": "remote", "logprobs": 0, "return_token_ids": True, **LONG}
        with routers[0].stream(**body) as first, routers[1].stream(**body) as second:
            streams = [first.events, second.events]
            events = [[next(stream)] for stream in streams]
            old_decode.kill()
            cluster.start("decode", "new-decode")
            for received, stream in zip(events, streams, strict=True):
                received.extend(stream)
        expected = undisturbed(llm, prompt, **LONG)
        for api, received in zip(routers, events, strict=True):
            assert join_stream(received) == expected
            metrics = api.http.get("/metrics").text.splitlines()
            [failovers] = [line for line in metrics if line.startswith("baton_failovers_total") and '"loss"' in line]
            assert failovers.endswith(" 1.0")

        check_hand_off(routers, llm, prefill="old-prefill", decode="new-decode", kv_moves=kv_moves)
