"""A stored block: a header and the block's bytes. docs/kv.md describes it. Every release must read version 1."""

import struct
import zlib

VERSION = 1
_MAGIC = b"BATONKV\0"
_HEADER = struct.Struct("<8sII32sQ")  # magic, version, CRC-32 of the payload, key, size of the payload


class BadBlock(ValueError):
    pass


def encode_block(key: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, zlib.crc32(payload), key, len(payload)) + payload


def decode_block(key: bytes, data: bytes, size: int) -> memoryview:
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise BadBlock("it has no header")
    _, version, checksum, stored_key, stored_size = _HEADER.unpack_from(data)
    payload = memoryview(data)[_HEADER.size :]
    if version != VERSION:
        raise BadBlock(f"its format version is {version}, and this release reads {VERSION}")
    if stored_key != key:
        raise BadBlock("it belongs to another key")
    if not len(payload) == stored_size == size:
        raise BadBlock(f"it has {len(payload)} bytes instead of {size}")
    if zlib.crc32(payload) != checksum:
        raise BadBlock("its checksum is wrong")
    return payload
