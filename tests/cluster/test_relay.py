"""The router relays plain text tokens on a fast path, whose chunks must equal those of the general path."""

import contextlib
import http.client
import json
import resource

import pytest

from router.http.request_io import STALLED_CLIENT_SECONDS
from tests.support.cluster import Cluster, wait_until

# Many choices make a large reply in few steps, so it is complete long before the router gives up on a stalled client.
LONG = {"max_tokens": 375, "ignore_eos": True, "seed": 1, "n": 8}
PROMPTS = {
    "/v1/completions": {"prompt": [[5], [6]]},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


def choices_of(chunks):
    """Returns each choice's chunks in order, without the values that differ between two responses."""
    choices = [(choice, sorted(chunk)) for chunk in chunks for choice in chunk["choices"]]
    return sorted(choices, key=lambda pair: pair[0]["index"])


@pytest.mark.parametrize("path", PROMPTS)
def test_a_client_that_falls_behind_gets_the_same_chunks(api, path):
    body = LONG | PROMPTS[path] | {"stream_options": {"include_usage": True}}
    # Asking for token ids keeps every chunk off the fast path.
    *expected, usage, _ = api.events(path, return_token_ids=True, **body)
    for chunk in expected:
        for holder in (chunk, *chunk["choices"]):
            holder.pop("token_ids", None)
            holder.pop("prompt_token_ids", None)

    num_computed = api.nodes()["decode-0"]["prompt_tokens_computed"]
    with api.open_raw(path, receive_buffer=1 << 16, stream=True, **body) as connection:
        wait_until(lambda: api.nodes()["decode-0"]["prompt_tokens_computed"] > num_computed)
        api.wait_until_idle(STALLED_CLIENT_SECONDS)
        with contextlib.closing(http.client.HTTPResponse(connection)) as response:
            response.begin()
            data = response.read()
    assert len(data) > 400_000, "it must overflow the buffers"
    *chunks, late_usage = (json.loads(line[6:]) for line in data.splitlines() if line.startswith(b"data: {"))
    assert choices_of(chunks) == choices_of(expected)
    assert late_usage["usage"]["completion_tokens"] == usage["usage"]["completion_tokens"]


def test_a_router_holds_more_connections_than_the_usual_limit_on_descriptors(tiny_model, tmp_path):
    with Cluster(tmp_path, tiny_model) as cluster:
        api = cluster.router(prefix=["sh", "-c", 'ulimit -Sn 64; exec "$@"', "sh"])
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 200
        for _ in range(100):
            cluster.enter_context(api.open_raw(prompt=[5]))
        assert api.http.get("/livez", timeout=5).is_success
