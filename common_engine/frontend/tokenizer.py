"""A model's tokeniser, as transformers' `AutoTokenizer` loads it."""

import copy
import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.tiktoken_vocabulary import TIKTOKEN_FILE, load_tiktoken_tokenizer
from common_engine.support.errors import RequestError, StartupError
from common_engine.support.resources import return_freed_memory

# The files from which transformers can read a vocabulary, in the order in which it prefers them.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    TIKTOKEN_FILE,
    "vocab.json",
    "vocab.txt",
)

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# The tokenizers library needs about 400 bytes of memory a token, so a long text is first counted in windows.
_WINDOW_CHARACTERS = 1 << 15
_LONG_TEXT_BYTES = 1 << 17


class Vocabulary(NamedTuple):
    """What llguidance needs to know of a tokeniser. It is plain data, so a process can use it without transformers."""

    tokenizer_json: str
    eos_token_ids: list[int]


class Tokenizer:
    """Any thread may use this object and its `pretrained` tokeniser, provided none enables truncation or padding."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = vocabulary_file(checkpoint)
        self.pretrained = _load_pretrained(checkpoint)
        self._backend = self.pretrained.backend_tokenizer
        # transformers turns these off in its first call. Doing so now means that no call changes the backend.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added_tokens = self._backend.get_added_tokens_decoder()
        self._added_ids = {added.content: token for token, added in self._added_tokens.items()}
        self.special_ids = frozenset(token for token, added in self._added_tokens.items() if added.special)
        self.named_tokens: dict[str, str] = self.pretrained.special_tokens_map
        self.eos_token_ids = self._eos_token_ids(checkpoint)
        self.size: int = self._backend.get_vocab_size()
        self.longest_token = max(len(self.id_to_token(token)) for token in range(self.size))
        decoder = self._backend.decoder.__getstate__() if self._backend.decoder else b""
        self._is_byte_level = b'"ByteLevel"' in decoder
        self._has_byte_tokens = b'"ByteFallback"' in decoder
        self._anchor_ids = self.encode("a", add_special_tokens=False)
        self._bytes_cache: dict[int, bytes] = {}
        _free_loading_memory(self.pretrained)

    def added_id(self, text: str) -> int | None:
        """Returns the id of the added token that stands for exactly this text, if there is one."""
        return self._added_ids.get(text)

    def id_to_token(self, token: int) -> str:
        """Returns a token's string in the vocabulary, as `convert_ids_to_tokens` does."""
        return str(self._backend.id_to_token(token) or "")

    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._backend.to_str(), sorted(self.eos_token_ids))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the ids that `pretrained.encode` gives. Call `is_far_longer` first if the text is unbounded."""
        _checked_utf8_length(text)
        fill_token = getattr(self.pretrained, "fill_token", None)
        if fill_token and fill_token in text:
            return self._encode_infilling(text, fill_token, add_special_tokens)
        # This is the call that transformers makes, less the offsets. Only the batch form releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_start(self, text: str, max_tokens: int) -> Any:
        """Returns the tokenizers library's encoding of a text, without special tokens.

        If the text has far more than `max_tokens` tokens, only enough of its start is encoded to have more than that.
        """
        _checked_utf8_length(text)
        num_characters = _WINDOW_CHARACTERS
        while True:
            encoding = self._backend.encode_batch_fast([text[:num_characters]], add_special_tokens=False)[0]
            # The margin keeps the cut away from the tokens that are used.
            if num_characters >= len(text) or len(encoding) > 2 * max_tokens + 1024:
                return encoding
            num_characters *= 2

    def end_of(self, text: str, num_tokens: int) -> str:
        """Returns a text whose last `num_tokens` tokens are those of this one, and that has not far more."""
        _checked_utf8_length(text)
        start = len(text)
        num_counted = 0
        # The margin keeps the cut away from the tokens that are used.
        while start > 0 and num_counted < 1.125 * num_tokens + 1024:
            window = text[max(start - _WINDOW_CHARACTERS, 0) : start]
            num_counted += len(self._backend.encode_batch_fast([window], add_special_tokens=False)[0])
            start -= len(window)
        return text[start:]

    def join(self, encodings: Sequence[Any], *, add_special_tokens: bool) -> Any:
        """Returns the encoding of a prompt that consists of one encoding, or of a pair."""
        return self._backend.post_process(*encodings, add_special_tokens=add_special_tokens)

    def num_special_tokens(self, is_pair: bool) -> int:
        """Returns how many tokens `join` adds."""
        return int(self._backend.num_special_tokens_to_add(is_pair))

    def is_far_longer(self, text: str, max_tokens: int) -> bool:
        """Whether a text has far more than `max_tokens` tokens. It takes bounded memory, and stops once it knows.

        If this is false, the text is cheap to encode, and only its ids can tell whether it fits.
        """
        if _checked_utf8_length(text) <= max(_LONG_TEXT_BYTES, max_tokens):
            return False
        # A cut between two windows can add a few tokens, for which the margin leaves ample room.
        threshold = max_tokens * 1.125 + 1024
        num_tokens = 0
        for start in range(0, len(text), _WINDOW_CHARACTERS):
            window = text[start : start + _WINDOW_CHARACTERS]
            num_tokens += len(self._backend.encode_batch_fast([window], add_special_tokens=False)[0])
            if num_tokens > threshold:
                return True
        return False

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.pretrained.decode(list(tokens)))

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds in the middle of a text, which may be part of a character."""
        data = self._bytes_cache.get(token)
        if data is None:
            data = self._bytes_cache[token] = self._compute_token_bytes(token)
        return data

    def first_token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds at the start of a text, where some decoders drop its leading space."""
        data = self.token_bytes(token)
        alone: str = self._backend.decode([token], skip_special_tokens=False)
        num_spaces = len(alone) - len(alone.lstrip(" "))
        return b" " * num_spaces + data.lstrip(b" ")

    def token_text(self, token: int) -> str:
        """Returns a token's text for logprobs. Partial characters are escaped as OpenAI does, so no two look alike."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _compute_token_bytes(self, token: int) -> bytes:
        name = self.id_to_token(token)
        if self._is_byte_level:
            alphabet = _byte_alphabet()
            if token in self._added_tokens or not all(letter in alphabet for letter in name):
                return name.encode()
            return bytes(alphabet[letter] for letter in name)
        byte_token = _BYTE_TOKEN.fullmatch(name)
        if self._has_byte_tokens and byte_token:
            return bytes.fromhex(byte_token[1])
        # A decoder treats a text's first token differently, so this one is decoded after an arbitrary other one.
        text: str = self._backend.decode([*self._anchor_ids, token], skip_special_tokens=False)
        return text.removeprefix(self._backend.decode(self._anchor_ids, skip_special_tokens=False)).encode()

    def _encode_infilling(self, text: str, fill_token: str, add_special_tokens: bool) -> list[int]:
        """Code Llama's class rearranges a text around its fill token. That changes its backend, so a copy does it."""
        if text.count(fill_token) > 1:
            raise RequestError(f"The prompt may hold {fill_token} only once.", "prompt")
        return list(copy.deepcopy(self.pretrained).encode(text, add_special_tokens=add_special_tokens))

    def _eos_token_ids(self, checkpoint: Checkpoint) -> frozenset[int]:
        """Returns the tokeniser's EOS token, and those of the first config file that lists any."""
        found = [self.pretrained.eos_token_id]
        for config in (
            checkpoint.json("generation_config.json"),
            checkpoint.json("config.json"),
            checkpoint.text_config(),
        ):
            listed = config.get("eos_token_id")
            if listed is not None:
                found += listed if isinstance(listed, list) else [listed]
                break
        return frozenset(token for token in found if isinstance(token, int))


def vocabulary_file(checkpoint: Checkpoint) -> Path:
    """Returns the vocabulary's file, or raises. Without one, transformers would silently make an empty tokeniser."""
    present = (name for name in VOCABULARY_FILES if (checkpoint.folder / name).is_file())
    return checkpoint.file(next(present, VOCABULARY_FILES[0]))


# tiktoken would keep a copy of a vocabulary under its path, and go on using that after the file has changed.
@mock.patch.dict(os.environ, TIKTOKEN_CACHE_DIR="")
def _load_pretrained(checkpoint: Checkpoint) -> Any:
    # The import takes seconds, which a process that only compiles grammars should not pay.
    from transformers import AutoTokenizer

    name = checkpoint.source.model
    has_own_code = "auto_map" in checkpoint.json("tokenizer_config.json")
    try:
        if has_own_code and vocabulary_file(checkpoint).name == TIKTOKEN_FILE:
            return load_tiktoken_tokenizer(checkpoint)
        pretrained = AutoTokenizer.from_pretrained(
            str(checkpoint.folder),
            config=_named_config(checkpoint),
            local_files_only=True,
            trust_remote_code=False,
            mistral_format=False,
        )
    except StartupError:
        raise
    except Exception as error:
        if has_own_code and "trust_remote_code" in str(error):
            raise StartupError(
                f"The tokeniser of {name} is code of its own, which Baton never runs. "
                "If its tokenizer.json gives the same ids, remove auto_map from its tokenizer_config.json."
            ) from None
        reason = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise StartupError(
            f"Cannot read the tokeniser in {checkpoint.folder}: {reason}. Fix it or fetch it again."
        ) from None
    if not hasattr(pretrained, "backend_tokenizer"):
        raise StartupError(
            f"{name} has a {type(pretrained).__name__}. Baton needs a tokeniser that the tokenizers library runs."
        )
    return pretrained


def _free_loading_memory(pretrained: Any) -> None:
    """Frees what loading left behind: over 200 MB for 262,144 tokens, which would double an idle router's memory."""
    # Many tokeniser classes keep the Python objects from which they built their backend, and never read them again.
    for name in ("_vocab", "_merges"):
        vars(pretrained).pop(name, None)
    return_freed_memory()


def _named_config(checkpoint: Checkpoint) -> Any:
    """Returns the config with the model's hub name, by which transformers corrects some models' tokeniser class."""
    from transformers import AutoConfig, PreTrainedConfig

    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except ValueError:  # transformers does not know the architecture.
        config = PreTrainedConfig.from_pretrained(checkpoint.folder)
    config.name_or_path = checkpoint.source.model
    return config


def _checked_utf8_length(text: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise RequestError("The prompt holds half of a surrogate pair, which is not text.", "prompt") from None


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Maps a byte-level vocabulary's letters to bytes. Unprintable bytes have the letters from U+0100, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
