"""A store in Redis: a hash of blocks, a sorted set of their last uses, and their total size.

Scripts keep the three in step. Should Redis itself evict one of them, the store starts afresh.
"""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kv_store.locations import redis_errors_as_os_errors

if TYPE_CHECKING:
    from redis import Redis

_PRELUDE = """
local blocks, uses, counters = KEYS[1], KEYS[2], KEYS[3]
local function counter(name) return tonumber(redis.call('HGET', counters, name) or 0) end
local function now() return tonumber(redis.call('TIME')[1]) end

-- Redis checks its memory only at a script's first write, so this comes first. Its key never exists, so it is a no-op.
local probe = redis.pcall('SET', KEYS[4], '', 'XX')
local is_full = type(probe) == 'table' and probe.err:find('OOM') ~= nil
local was_evicted = redis.call('HLEN', blocks) ~= redis.call('ZCARD', uses)
local held = counter('bytes')
if was_evicted or redis.call('EXISTS', counters) == 0 then
  redis.call('UNLINK', blocks, uses, counters)
end

-- What the store held when Redis ran out shows its limit even where INFO is denied. The figure is forgotten after
-- ten minutes, since the limit may have been raised.
if (is_full or was_evicted) and held > 0 then
  -- Deleting is allowed in a full Redis, and lets the script's later writes through.
  redis.call('HDEL', counters, 'limit')
  redis.call('HSET', counters, 'limit', held, 'limit_expires', now() + 600)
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
# A quarter of the server's own limit stays free, so that blocks never crowd out heartbeats.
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
# Where the server does not tell its limit, this returns how much the store has grown since headroom was last checked.
_PUT = """
local key, data, capacity = ARGV[1], ARGV[2], tonumber(ARGV[3])
if is_full and held == 0 then return probe end
remove(key)
if not make_room(#data, capacity) then return 0 end
redis.call('HSET', blocks, key, data)
local bytes = redis.call('HINCRBY', counters, 'bytes', #data)
mark_used(key)
if bytes < counter('checked') then redis.call('HSET', counters, 'checked', bytes) end
return maxmemory and 0 or bytes - counter('checked')
"""
# Redis counts a command's arguments as used memory. So a script with a large unused argument finds the server full
# while that much room is still left for heartbeats.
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
    def __init__(self, client: "Redis", cluster_name: str, capacity: int) -> None:
        self._client: Any = client
        self._capacity = capacity
        self._keys = [f"baton:{{{cluster_name}}}:kv:{name}" for name in ("blocks", "uses", "counters", "probe")]

    @redis_errors_as_os_errors()
    def put(self, key: bytes, data: bytes) -> None:
        if len(data) > self._capacity:
            return
        growth = self._run(_EVICTION + _PUT, key, data, self._capacity)
        if growth > _HEADROOM_BYTES // 2:
            self._run(_EVICTION + _CHECK_HEADROOM, bytes(_HEADROOM_BYTES))

    @redis_errors_as_os_errors()
    def get(self, keys: Sequence[bytes]) -> list[bytes]:
        # One at a time: the server answers nobody else while it builds a large reply.
        values = (self._client.hget(self._keys[0], key) for key in keys)
        return list(itertools.takewhile(lambda value: value is not None, values))

    @redis_errors_as_os_errors()
    def touch(self, keys: Sequence[bytes]) -> list[bool]:
        return [bool(found) for found in self._run(_TOUCH, *keys)]

    @redis_errors_as_os_errors()
    def delete(self, key: bytes) -> None:
        self._run(_DELETE, key)

    def _run(self, script: str, *arguments: bytes | int) -> Any:
        # The script is sent whole, because a retry may reach a new primary that has never seen it.
        return self._client.eval(_PRELUDE + script, len(self._keys), *self._keys, *arguments)
