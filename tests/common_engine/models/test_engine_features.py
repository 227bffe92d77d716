"""The engine's features on latent, recurrent and other newer layers, and the text of multimodal checkpoints."""

import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton import LLM, SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import StartupError
from common_engine.worker.model_runner import ModelRunner
from tests.support.drafters import draft_regardless
from tests.support.models import FAMILIES, edit_json, random_prompt, save_adapter, save_tiny_model, save_tokenizer
from tests.support.results import errors_against, exact, generate, in_transformers, scored
from tests.support.same_tokens import with_async_scheduling

# With so few tokens to choose from, an output repeats itself, so that many drafts are accepted and many are not.
REPETITIVE = {"logit_bias": {7: 100, 8: 100}, "seed": 1, "max_tokens": 90, "logprobs": 2, "ignore_eos": True}


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["DeepseekV4", *(family for family in FAMILIES if family != "DeepseekV4")])
def test_drafts_change_no_bit(family_model, family, monkeypatch):
    draft_regardless(monkeypatch.setattr)
    prompts = [random_prompt(length) for length in (5, 32, 47)]
    plain, speculating = (LLM(family_model(family), kv_cache_size="8MiB", speculative=each) for each in (None, "ngram"))
    expected, actual = (
        llm.generate(prompts, SamplingParams(**REPETITIVE), use_tqdm=False) for llm in (plain, speculating)
    )
    assert list(map(exact, actual)) == list(map(exact, expected))
    stats = speculating._engine.stats()
    assert 20 < stats.num_accepted_draft_tokens < stats.num_draft_tokens
    assert stats.num_held_blocks == 0


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_fails_after_it_wrote_its_state_is_run_again_from_the_same_state(
    family_model, is_async, monkeypatch
):
    prompt = random_prompt(45)
    settings = {"kv_cache_size": "1MiB", "max_num_batched_tokens": 12}
    expected = exact(generate(LLM(family_model("Qwen3Next"), **settings), prompt, **REPETITIVE))
    sample = ModelRunner.sample
    calls = []

    def fail_at_times(runner, metadata):
        calls.append(metadata)
        wait = sample(runner, metadata)
        return (lambda: 1 / 0) if len(calls) % 7 == 2 else wait

    monkeypatch.setattr(ModelRunner, "sample", fail_at_times)
    llm = LLM(family_model("Qwen3Next"), **settings)
    assert exact(generate(with_async_scheduling(llm) if is_async else llm, prompt, **REPETITIVE)) == expected


def test_a_second_turn_computes_its_new_tokens_and_at_most_one_block(tmp_path):
    save_tiny_model(tmp_path, **FAMILIES["Qwen3_5Text"] | {"head_dim": 16})
    llm = LLM(tmp_path, kv_cache_size="1MiB")
    assert llm._engine.config.kv_cache.block_size == 48
    first = generate(llm, random_prompt(70), **REPETITIVE)
    prompt = first.prompt_token_ids + first.outputs[0].token_ids + random_prompt(10)
    second = generate(llm, prompt, **REPETITIVE)
    assert second.num_cached_tokens == 3 * 48
    assert exact(second) == exact(generate(LLM(tmp_path, kv_cache_size="1MiB"), prompt, **REPETITIVE))


def test_the_longest_request_that_a_recurrent_model_accepts_has_room_for_its_state(family_model):
    llm = LLM(family_model("NemotronH"), kv_cache_size="400KiB")
    context = llm._engine.limits.context
    assert len(generate(llm, random_prompt(context - 3), max_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3
    with pytest.raises(StartupError, match="one sequence's state takes"):
        LLM(family_model("NemotronH"), kv_cache_size="100KiB")


def test_a_running_sequence_holds_its_latest_checkpoint_and_what_the_router_is_told(family_model):
    engine = LLM(family_model("Qwen3Next"), kv_cache_size="1MiB")._engine
    engine.add_request(0, Request(random_prompt(5 * 16 + 3), SamplingParams(**REPETITIVE)))
    engine.step(lambda events: None)
    # One attention group holds six blocks. Two recurrent groups each hold three slots and two checkpoints.
    assert engine.stats().num_held_blocks == 6 + 2 * (3 + 2)
    assert engine.config.kv_cache.state_blocks_per_sequence == 4


def test_a_recurrent_model_is_refused_as_a_draft_model(family_model):
    with pytest.raises(StartupError, match="cannot be a draft model"):
        LLM(family_model("Qwen3"), speculative="draft", speculative_model=str(family_model("Qwen3Next")))


def test_a_model_without_attention_is_refused_a_draft_model(family_model):
    with pytest.raises(StartupError, match=r"has none\. Use --speculative ngram"):
        LLM(family_model("Mamba"), speculative="draft", speculative_model=str(family_model("Qwen3")))


def test_deepseek_v4_loads_under_its_published_names_and_refuses_an_expert_that_it_lacks(family_model, tmp_path):
    folder = shutil.copytree(family_model("DeepseekV4"), tmp_path / "model")
    # transformers saves the other parts of the names as they are published.
    published_parts = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm": "attn.kv_norm"}
    weights = {}
    for name, tensor in load_file(family_model("DeepseekV4") / "model.safetensors").items():
        for saved, published in published_parts.items():
            name = name.replace(saved, published)
        weights[name] = tensor.clone()
    assert {"embed.weight", "head.weight", "hc_head_fn", "layers.1.attn.kv_norm.weight"} <= weights.keys()
    save_file(weights, folder / "model.safetensors")
    result = generate(LLM(folder, kv_cache_size="1MiB"), random_prompt(40), **scored(3))
    assert errors_against(in_transformers(family_model("DeepseekV4")), result).max() < 1e-4
    weights["layers.0.ffn.gate.tid2eid"][7, 0] = 8
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"tid2eid .* integers from 0 to 7"):
        LLM(folder, kv_cache_size="1MiB")


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("DeepseekV32", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj", "wk"]),
        ("DeepseekV4", ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj"]),
        ("Jamba", ["in_proj", "x_proj", "q_proj"]),
        ("Qwen3_5Text", "all-linear"),
        ("Qwen3Next", ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]),
        ("NemotronH", ["in_proj", "q_proj"]),
        ("Llama4Text", ["q_proj", "k_proj"]),
        ("Gemma4Text", ["q_proj", "k_proj"]),
    ],
)
def test_an_adapter_matches_peft(family_model, tmp_path, family, targets):
    import peft

    adapter = save_adapter(family_model(family), tmp_path, target_modules=targets)
    llm = LLM(family_model(family), kv_cache_size="1MiB", lora_modules=[f"red={adapter}"])
    [result] = llm.generate([random_prompt(70)], SamplingParams(**scored(5)), lora_request="red", use_tqdm=False)
    assert (
        errors_against(peft.PeftModel.from_pretrained(in_transformers(family_model(family)), adapter), result).max()
        < 1e-4
    )


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "deepstack_visual_indexes": []}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.mark.parametrize(
    ("family", "text", "tower"),
    [
        ("Gemma3", {"sliding_window": 9}, TOWER),
        ("Llava", {"model_type": "llama"}, TOWER | {"model_type": "clip_vision_model"}),
        ("Qwen3VL", {"rope_parameters": QWEN_ROPE}, QWEN_TOWER),
        ("Qwen3VLMoe", {"rope_parameters": QWEN_ROPE, **QWEN_EXPERTS}, QWEN_TOWER),
    ],
)
def test_a_multimodal_checkpoint_serves_text_and_says_so_without_the_flag(tmp_path, caplog, family, text, tower):
    text |= {"vocab_size": 520, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=tower)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path, "byte_level")
    caplog.set_level(logging.WARNING, "baton.engine")
    for has_flag in (True, False):
        llm = LLM(tmp_path, kv_cache_size="1MiB", language_model_only=has_flag)
        assert ("serves only its text" in caplog.text) != has_flag
    assert errors_against(model, generate(llm, random_prompt(40), **scored(3))).max() < 1e-4


def test_a_type_that_transformers_lacks_runs_as_the_native_class_that_it_names(family_model, tmp_path):
    folder = shutil.copytree(family_model("DeepseekV3"), tmp_path / "model")
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map={"AutoModelForCausalLM": "own.Own"})
    result = generate(LLM(folder, kv_cache_size="1MiB", trust_remote_code=True), random_prompt(40), **scored(3))
    assert errors_against(in_transformers(family_model("DeepseekV3")), result).max() < 1e-4
