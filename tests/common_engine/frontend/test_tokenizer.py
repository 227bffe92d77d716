import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from transformers import AutoTokenizer

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError, StartupError
from tests.support.models import edit_json, save_tokenizer

TEXTS = ["a</s>b", " a </s> b", "Hello  world , again\n", "<s>é 世界🙂<|turn|>12345", "x<new> y" * 20, "a <FILL_ME> b"]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
ADDED = {"added_tokens_decoder": {"600": {"content": "<new>", "special": False, "lstrip": True, "rstrip": True}}}
VARIANTS = {
    "not legacy": ("sentencepiece", LLAMA | {"legacy": False}),
    "legacy": ("sentencepiece", LLAMA | {"legacy": True}),
    "no prefix space": ("sentencepiece", LLAMA | {"add_prefix_space": False}),
    "end token and no start token": ("sentencepiece", LLAMA | {"add_bos_token": False, "add_eos_token": True}),
    "infilling": ("sentencepiece", {"tokenizer_class": "CodeLlamaTokenizer"}),
    "prefix space": ("byte_level", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    "token added by the config": ("byte_level", ADDED),
    "special tokens split": ("byte_level", {"split_special_tokens": True}),
}


def save(folder, kind="byte_level", **config):
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_tokenizer(folder, kind)
    edit_json(folder / "tokenizer_config.json", **config)
    return folder


def checkpoint_of(folder, name=None):
    return Checkpoint(ModelSettings(model=name or str(folder)), folder)


def assert_same_as_transformers(folder):
    tokenizer = Tokenizer(checkpoint_of(folder))
    for special in (True, False):
        expected = [AutoTokenizer.from_pretrained(folder).encode(text, add_special_tokens=special) for text in TEXTS]
        with ThreadPoolExecutor(4) as threads:
            calls = [threads.submit(tokenizer.encode, text, add_special_tokens=special) for text in TEXTS * 3]
        assert [call.result() for call in calls] == expected * 3
    assert list(map(tokenizer.decode, expected)) == AutoTokenizer.from_pretrained(folder).batch_decode(expected)


@pytest.mark.parametrize("variant", VARIANTS)
def test_ids_and_text_are_those_of_transformers(tmp_path, variant):
    kind, config = VARIANTS[variant]
    assert_same_as_transformers(save(tmp_path, kind, **config))


def test_no_space_follows_a_special_token_unless_the_tokeniser_is_legacy(tmp_path):
    tokenizer = Tokenizer(checkpoint_of(save(tmp_path, "sentencepiece", legacy=False, **LLAMA)))
    assert [tokenizer.id_to_token(token) for token in tokenizer.encode("a</s>b")][-2:] == ["</s>", "b"]


def test_saved_truncation_and_padding_do_not_apply(tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(save(tmp_path) / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=8, pad_token="<unk>")
    backend.save(str(tmp_path / "tokenizer.json"))
    assert_same_as_transformers(tmp_path)


def test_a_folder_may_have_only_a_vocabulary_and_merges(tmp_path):
    save(tmp_path, tokenizer_class="GPT2Tokenizer")
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert_same_as_transformers(tmp_path)
    (tmp_path / "vocab.json").unlink()
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        Tokenizer(checkpoint_of(tmp_path))


def test_a_class_that_transformers_corrects_by_the_models_name_is_corrected(tmp_path):
    save(tmp_path, "sentencepiece", **LLAMA)
    assert type(Tokenizer(checkpoint_of(tmp_path)).pretrained).__name__ == "LlamaTokenizer"
    corrected = Tokenizer(checkpoint_of(tmp_path, "deepseek-ai/deepseek-coder-1.3b-base"))
    assert type(corrected.pretrained).__name__ == "TokenizersBackend"


def test_a_tokenisers_own_code_is_never_run(tmp_path):
    save(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    edit_json(tmp_path / "config.json", model_type="own")
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(StartupError, match="code of its own"):
        Tokenizer(checkpoint_of(tmp_path))


@pytest.mark.parametrize("unit", ["1234567890", "你好世界", "Hello world, ", "🙂 \n"])
def test_only_text_that_cannot_fit_is_far_longer(frontend, unit):
    text = unit * (140_000 // len(unit.encode()))
    num_tokens = len(frontend.tokenizer.encode(text))
    assert not frontend.tokenizer.is_far_longer(text, num_tokens)
    assert frontend.tokenizer.is_far_longer(text, num_tokens // 2)


def test_a_prompt_far_past_the_context_is_refused_without_its_ids(tiny_model, monkeypatch):
    frontend = InputProcessor(checkpoint_of(tiny_model))
    monkeypatch.delattr(Tokenizer, "encode")
    with pytest.raises(RequestError, match="maximum context length is 32768"):
        frontend.encode("7" * 200_000, Limits(520, 32768, 32768, takes_priorities=False))


def test_the_vocabulary_is_not_kept_twice(tmp_path):
    tokenizer = Tokenizer(checkpoint_of(save(tmp_path, tokenizer_class="Qwen2Tokenizer")))
    kept = vars(tokenizer.pretrained) | tokenizer.pretrained.init_kwargs
    assert [name for name, value in kept.items() if isinstance(value, dict | list) and len(value) > 100] == []


def test_the_grammar_check_imports_no_transformers():
    code = "import sys, common_engine.frontend.grammar.checker; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
