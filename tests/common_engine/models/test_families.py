import json
import re
import shutil

import pytest

from baton import LLM, SamplingParams
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.kernels.selection import native_variants
from common_engine.loading import model_config as catalog
from common_engine.models import families
from common_engine.support.errors import StartupError
from tests.support.models import FAMILIES, edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, exact, generate, in_transformers, largest_logit_error, scored


def config_of(folder):
    return catalog.read_config(Checkpoint.open(ModelSettings(model=str(folder))))


def assert_matches_transformers(folder, kernels=()):
    model = in_transformers(folder)
    assert not config_of(folder).hosted
    for name in kernels or ("reference", *native_variants()):
        llm = LLM(folder, kernels=name, kv_cache_size="2MiB", max_num_batched_tokens=50)
        assert largest_logit_error(model, llm, random_prompt(280, 0), 20) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers_in_fp32_far_past_its_window(family_model, family):
    assert_matches_transformers(family_model(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Qwen2", {"use_sliding_window": False}),
        ("Qwen3", {"attention_bias": True, "head_dim": 22}),
        ("Mistral", {"sliding_window": None}),
        (
            "Qwen3Moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        ),
    ],
)
def test_a_family_s_options_match_too(tmp_path, family, changes):
    assert_matches_transformers(save_tiny_model(tmp_path, dtype="float32", **FAMILIES[family] | changes), ["auto"])


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_is_as_transformers_has_it(tmp_path, family):
    import transformers

    given = {"hidden_size": 256, "intermediate_size": 8, "num_attention_heads": 32, "num_hidden_layers": 30}
    given |= {"vocab_size": 9, "use_sliding_window": True, "architectures": [f"{family}ForCausalLM"]}
    config = getattr(transformers, f"{family}Config")(**given)
    config.save_pretrained(tmp_path)
    whole = config_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": config.model_type}))
    assert config_of(tmp_path) == whole


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mixtral", {"tensor_parallel_size": 2}),
        ("Qwen3Moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("Qwen2", {"pipeline_parallel_size": 2}),
    ],
)
def test_a_split_model_matches_transformers(family_model, family, settings):
    """By its logprobs, since its logits stay in the workers."""
    llm = LLM(family_model(family), kv_cache_size="2MiB", max_num_batched_tokens=50, **settings)
    result = generate(llm, random_prompt(280, 0), **scored(20))
    assert errors_against(in_transformers(family_model(family)), result).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("Qwen3Moe", {"tensor_parallel_size": 4, "enable_expert_parallel": True}, "10 experts. Choose one of: 1, 2."),
        ("Mistral", {"enable_expert_parallel": True}, "is for a native model with experts"),
    ],
)
def test_experts_that_cannot_be_shared_out_are_refused(family_model, family, settings, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(family_model(family), **settings)


def test_blocks_behind_the_window_serve_other_sequences(family_model, tmp_path):
    prompts, params = [random_prompt(20) for _ in range(4)], SamplingParams(**scored(280))
    preemptions = {}
    for family in ("Mistral", "Qwen3"):  # the second has a layer with no window
        llm = LLM(family_model(family), kv_cache_size="2MiB")
        tight = LLM(family_model(family), kv_cache_size=20 * llm._engine.memory.block_bytes)
        assert list(map(exact, tight.generate(prompts, params, use_tqdm=False))) == list(
            map(exact, llm.generate(prompts, params, use_tqdm=False))
        )
        preemptions[family] = tight._engine.stats().num_preemptions
    assert preemptions["Mistral"] == 0 < preemptions["Qwen3"]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("Mixtral", {"num_experts_per_tok": 9}, "more than its 4 experts"),
        ("Mixtral", {"sliding_window": "wide"}, "sliding_window.*'wide'"),
        ("Qwen3", {"layer_types": ["full_attention"]}, "num_hidden_layers.*layer.types"),
        ("Qwen3", {"layer_types": ["linear_attention"] * 2}, "layers of the kind linear_attention"),
        ("Qwen2", {"num_hidden_layers": 10**9, "layer_types": None}, "the limit is 4096"),
    ],
)
def test_a_wrong_config_is_refused_with_its_fault(family_model, tmp_path, family, changes, reason):
    edit_json(shutil.copytree(family_model(family), tmp_path / "model") / "config.json", **changes)
    with pytest.raises(StartupError, match=reason):
        config_of(tmp_path / "model")


def test_a_config_of_other_weights_is_refused(family_model, tmp_path):
    edit_json(shutil.copytree(family_model("Mixtral"), tmp_path / "model") / "config.json", num_local_experts=2)
    with pytest.raises(StartupError, match=r"config\.json implies"):
        LLM(tmp_path / "model", kv_cache_size="1MiB")


def test_the_manual_s_one_file_adds_a_family(tmp_path, monkeypatch, pytestconfig, request):
    [source] = re.findall(
        r"```python\n(\"\"\".*?)```", (pytestconfig.rootpath / "docs/models.md").read_text(), re.DOTALL
    )
    (tmp_path / "added.py").write_text(source)
    model = save_tiny_model(tmp_path / "model", family="SeedOss", dtype="float32", head_dim=16, attention_out_bias=True)
    assert config_of(model).hosted
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path)])
    catalog.native_families.cache_clear()
    request.addfinalizer(catalog.native_families.cache_clear)
    assert_matches_transformers(model, ["auto"])
