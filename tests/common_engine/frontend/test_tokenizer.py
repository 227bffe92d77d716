import json
import subprocess
import sys
from base64 import b64encode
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


# This has the shape of Kimi's class. Its pattern differs from the one that transformers assumes for tiktoken.
TIKTOKEN_PATTERN = [r"[\p{Han}]+", r" ?[\p{L}&&[^\p{Han}]]+", r"\p{N}{1,2}", r"\s+(?!\S)", r"\s+", r"[^\s\p{L}\p{N}]+"]
TIKTOKEN_CLASS = f"""
raise SystemExit("This must never run.")

class TikTokenTokenizer:
    pat_str = "|".join({TIKTOKEN_PATTERN!r})
"""
UNTIDY_TEXT = "the other thing, 123123 there你好你好the  \n\n 🙂"


def test_a_tiktoken_vocabulary_gives_tiktokens_ids_under_the_pattern_of_its_own_class(tmp_path):
    import tiktoken

    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"er", b"12", b"123", b"31", b"e\xe4"]
    (tmp_path / "tiktoken.model").write_text(
        "".join(f"{b64encode(each).decode()} {rank}\n" for rank, each in enumerate(pieces))
    )
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
    added = {"[BOS]": 264, "[EOS]": 265, "<|im_end|>": 269}
    config = {"auto_map": {"AutoTokenizer": ["tokenization_own.TikTokenTokenizer", None]}, "eos_token": "[EOS]"}
    config["added_tokens_decoder"] = {rank: {"content": text, "special": True} for text, rank in added.items()}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ eos_token }}"}))
    with pytest.raises(StartupError, match="finds no pat_str"):
        Tokenizer(checkpoint_of(tmp_path))
    (tmp_path / "tokenization_own.py").write_text(TIKTOKEN_CLASS)
    tokenizer = Tokenizer(checkpoint_of(tmp_path))
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    encoding = tiktoken.Encoding("own", pat_str="|".join(TIKTOKEN_PATTERN), mergeable_ranks=ranks, special_tokens=added)
    text = f"[BOS]{UNTIDY_TEXT}<|im_end|>"
    assert tokenizer.encode(text) == encoding.encode(text, allowed_special="all")
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode() == text
    assert (tokenizer.eos_token_ids, tokenizer.pretrained.chat_template) == ({265}, "{{ eos_token }}")


def test_a_sentencepiece_model_alone_gives_its_own_ids(tmp_path):
    import sentencepiece

    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the other thing is over there", "hello there, world"] * 20),
            model_writer=file,
            **{"model_type": "bpe", "vocab_size": 300, "byte_fallback": True, "minloglevel": 2},
            **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        )
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(UNTIDY_TEXT)
    assert Tokenizer(checkpoint_of(tmp_path)).encode(UNTIDY_TEXT, add_special_tokens=False) == expected
