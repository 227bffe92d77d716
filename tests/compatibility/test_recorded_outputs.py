"""Tokens and logprobs are bit-identical to those of the previous release."""

import pytest

from tests.compatibility import cases


def parameter(name):
    case = cases.CASES[name]
    is_slow = case.config is None or case.checkpoint_format or case.runs_torch
    return pytest.param(name, marks=[pytest.mark.exhaustive] if is_slow else [])


@pytest.mark.parametrize(
    "name", [parameter(name) for name, case in cases.CASES.items() if not case.has_changed_backend]
)
def test_tokens_and_logprobs_are_the_recorded_ones(recording, save_model, name):
    if cases.CASES[name].runs_torch and cases.torch_digest() != recording["torch_digest"]:
        pytest.skip("This model runs partly in torch, which rounds differently here than where it was recorded.")
    assert cases.run(save_model(name)) == recording[name]["outputs"]


@pytest.mark.parametrize("name", [name for name, case in cases.CASES.items() if case.has_changed_backend])
def test_a_model_that_has_become_native_gives_the_recorded_tokens(recording, save_model, name):
    outputs = cases.run(save_model(name))
    for kind in ("greedy", "sampled"):
        recorded = [
            [tokens, pytest.approx(logprobs, abs=1e-4)] for tokens, logprobs in recording[name]["outputs"][kind]
        ]
        assert outputs[kind] == recorded
