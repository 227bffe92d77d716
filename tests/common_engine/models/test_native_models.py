"""The native models against transformers, and the ways to add one."""

import dataclasses
import json
import logging
import re
import shutil
import sys
from unittest import mock

import pytest

from baton import LLM, SamplingParams
from common_engine import models
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.kernels.cpu.variants import native_variants
from common_engine.loading.model_config import read_config
from common_engine.models import mixtral
from common_engine.models.registry import native_architectures
from common_engine.support.errors import StartupError
from tests.support.models import FAMILIES, TRANSFORMERS_FAMILIES, edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, exact, generate, in_transformers, largest_logit_error, scored
from tests.support.same_tokens import bytes_per_block_in_all_groups

needs_cpp_kernels = pytest.mark.skipif(not native_variants(), reason="only the C++ kernels capture steps on a CPU")

# This has an activation and a scale that run in plain torch.
GEMMA_FILE = """
import functools

from torch.nn import functional

from common_engine.layers.activation import GatedActivation
from common_engine.layers.layernorm import RMSNorm
from common_engine.models.llama import LlamaForCausalLM, LlamaMLP


class GemmaForCausalLM(LlamaForCausalLM):
    def build_mlp(self, ctx, prefix, layer_index):
        return LlamaMLP(ctx, prefix, activation=GatedActivation(functools.partial(functional.gelu, approximate="tanh")))

    def build_norm(self, ctx, prefix):
        return RMSNorm(ctx, prefix, ctx.config.hidden_size, weight_offset=1)

    def embed_input_ids(self, input_ids):
        embeddings = super().embed_input_ids(input_ids)
        return embeddings * embeddings.shape[1] ** 0.5
"""


@pytest.fixture
def add_model_file(tmp_path_factory, monkeypatch):
    """Returns a function that acts as if it saved a file in common_engine/models."""
    folder = tmp_path_factory.mktemp("models")
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder)])

    def add(model_type, source):
        (folder / f"{model_type}.py").write_text(source)
        native_architectures.cache_clear()

    yield add
    native_architectures.cache_clear()
    for path in folder.glob("*.py"):
        sys.modules.pop(f"{models.__name__}.{path.stem}", None)


def config_of(folder):
    return read_config(Checkpoint.open(ModelSettings(model=str(folder))))


def assert_matches_transformers(folder, kernels=()):
    model = in_transformers(folder)
    assert not config_of(folder).transformers_backend
    for name in kernels or ("reference", *native_variants()):
        llm = LLM(folder, kernels=name, kv_cache_size="2MiB", max_num_batched_tokens=50)
        assert largest_logit_error(model, llm, random_prompt(280, 0), 20) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_matches_transformers_in_fp32_far_past_its_sliding_window(family_model, family):
    assert_matches_transformers(family_model(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Qwen2", {"use_sliding_window": False}),
        ("Qwen3", {"attention_bias": True, "head_dim": 22}),
        ("Mistral", {"sliding_window": None}),
        (
            "DeepseekV3",
            {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
        ),
        ("Llama4Text", {"use_qk_norm": False, "num_experts_per_tok": 2, "attn_temperature_tuning": False}),
        ("MiniMaxM2", {"save_original_format": False}),
        ("DeepseekV4", {"save_original_format": False, "scoring_func": "sigmoid", "mlp_bias": True, "hc_mult": 1}),
        ("DeepseekV4", {"compress_ratios": [0, 0, 0]}),
        ("DeepseekV4", {"compress_ratios": [128, 4, 128], "compress_rate_hca": 128, "compress_rate_csa": 3}),
        ("Jamba", {"num_experts": 1, "mamba_proj_bias": True, "mamba_expand": 3}),
        ("NemotronH", {"moe_latent_size": 24, "use_bias": True, "mlp_bias": True, "time_step_limit": [0.01, 0.05]}),
        ("NemotronH", {"save_original_format": False, "use_conv_bias": False, "conv_kernel": 2, "head_dim": 16}),
        (
            "Qwen3Moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        ),
    ],
)
def test_a_model_with_other_options_matches_transformers(tmp_path, family, changes):
    assert_matches_transformers(save_tiny_model(tmp_path, dtype="float32", **FAMILIES[family] | changes), ["auto"])


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Mistral", "Mixtral", "Qwen3Moe", "GptOss", "Qwen3Next"])
def test_keys_that_a_config_leaves_out_get_transformers_defaults(tmp_path, family):
    import transformers

    given = {"hidden_size": 256, "intermediate_size": 8, "num_attention_heads": 32, "num_hidden_layers": 30}
    given |= {"vocab_size": 9, "use_sliding_window": True, "architectures": [f"{family}ForCausalLM"]}
    hf_config = getattr(transformers, f"{family}Config")(**given)
    hf_config.save_pretrained(tmp_path)
    from_complete_file = config_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": hf_config.model_type}))
    assert config_of(tmp_path) == from_complete_file


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "deepseek_v4", "qk_rope_head_dim": 130}, "must rotate one even number of values"),
        ({"model_type": "deepseek_v4", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "deepseek_v4", "hc_sinkhorn_iters": 0}, "hc_sinkhorn_iters is 0"),
        ({"model_type": "deepseek_v4", "hc_eps": 0.0}, "hc_eps is 0"),
        ({"model_type": "deepseek_v4", "num_key_value_heads": 2}, "has one KV head"),
        ({"model_type": "deepseek_v4", "o_groups": 7}, "no multiple of its o_groups"),
        ({"model_type": "deepseek_v4", "scoring_func": "tanh"}, "its scoring_func is tanh"),
        ({"model_type": "mamba", "hidden_size": 20}, "have 40 channels"),
        ({"model_type": "nemotron_h", "layers_block_type": ["mlp", "moe"]}, "neither attention nor recurrent layers"),
    ],
)
def test_a_config_whose_layers_cannot_run_is_refused_with_the_cause(tmp_path, changes, reason):
    (tmp_path / "config.json").write_text(json.dumps(changes))
    with pytest.raises(StartupError, match=reason):
        config_of(tmp_path)


def test_options_that_an_architecture_does_not_have_are_ignored(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "config.json", sliding_window=9, num_local_experts=4, num_experts_per_tok=2)
    config = dataclasses.replace(config_of(folder), hf_config={})
    assert config == dataclasses.replace(config_of(tiny_model), hf_config={})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Mixtral", {"tensor_parallel_size": 2}),
        ("Qwen3Moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("Qwen2", {"pipeline_parallel_size": 2}),
        ("GptOss", {"tensor_parallel_size": 2}),
        ("MiniMaxM2", {"tensor_parallel_size": 4}),
        ("Gemma4Text", {"tensor_parallel_size": 2}),
        ("DeepseekV32", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("DeepseekV4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("Qwen3Next", {"tensor_parallel_size": 2}),
        ("Jamba", {"tensor_parallel_size": 2}),
        ("Mamba2", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("NemotronH", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
    ],
)
@pytest.mark.usefixtures("forked_workers")
def test_a_parallel_model_matches_transformers(family_model, family, settings):
    """This compares logprobs, because the logits stay in the worker processes."""
    llm = LLM(family_model(family), kv_cache_size="4MiB", max_num_batched_tokens=50, **settings)
    result = generate(llm, random_prompt(280, 0), **scored(20))
    assert errors_against(in_transformers(family_model(family)), result).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("Qwen3Next", {"tensor_parallel_size": 4}, "2 groups of recurrent heads. Choose one of: 1, 2."),
        ("DeepseekV4", {"tensor_parallel_size": 4}, "2 groups of attention heads. Choose one of: 1, 2."),
        ("GlmMoeDsa", {"pipeline_parallel_size": 2}, "must share a stage. Choose one of: 1."),
        ("Gemma4Text-shared_kv", {"pipeline_parallel_size": 2}, "must share a stage. Choose one of: 1."),
        ("Qwen3Moe", {"tensor_parallel_size": 4, "enable_expert_parallel": True}, "10 experts. Choose one of: 1, 2."),
        ("Mistral", {"enable_expert_parallel": True}, "is for a native model with experts"),
    ],
)
def test_parallelism_that_does_not_fit_the_model_is_refused(family_model, family, settings, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(family_model(family), **settings)


def test_blocks_behind_the_window_serve_other_sequences(family_model, tmp_path):
    prompts = [random_prompt(20) for _ in range(4)]
    params = SamplingParams(**scored(280))
    preemptions = {}
    for family in ("Mistral", "Qwen3"):  # Qwen3 has a layer with no window.
        llm = LLM(family_model(family), kv_cache_size="2MiB")
        tight = LLM(family_model(family), kv_cache_size=20 * bytes_per_block_in_all_groups(llm))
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
        ("DeepseekV3", {"kv_lora_rank": 1024}, "kv_lora_rank is 1024"),
        ("DeepseekV3", {"n_group": 3}, "n_group and topk_group do not suit its 8 experts"),
        ("Gemma3Text", {"use_bidirectional_attention": True}, "an encoder"),
        (
            "Qwen3_5Text",
            {"linear_key_head_dim": 24, "quantization_config": {"quant_method": "hqq"}},
            "is 24.*Also.*hqq",
        ),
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


def test_the_example_file_in_the_manual_adds_a_model(tmp_path, pytestconfig, add_model_file):
    manual = (pytestconfig.rootpath / "docs/models.md").read_text()
    [source] = re.findall(r"```python\n(\"\"\".*?)```", manual, re.DOTALL)
    save_tiny_model(tmp_path, family="SeedOss", dtype="float32", head_dim=16, attention_out_bias=True)
    assert config_of(tmp_path).transformers_backend
    add_model_file("seed_oss", source)
    assert_matches_transformers(tmp_path, ["auto"])


@needs_cpp_kernels
def test_a_model_with_plain_torch_operations_runs_eagerly_and_matches_transformers(tmp_path, add_model_file, caplog):
    caplog.set_level(logging.INFO, "baton.engine")
    add_model_file("gemma", GEMMA_FILE)
    assert_matches_transformers(save_tiny_model(tmp_path, dtype="float32", **TRANSFORMERS_FAMILIES["Gemma"]), ["auto"])
    assert caplog.text.count("cannot be captured for replay, as it calls torch.Tensor.mul") == 1


def test_every_option_of_an_added_model_is_in_its_fingerprint(tmp_path, add_model_file):
    add_model_file("gemma", GEMMA_FILE)
    save_tiny_model(tmp_path, **TRANSFORMERS_FAMILIES["Gemma"])
    before = LLM(tmp_path, kv_cache_size="1MiB")._engine.fingerprint
    edit_json(tmp_path / "config.json", rms_norm_eps=0.5)
    assert LLM(tmp_path, kv_cache_size="1MiB")._engine.fingerprint != before


def test_experts_with_a_routing_that_the_kernel_lacks_match_transformers(family_model, monkeypatch):
    num_rows = []

    def route(router_logits):
        num_rows.append(len(router_logits))
        logits, ids = router_logits.topk(2)
        return logits.softmax(dim=-1), ids

    monkeypatch.setattr(mixtral.MixtralForCausalLM, "build_routing", lambda *_: route)
    assert_matches_transformers(family_model("Mixtral"), ["auto"])
    assert num_rows


@needs_cpp_kernels
@pytest.mark.parametrize("family", FAMILIES)
def test_decode_steps_are_replayed_without_calling_the_model(family_model, family):
    llm = LLM(family_model(family), kv_cache_size="1MiB")
    model_class = type(llm._engine._model.model)
    with mock.patch.object(model_class, "forward", autospec=True, side_effect=model_class.forward) as forward:
        generate(llm, random_prompt(40), max_tokens=10, ignore_eos=True)
    assert forward.call_count == 2  # One call is the prefill, and the other is the capture.
