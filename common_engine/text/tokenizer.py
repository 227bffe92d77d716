"""A model's tokeniser. It reads tokenizer.json directly, since transformers' loader imports torch."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import tokenizers

from common_engine.checkpoint import Checkpoint
from common_engine.errors import RequestError, StartupError, first_line

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path = checkpoint.file("tokenizer.json")
        try:
            self._backend = tokenizers.Tokenizer.from_file(str(self.path))
        except Exception as error:
            raise StartupError(f"Cannot read {self.path}: {first_line(error)}. Fix it or fetch it again.") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._added_ids = {added.content: token for token, added in self._added.items()}
        self.special_ids = frozenset(token for token, added in self._added.items() if added.special)
        self.named_tokens = _named_tokens(checkpoint)
        self.end_ids = self._end_ids(checkpoint)
        self.size = self._backend.get_vocab_size()
        self.longest_token = max(map(len, self._backend.get_vocab()))
        decoder = self._backend.decoder.__getstate__() if self._backend.decoder else b""
        self._is_byte_level, self._has_byte_tokens = b'"ByteLevel"' in decoder, b'"ByteFallback"' in decoder
        self._anchor = self.encode("a", add_special_tokens=False)
        self._bytes: dict[int, bytes] = {}

    def added_id(self, text: str) -> int | None:
        """The token that was added to the vocabulary for just this text."""
        return self._added_ids.get(text)

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it."""
        return str(self._backend.id_to_token(token) or "")

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt holds half of a surrogate pair, which is not text.", "prompt") from None
        # Only the batch form releases the GIL.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def token_text(self, token: int) -> str:
        """Part of a character is spelt as OpenAI does, so that no two tokens look alike."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _spell(self, token: int) -> bytes:
        name = self.name_of(token)
        if self._is_byte_level:
            is_spelt = token not in self._added and all(letter in _byte_alphabet() for letter in name)
            return bytes(_byte_alphabet()[letter] for letter in name) if is_spelt else name.encode()
        if self._has_byte_tokens and (match := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(match[1])
        return self.decode([*self._anchor, token]).removeprefix(self.decode(self._anchor)).encode()

    def _end_ids(self, checkpoint: Checkpoint) -> frozenset[int]:
        found = [self._backend.token_to_id(self.named_tokens.get("eos_token", ""))]
        for name in ("generation_config.json", "config.json"):
            if (listed := checkpoint.json(name).get("eos_token_id")) is not None:
                found += listed if isinstance(listed, list) else [listed]
                break
        return frozenset(token for token in found if isinstance(token, int))


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """`bos_token`, `eos_token` and the like."""

    def spelling(value: Any) -> Any:
        return value.get("content") if isinstance(value, dict) else value

    entries = [*checkpoint.json("special_tokens_map.json").items(), *checkpoint.json("tokenizer_config.json").items()]
    return {
        key: spelling(value) for key, value in entries if key.endswith("_token") and isinstance(spelling(value), str)
    }


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell printable bytes as themselves, and the rest in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + index): byte for index, byte in enumerate(others)}
