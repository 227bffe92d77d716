"""A block's key names its KV everywhere: it is a SHA-256 chain over all that the KV depends on."""

import enum
import hashlib
import struct
from collections.abc import Sequence


class Tier(enum.IntFlag):
    """Where on a node a block is cached."""

    POOL = 1
    SWAP = 2


def short_key(key: bytes) -> int:
    """Enough for a router's hints. Nodes compare whole keys."""
    return int.from_bytes(key[:8], "little")


def short_keys(keys: list[bytes]) -> list[int]:
    return list(struct.unpack("<" + "Q24x" * len(keys), b"".join(keys)))


def root_key(fingerprint: str, cache_salt: str, adapter: str = "") -> bytes:
    """Each field has a tag and a length, so that no two settings give the same bytes."""
    digest = hashlib.sha256(b"baton block key 1")
    adapted = [(b"A", adapter)] if adapter else []
    for tag, text in ((b"F", fingerprint), *adapted, (b"S", cache_salt)):
        value = text.encode(errors="surrogatepass")
        digest.update(tag + struct.pack("<Q", len(value)) + value)
    return digest.digest()


def extend_keys(keys: list[bytes], root: bytes, tokens: Sequence[int], block_size: int) -> None:
    """Appends the keys of the full blocks of `tokens` that `keys` does not cover yet."""
    if (count := len(tokens) // block_size - len(keys)) <= 0:
        return
    first = len(keys) * block_size
    key = keys[-1] if keys else root
    width = 4 * block_size
    data = struct.pack(f"<{count * block_size}I", *tokens[first : first + count * block_size])
    keys += [key := hashlib.sha256(key + b"T" + data[at : at + width]).digest() for at in range(0, len(data), width)]
