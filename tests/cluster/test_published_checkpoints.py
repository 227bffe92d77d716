"""The published weight formats, and the draft heads inside checkpoints, across both pools."""

import pytest
import torch

from baton import LLM
from tests.support.cluster import Cluster
from tests.support.models import FAMILIES, random_prompt, save_tiny_model
from tests.support.mtp import add_mtp_layer
from tests.support.published_formats import PUBLISHED, save_as_published
from tests.support.results import undisturbed
from tests.support.workload import join_stream

GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}


def through_both_pools(folder, model, prompt, **settings):
    """Returns the tokens, their logprobs and the decode node's status."""
    with Cluster(folder, model) as cluster:
        cluster.node_settings = settings
        cluster.start("prefill", "prefill")
        cluster.start("decode", "decode", {"ALWAYS_DRAFT": ""}, faulty=True)
        api = cluster.router()
        api.wait_for_nodes("prefill", "decode")
        with api.stream(prompt=prompt, placement="remote", return_token_ids=True, logprobs=0, **GREEDY) as response:
            [(tokens, logprobs)] = join_stream(list(response.events))
        api.wait_until_idle()
        node = api.nodes()["decode"]
    assert node["blocks_from_prefill"] > 0
    return tokens, logprobs, node


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_format_matches_its_dequantised_weights(tmp_path, name):
    model, dequantized = save_as_published(tmp_path, name)
    prompt = random_prompt(55, seed=0)
    tokens, logprobs, _ = through_both_pools(tmp_path, model, prompt)
    with torch.no_grad():
        logits = dequantized(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert logprobs == pytest.approx(logits.log_softmax(-1)[range(len(tokens)), tokens].tolist(), abs=2e-3)


def test_multi_token_prediction_drafts_over_a_recurrent_state_that_was_handed_off(tmp_path):
    model = save_tiny_model(tmp_path / "model", **FAMILIES["Qwen3_5MoeText"])
    prompt = random_prompt(18, seed=0)
    [expected] = undisturbed(LLM(model, kv_cache_size="4MiB"), prompt, **GREEDY)
    add_mtp_layer(model, "Qwen3_5MoeText", prompt + expected[0], tmp_path / "layer")
    tokens, logprobs, node = through_both_pools(tmp_path, model, prompt, speculative="mtp", num_speculative_tokens=2)
    assert (tokens, logprobs) == expected
    assert node["draft_tokens_accepted"] > 0.7 * node["draft_tokens"]
