"""The format of a stored block: a header, and then the block's bytes.

docs/kv.md describes it. A store outlives the nodes that wrote it, so every release must be able to read version 1.
"""

import struct
import zlib

VERSION = 1
_MAGIC = b"BATONKV\0"
# The header holds the magic, the version, the payload's CRC-32, the block's key and the payload's size.
_HEADER = struct.Struct("<8sII32sQ")


class BadBlock(ValueError):
    """A stored block is damaged, or is not the one that was asked for."""


def encode_block(key: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(payload), key, len(payload)) + payload


def decode_block(key: bytes, data: bytes, block_bytes: int) -> memoryview:
    """Returns the payload, or raises BadBlock."""
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise BadBlock("it has no header")
    _, version, checksum, stored_key, payload_bytes = _HEADER.unpack_from(data)
    payload = memoryview(data)[_HEADER.size :]
    if version != VERSION:
        raise BadBlock(f"its format version is {version}, and this release reads {VERSION}")
    if stored_key != key:
        raise BadBlock("it belongs to another key")
    if len(payload) != block_bytes or payload_bytes != block_bytes:
        raise BadBlock(f"it has {len(payload)} bytes instead of {block_bytes}")
    if zlib.crc32(payload) != checksum:
        raise BadBlock("its checksum is wrong")
    return payload
