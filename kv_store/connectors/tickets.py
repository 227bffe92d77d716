"""A ticket has a line of JSON for each of the source's workers, with its shard and the way to it."""

import json
from typing import Any, NamedTuple

from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.interface import TransferError


class Source(NamedTuple):
    shard: KVShard  # that it holds
    part: KVShard  # that the reader takes from it
    fields: dict[str, Any]


def write_ticket(shard: KVShard, **fields: Any) -> bytes:
    return json.dumps({"shard": shard, **fields}).encode() + b"\n"


def read_ticket(ticket: bytes, wanted: KVShard) -> list[Source]:
    """The workers that between them hold `wanted`, each part once."""
    holders = {KVShard(*fields["shard"]): fields for fields in map(json.loads, ticket.splitlines())}
    sources = [Source(shard, part, fields) for shard, fields in holders.items() if (part := shard.overlap(wanted))]
    if sum(source.part.pages for source in sources) != wanted.pages:
        raise TransferError("the source did not offer every head and layer")
    return sources
