"""The ticket of the TCP and NIXL connectors.

It has one line of JSON for each of the producer's workers, which gives that worker's shard and says how to reach it.
So the tickets of several workers can simply be concatenated. Nodes of adjacent releases read each other's tickets.
"""

import json
from typing import Any, NamedTuple

from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.interface import TransferError


class RemoteShard(NamedTuple):
    """One of the producer's workers, which holds `shard`. The consumer reads `part` from it."""

    shard: KVShard
    part: KVShard
    fields: dict[str, Any]  # This is the worker's whole line of the ticket.


def encode_ticket(shard: KVShard, **fields: Any) -> bytes:
    return json.dumps({"shard": shard, **fields}).encode() + b"\n"


def decode_ticket(ticket: bytes, local_shard: KVShard) -> list[RemoteShard]:
    """Returns the workers that together hold `local_shard`. Of workers that replicate a shard, it picks one."""
    fields_by_shard = {KVShard(*fields["shard"]): fields for fields in map(json.loads, ticket.splitlines())}
    remotes = []
    for shard, fields in fields_by_shard.items():
        part = shard.overlap(local_shard)
        if part is not None:
            remotes.append(RemoteShard(shard, part, fields))
    if sum(remote.part.num_pages for remote in remotes) != local_shard.num_pages:
        raise TransferError("the producer did not offer every head and layer")
    return remotes
