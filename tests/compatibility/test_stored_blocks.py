"""A node reads the KV blocks that the previous release left in a store."""

import shutil

import pytest

from tests.compatibility import cases
from tests.support.cluster import Cluster


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", cases.STORED_CASES)
def test_a_node_reads_the_blocks_that_the_previous_release_stored(recording, save_model, tmp_path, name):
    saved = save_model(name)
    store = shutil.copytree(cases.STORED_BLOCKS / name, tmp_path / "store")
    with Cluster(tmp_path, saved.model) as cluster:
        cluster.start("decode", "decode", store=store.as_uri(), **saved.settings)
        api = cluster.router()
        api.wait_for_nodes("decode")
        with api.counting() as rise:
            choices = api.generate(cases.PROMPT, **cases.GREEDY)

    # A node that could not read the blocks would compute them again and give the same tokens.
    assert rise["decode"]["prompt_tokens_computed"] == len(cases.PROMPT) - 16 * cases.NUM_PROMPT_BLOCKS
    assert rise["decode"]["blocks_from_store"] == cases.NUM_PROMPT_BLOCKS
    assert rise["decode"]["kv_fetch_failures"] == 0
    assert cases.as_lists(choices) == recording[name]["outputs"]["greedy"]
