import pytest

from baton import LLM
from common_engine.kernels.cpu.variants import native_variants
from tests.support.models import edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, generate, in_transformers, largest_logit_error, scored

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "plain": {},
    "tied and sharded": {"tie_word_embeddings": True, "shard_size": "100KB"},
    "biased": {"attention_bias": True, "mlp_bias": True},
    "odd heads": {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 22},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
    "llama3": {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 5e5}},
    "yarn": {"rope_scaling": YARN, "max_position_embeddings": 256},
    "yarn, tuned": {
        "rope_scaling": YARN
        | {"beta_fast": 8, "beta_slow": 2, "mscale": 0.7, "mscale_all_dim": 1.0, "truncate": False},
        "max_position_embeddings": 256,
    },
}


def errors_against_transformers(llm, folder, prompt, max_tokens):
    return errors_against(in_transformers(folder), generate(llm, prompt, **scored(max_tokens, top=0)))


@pytest.mark.parametrize("name", MODELS)
def test_a_tiny_model_matches_transformers_in_fp32(name, tmp_path):
    save_tiny_model(tmp_path, dtype="float32", **MODELS[name])
    assert ("shard_size" in MODELS[name]) == (tmp_path / "model.safetensors.index.json").exists()
    for kernels in ("reference", *native_variants()):
        llm = LLM(tmp_path, kernels=kernels, kv_cache_size="1MiB", max_num_batched_tokens=50)
        assert largest_logit_error(in_transformers(tmp_path), llm, random_prompt(170, 0), 20) < 1e-4, kernels


def test_the_older_spelling_of_rope_scaling_is_read(tmp_path):
    save_tiny_model(tmp_path, dtype="float32")
    edit_json(
        tmp_path / "config.json", rope_parameters=None, rope_theta=5e4, rope_scaling={"type": "linear", "factor": 2}
    )
    llm = LLM(tmp_path, kv_cache_size="1MiB")
    assert errors_against_transformers(llm, tmp_path, random_prompt(100, 0), 4).max() < 1e-4


@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 0.03), ("float16", 0.004), ("float32", 1e-5)])
def test_dtype_sets_the_precision(tiny_model, dtype, bound):
    llm = LLM(tiny_model, dtype=dtype, kv_cache_size="1MiB")
    assert errors_against_transformers(llm, tiny_model, random_prompt(100, 0), 20).mean() < bound


def test_the_real_model_matches_transformers(real_model):
    prompt = (
        "In a relay race, four runners each cover one leg of the course, and pass a baton from hand to hand "
        "inside a marked zone. A team with slower runners often wins, because it loses less time at each exchange. "
    ) * 2 + "The most important skill is"
    errors = errors_against_transformers(LLM(real_model, kv_cache_size="32MiB"), real_model, prompt, 48)
    print(f"mean error {errors.mean():.4f}, largest {errors.max():.4f}")
    assert errors.mean() < 0.06
