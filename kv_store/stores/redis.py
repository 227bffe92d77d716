"""A store in Redis, which may be the same server that holds the directory.

It has three keys: a hash of the blocks, a sorted set that orders them by last use, and a hash of counters, such as
the blocks' total size. Lua scripts keep the three consistent. If Redis itself evicts one of them, the store starts
again from empty.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kv_store.locations import redis_errors_as_os_errors

if TYPE_CHECKING:
    from redis import Redis

# Every script starts with this.
_PRELUDE = """
local blocks = KEYS[1]
local uses = KEYS[2]
local counters = KEYS[3]
local function counter(name) return tonumber(redis.call('HGET', counters, name) or 0) end
local function now() return tonumber(redis.call('TIME')[1]) end

-- Redis checks its memory limit only at a script's first write, so this probe comes first. It sets a key only if
-- that exists, which it never does.
local probe = redis.pcall('SET', KEYS[4], '', 'XX')
local is_full = type(probe) == 'table' and probe.err:find('OOM') ~= nil
local was_evicted = redis.call('HLEN', blocks) ~= redis.call('ZCARD', uses)
local stored_bytes = counter('bytes')
if was_evicted or redis.call('EXISTS', counters) == 0 then
  redis.call('UNLINK', blocks, uses, counters)
end

-- The store's size when Redis ran out of memory reveals the server's limit, even where INFO is denied. That figure is
-- forgotten after ten minutes, since the limit may have been raised.
if (is_full or was_evicted) and stored_bytes > 0 then
  -- A full Redis allows a delete, and after that first write it lets the script's other writes through.
  redis.call('HDEL', counters, 'limit')
  redis.call('HSET', counters, 'limit', stored_bytes, 'limit_expires', now() + 600)
end

local function remove(key)
  local size = redis.call('HSTRLEN', blocks, key)
  redis.call('HDEL', blocks, key)
  redis.call('ZREM', uses, key)
  if size > 0 then redis.call('HINCRBY', counters, 'bytes', -size) end
  return size
end
local function mark_used(key) redis.call('ZADD', uses, redis.call('HINCRBY', counters, 'clock', 1), key) end
"""
# Eviction keeps a quarter of the server's memory limit free, so that blocks never crowd out the nodes' heartbeats.
_EVICTION = """
local memory = redis.pcall('INFO', 'memory')
local maxmemory = type(memory) == 'string' and tonumber(memory:match('\\nmaxmemory:(%d+)'))

local function make_room(needed, capacity)
  if counter('limit_expires') > now() then capacity = math.min(capacity, 0.75 * counter('limit')) end
  local excess = counter('bytes') + needed - capacity
  if maxmemory and maxmemory > 0 then
    excess = math.max(excess, tonumber(memory:match('used_memory:(%d+)')) + needed - 0.75 * maxmemory)
  end
  while excess > 0 do
    local oldest = redis.call('ZRANGE', uses, 0, 0)[1]
    if not oldest then return false end
    excess = excess - remove(oldest)
  end
  return true
end
"""
# If the server does not tell its memory limit, this returns how much the store has grown since _CHECK_HEADROOM
# last ran. Otherwise it returns 0.
_PUT = """
local key = ARGV[1]
local data = ARGV[2]
local capacity = tonumber(ARGV[3])
if is_full and stored_bytes == 0 then return probe end
remove(key)
if not make_room(#data, capacity) then return 0 end
redis.call('HSET', blocks, key, data)
local bytes = redis.call('HINCRBY', counters, 'bytes', #data)
mark_used(key)
if bytes < counter('checked') then redis.call('HSET', counters, 'checked', bytes) end
return maxmemory and 0 or bytes - counter('checked')
"""
# Redis counts a command's arguments as used memory. This script is sent with a large unused argument, so its probe
# finds the server full while that much room is still left for heartbeats.
_CHECK_HEADROOM = """
make_room(0, math.huge)
redis.call('HSET', counters, 'checked', counter('bytes'))
"""
_HEADROOM_BYTES = 1 << 20
_TOUCH = """
local found = {}
for i = #ARGV, 1, -1 do
  found[i] = redis.call('HEXISTS', blocks, ARGV[i])
  if found[i] == 1 then mark_used(ARGV[i]) end
end
return found
"""
_DELETE = "remove(ARGV[1])"


class RedisStore:
    def __init__(self, client: "Redis", cluster_name: str, capacity_bytes: int) -> None:
        self._client: Any = client
        self._capacity_bytes = capacity_bytes
        prefix = f"baton:{{{cluster_name}}}:kv:"
        self._blocks_key = f"{prefix}blocks"
        self._script_keys = [self._blocks_key, f"{prefix}uses", f"{prefix}counters", f"{prefix}probe"]

    @redis_errors_as_os_errors()
    def put(self, key: bytes, data: bytes) -> None:
        if len(data) > self._capacity_bytes:
            return
        unchecked_bytes = self._run_script(_EVICTION + _PUT, key, data, self._capacity_bytes)
        if unchecked_bytes > _HEADROOM_BYTES // 2:
            self._run_script(_EVICTION + _CHECK_HEADROOM, bytes(_HEADROOM_BYTES))

    @redis_errors_as_os_errors()
    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        # Blocks are fetched one at a time, because Redis serves nobody else while it builds a large reply.
        values = (self._client.hget(self._blocks_key, key) for key in keys)
        return list(itertools.takewhile(lambda value: value is not None, values))

    @redis_errors_as_os_errors()
    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(found) for found in self._run_script(_TOUCH, *keys)]

    @redis_errors_as_os_errors()
    def delete(self, key: bytes) -> None:
        self._run_script(_DELETE, key)

    def _run_script(self, script: str, *arguments: bytes | int) -> Any:
        # The script is sent whole, because a retry may reach a new primary that has never seen it.
        return self._client.eval(_PRELUDE + script, len(self._script_keys), *self._script_keys, *arguments)
