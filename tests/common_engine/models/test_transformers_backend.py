"""The Transformers backend, which serves the models that have no native file."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from baton import LLM, SamplingParams
from common_engine.support.errors import StartupError
from tests.support.models import TRANSFORMERS_FAMILIES, edit_json, random_prompt, save_tiny_model, save_tokenizer
from tests.support.real_model import GPT2, fetch
from tests.support.results import errors_against, generate, in_transformers, largest_logit_error, logits_of, scored

REMOTE_CODE = """
import pathlib, transformers
pathlib.Path({witness!r}).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, out: {change})
"""


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("phi"), family="Phi")


@pytest.mark.parametrize("name", TRANSFORMERS_FAMILIES)
def test_a_batch_matches_transformers_in_fp32(name, tmp_path):
    model = in_transformers(save_tiny_model(tmp_path, dtype="float32", **TRANSFORMERS_FAMILIES[name]))
    for kernels in ("auto", "reference"):
        llm = LLM(tmp_path, kernels=kernels, kv_cache_size="1MiB", max_num_batched_tokens=50)
        prompts = [random_prompt(length) for length in (90, 3, 41)]
        results = llm.generate(prompts, SamplingParams(**scored(8)), use_tqdm=False)
        assert max(errors_against(model, result).max() for result in results) < 1e-4, kernels
        assert largest_logit_error(model, llm, random_prompt(60), 3) < 1e-4, kernels
    again = generate(llm, prompts[0], temperature=0, max_tokens=8, ignore_eos=True)
    assert again.num_cached_tokens == 80
    assert again.outputs[0].token_ids == results[0].outputs[0].token_ids


def test_real_logits_are_as_close_as_float32_allows():
    """GPT-2's logits exceed 100, where transformers' own float32 is not good to 1e-4."""
    llm = LLM(GPT2, dtype="float32", kv_cache_size="16MiB", max_num_batched_tokens=16)
    tokens, ours = logits_of(llm, "A relay team wins when it loses the least time at each exchange, and so the", 8)
    with torch.no_grad():
        model = in_transformers(fetch(GPT2))
        theirs = model(tokens).logits[0]
        exact = model.double()(tokens).logits[0]
    largest = exact.abs().max()
    our_error = (ours - exact).abs().max()
    their_error = (theirs - exact).abs().max()
    print(f"largest logit {largest:.0f}; against float64, Baton {our_error:.1e} and transformers {their_error:.1e}")
    assert our_error < 1e-3


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "float16", "speculative": "ngram"}], ids=str)
def test_it_works_with_quantization_and_speculative_decoding(phi, settings):
    result = generate(LLM(phi, kv_cache_size="1MiB", **settings), random_prompt(40), **scored(8))
    assert errors_against(in_transformers(phi), result).mean() < 0.05


def test_random_weights_need_only_the_config(phi, tmp_path):
    folder = shutil.copytree(phi, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    llm = LLM(folder, load_format="dummy", kv_cache_size="1MiB")
    assert len(generate(llm, [5], max_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3


@pytest.mark.parametrize(
    ("kind", "architecture", "reason"),
    [
        ("DeepseekV2", "DeepseekV2ForCausalLM", "latent attention"),
        ("Lfm2", "Lfm2ForCausalLM", "state-space"),
        ("Bart", "BartForConditionalGeneration", "an encoder"),
        ("Bert", "BertForTokenClassification", "whose class ends in"),
        ("DistilBert", "DistilBertModel", "not decoders"),
        ("PaliGemma", "PaliGemmaForConditionalGeneration", "images"),
        ("Llama", "LlamaForTokenClassification", "not a decoder"),
        ("Bloom", "BloomForCausalLM", "attention of its own"),
    ],
)
def test_a_model_that_needs_more_is_refused_from_its_config_alone(tmp_path, kind, architecture, reason):
    options = {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2} if kind == "Lfm2" else {}
    getattr(transformers, f"{kind}Config")(architectures=[architecture], **options).save_pretrained(tmp_path)
    save_tokenizer(tmp_path, "byte_level")
    with pytest.raises(StartupError, match=reason):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"family": "Electra", "num_key_value_heads": 4}, "an encoder"),
        ({"family": "Olmo2", "sliding_window": 30}, "does not apply sliding_window"),
        ({"family": "Doge"}, "a mask or bias of its own"),
        ({"family": "GPTNeoX"}, "heads of 4x16, 4x16, 4x16, but its config.json implies 4x16, 2x16, 2x16"),
    ],
)
def test_a_model_that_fails_the_startup_check_is_refused(tmp_path, model, reason):
    with pytest.raises(StartupError, match=reason):
        LLM(save_tiny_model(tmp_path, **model), kv_cache_size="1MiB")


@pytest.mark.parametrize(
    "settings",
    [{"tensor_parallel_size": 2}, {"deterministic": True}, {"speculative": "medusa", "speculative_model": "."}],
)
def test_what_only_native_models_can_do_is_refused(phi, settings):
    with pytest.raises(StartupError, match=r"the Transformers backend|needs a native model"):
        LLM(phi, **settings)


def test_a_missing_weight_is_refused(phi, tmp_path):
    path = shutil.copytree(phi, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    del tensors["model.final_layernorm.bias"]
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(StartupError, match=r"lack model\.final_layernorm\.bias"):
        LLM(path.parent, kv_cache_size="1MiB")


@pytest.mark.parametrize("indexed", [False, True])
def test_pickled_weights_are_never_loaded(phi, tmp_path, indexed):
    folder = shutil.copytree(phi, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = safetensors.torch.load_file(phi / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    if indexed:
        index = {"weight_map": dict.fromkeys(tensors, "pytorch_model.bin")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match="Cannot read" if indexed else "never loads pickled weights"):
        LLM(folder, kv_cache_size="1MiB", trust_remote_code=True)


def save_with_code(folder, change, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder.with_name("modules")))
    save_tiny_model(folder, dtype="float32")
    (folder / "own.py").write_text(REMOTE_CODE.format(witness=str(folder / "ran"), change=change))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder


def test_remote_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    folder = save_with_code(tmp_path / "model", "-out", monkeypatch)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        LLM(folder)
    assert not (folder / "ran").exists()
    result = generate(LLM(folder, kv_cache_size="1MiB", trust_remote_code=True), random_prompt(30), **scored(4))
    assert errors_against(in_transformers(folder, trust_remote_code=True), result).max() < 1e-4


def test_a_model_that_mixes_tokens_outside_attention_is_refused(tmp_path, monkeypatch):
    folder = save_with_code(tmp_path / "mixing", "out.cumsum(1)", monkeypatch)
    with pytest.raises(StartupError, match="needs more than keys and values"):
        LLM(folder, kv_cache_size="1MiB", trust_remote_code=True)
