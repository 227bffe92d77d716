"""A block's key names its KV on every node and in the store. It is a SHA-256 chain over all that the KV depends on.

The keys are part of the stored format, so the bytes that are hashed here must never change.
"""

import enum
import functools
import hashlib
import struct
from collections.abc import Mapping, Sequence

KEY_BYTES = 32
_SHORT_KEY_BYTES = 8


class Tier(enum.IntFlag):
    """Where on a node a block is cached."""

    POOL = 1  # the block pool, which is the KV cache itself
    SWAP = 2


def short_key(key: bytes) -> int:
    """A router's index is only a hint, so it keeps short keys. Nodes compare whole ones."""
    return int.from_bytes(key[:_SHORT_KEY_BYTES], "little")


def short_keys(keys: list[bytes]) -> list[int]:
    return list(struct.unpack("<" + "Q24x" * len(keys), b"".join(keys)))


def root_key(fingerprint: str, cache_salt: str, adapter: str = "", encoder_input: str = "") -> bytes:
    """Returns the start of a chain. Each field has a tag and a length, so that no two settings give the same bytes."""
    fields = [(b"F", fingerprint)]
    if adapter:
        fields.append((b"A", adapter))
    if encoder_input:
        fields.append((b"E", encoder_input))
    fields.append((b"S", cache_salt))
    digest = hashlib.sha256(b"baton block key 1")
    for tag, text in fields:
        value = text.encode(errors="surrogatepass")
        digest.update(tag + struct.pack("<Q", len(value)) + value)
    return digest.digest()


def extend_keys(
    keys: list[bytes], root: bytes, tokens: Sequence[int], block_size: int, media: Mapping[int, bytes] | None = None
) -> None:
    """Appends the keys of the full blocks of `tokens` that `keys` does not cover yet.

    `media` has the digest of each image or audio, by the index of its first token. The chain carries a digest on from
    that token's block to all the later ones.
    """
    num_new_blocks = len(tokens) // block_size - len(keys)
    if num_new_blocks <= 0:
        return
    start = len(keys) * block_size
    num_tokens = num_new_blocks * block_size
    data = struct.pack(f"<{num_tokens}I", *tokens[start : start + num_tokens])
    block_bytes = 4 * block_size
    key = keys[-1] if keys else root
    media_fields: dict[int, bytes] = {}  # by the block's index
    for position, digest in (media or {}).items():
        index, slot = divmod(position, block_size)
        media_fields[index] = media_fields.get(index, b"") + b"M" + struct.pack("<I", slot) + digest
    for offset in range(0, len(data), block_bytes):
        fields = b"T" + data[offset : offset + block_bytes] + media_fields.get(len(keys), b"")
        key = hashlib.sha256(key + fields).digest()
        keys.append(key)


@functools.cache
def group_key_mask(grouping: str, group_index: int) -> int:
    """The mask covers how the layers are grouped, but changes a short key only by the group's index."""
    digest = hashlib.sha256(b"baton kv cache groups 1" + grouping.encode()).digest()
    return int.from_bytes(group_index.to_bytes(_SHORT_KEY_BYTES, "little") + digest[_SHORT_KEY_BYTES:], "little")


def group_key(key: bytes, mask: int) -> bytes:
    """Returns the key of one group's part of a block, in a model that has several KV cache groups."""
    return (int.from_bytes(key, "little") ^ mask).to_bytes(KEY_BYTES, "little")


def short_group_key(short: int, group_index: int) -> int:
    """Returns the short form of `group_key`, which a router can so derive from a block's short key alone."""
    return short ^ group_index
