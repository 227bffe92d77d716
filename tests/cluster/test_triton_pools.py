import pytest

from baton import LLM
from tests.support.cluster import baton_up
from tests.support.models import BLOCK_BYTES, random_prompt
from tests.support.results import undisturbed


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_tiny_model_generates_through_the_triton_kernels_across_both_pools(tiny_model, tmp_path, deterministic):
    engine = {"dtype": "float16", "max_model_len": 48, "kv_cache_size": "1MiB"}
    triton = engine | {"kernels": "triton", "deterministic": deterministic}
    prompt, params = random_prompt(37), {"seed": 3, "max_tokens": 3, "ignore_eos": True}
    with baton_up(tmp_path, tiny_model, **triton) as (_, api), api.counting() as rise:
        [(tokens, logprobs)] = answer = api.answer(prompt, placement="remote", **params)
    assert (rise["decode-0"]["kv_bytes_received"], rise["decode-0"]["prompt_tokens_computed"]) == (2 * BLOCK_BYTES, 5)
    [(native_tokens, native_logprobs)] = undisturbed(LLM(tiny_model, **engine), prompt, **params)
    assert (tokens, logprobs) == (native_tokens, pytest.approx(native_logprobs, abs=0.02))
    if deterministic:
        assert answer == undisturbed(LLM(tiny_model, **triton), prompt, **params)
