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
from common_engine.kernels.selection import native_variants
from common_engine.layers.fused_moe import SoftmaxTopKRouting
from common_engine.loading.model_config import read_config
from common_engine.models import mixtral
from common_engine.models.llama import LlamaForCausalLM
from common_engine.models.registry import native_architectures
from common_engine.support.errors import StartupError
from tests.support.models import FAMILIES, TRANSFORMERS_FAMILIES, edit_json, random_prompt, save_tiny_model
from tests.support.results import errors_against, exact, generate, in_transformers, largest_logit_error, scored
from tests.support.same_tokens import bytes_per_block_in_all_groups

needs_cpp_kernels = pytest.mark.skipif(not native_variants(), reason="only the C++ kernels capture steps on a CPU")

# Gemma 3 has its own decoder layer, an activation and norms that run in plain torch, and two RoPE tables.
GEMMA3_FILE = """
import functools

from torch.nn import functional

from common_engine.layers.activation import GatedActivation
from common_engine.layers.attention import Attention
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP


class Gemma3DecoderLayer:
    def __init__(self, ctx, prefix, layer_index):
        config = ctx.config
        options = config.hf_config

        def norm(name, size=config.hidden_size):
            return RMSNorm(ctx, f"{prefix}.{name}", size, weight_offset=1)

        rope_parameters = options["rope_parameters"][options["layer_types"][layer_index]]
        attn = Attention(
            ctx,
            layer_index,
            rotary_emb=RotaryEmbedding(config.head_dim, rope_parameters),
            qk_norms=(norm("self_attn.q_norm", config.head_dim), norm("self_attn.k_norm", config.head_dim)),
            scale=options["query_pre_attn_scalar"] ** -0.5,
        )
        gelu = GatedActivation(functools.partial(functional.gelu, approximate="tanh"))
        self.self_attn = LlamaAttention(ctx, f"{prefix}.self_attn", layer_index, attn=attn)
        self.mlp = LlamaMLP(ctx, f"{prefix}.mlp", activation=gelu)
        self.input_layernorm = norm("input_layernorm")
        self.post_attention_layernorm = norm("post_attention_layernorm")
        self.pre_feedforward_layernorm = norm("pre_feedforward_layernorm")
        self.post_feedforward_layernorm = norm("post_feedforward_layernorm")

    def forward(self, hidden_states, batch):
        qkv = self.self_attn.qkv_proj(hidden_states, batch, norm=self.input_layernorm)
        output = self.self_attn.o_proj(self.self_attn.attn(qkv, batch), batch)
        hidden_states = hidden_states + self.post_attention_layernorm(output)
        output = self.mlp.forward(hidden_states, batch, norm=self.pre_feedforward_layernorm, residual=None)
        return hidden_states + self.post_feedforward_layernorm(output), batch


class Gemma3ForCausalLM(LlamaForCausalLM):
    def build_layer(self, ctx, prefix, layer_index):
        return Gemma3DecoderLayer(ctx, prefix, layer_index)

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
            "Qwen3Moe",
            {"norm_topk_prob": True, "decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        ),
    ],
)
def test_a_model_with_other_options_matches_transformers(tmp_path, family, changes):
    assert_matches_transformers(save_tiny_model(tmp_path, dtype="float32", **FAMILIES[family] | changes), ["auto"])


@pytest.mark.parametrize("family", FAMILIES)
def test_keys_that_a_config_leaves_out_get_transformers_defaults(tmp_path, family):
    import transformers

    given = {"hidden_size": 256, "intermediate_size": 8, "num_attention_heads": 32, "num_hidden_layers": 30}
    given |= {"vocab_size": 9, "use_sliding_window": True, "architectures": [f"{family}ForCausalLM"]}
    hf_config = getattr(transformers, f"{family}Config")(**given)
    hf_config.save_pretrained(tmp_path)
    from_complete_file = config_of(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": hf_config.model_type}))
    assert config_of(tmp_path) == from_complete_file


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
    ],
)
def test_a_parallel_model_matches_transformers(family_model, family, settings):
    """This compares logprobs, because the logits stay in the worker processes."""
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
def test_expert_parallelism_that_does_not_fit_the_model_is_refused(family_model, family, settings, reason):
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
    add_model_file("gemma3_text", GEMMA3_FILE)
    assert_matches_transformers(
        save_tiny_model(tmp_path, dtype="float32", **TRANSFORMERS_FAMILIES["Gemma 3"]), ["auto"]
    )
    assert caplog.text.count("cannot be captured for replay, as it calls torch.Tensor.mul") == 1


def test_every_option_of_an_added_model_is_in_its_fingerprint(tmp_path, add_model_file):
    add_model_file("gemma3_text", GEMMA3_FILE)
    save_tiny_model(tmp_path, **TRANSFORMERS_FAMILIES["Gemma 3"])
    before = LLM(tmp_path, kv_cache_size="1MiB")._engine.fingerprint
    edit_json(tmp_path / "config.json", query_pre_attn_scalar=8)
    assert LLM(tmp_path, kv_cache_size="1MiB")._engine.fingerprint != before


def test_experts_with_a_routing_that_the_kernel_lacks_match_transformers(family_model, monkeypatch):
    class PlainRouting(SoftmaxTopKRouting):
        num_calls = 0

        def __call__(self, router_logits):
            PlainRouting.num_calls += 1
            return super().__call__(router_logits)

    monkeypatch.setattr(mixtral, "SoftmaxTopKRouting", PlainRouting)
    assert_matches_transformers(family_model("Mixtral"), ["auto"])
    assert PlainRouting.num_calls


@needs_cpp_kernels
@pytest.mark.parametrize("family", ["Qwen2", "Qwen3", "Mistral", "Mixtral", "Qwen3Moe"])
def test_decode_steps_are_replayed_without_calling_the_model(family_model, family):
    llm = LLM(family_model(family), kv_cache_size="1MiB")
    with mock.patch.object(LlamaForCausalLM, "forward", autospec=True, side_effect=LlamaForCausalLM.forward) as forward:
        generate(llm, random_prompt(40), max_tokens=10, ignore_eos=True)
    assert forward.call_count == 2  # One call is the prefill, and the other is the capture.
