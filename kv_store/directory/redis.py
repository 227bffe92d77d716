"""A directory in Redis. The members are a sorted set, scored by the server's time at their last heartbeat.

If Redis restarts empty, the heartbeats restore both the members and the shared token.
"""

import secrets
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from common_engine.protocol.membership import MEMBER_TTL_SECONDS, Member
from kv_store.locations import redis_errors_as_os_errors

if TYPE_CHECKING:
    from redis import Redis

_MAX_TOKENS = 4


class RedisDirectory:
    def __init__(self, client: "Redis", cluster_name: str) -> None:
        self._client: Any = client
        self._prefix = f"baton:{{{cluster_name}}}:"
        self._members_key = f"{self._prefix}members"
        # These are the shared tokens that this process has seen, newest first. It has none if it was given a token.
        self._tokens: list[str] = []

    @redis_errors_as_os_errors()
    def announce(self, member: Member) -> None:
        now = self._server_time()
        self._client.zadd(self._members_key, {member.to_json(): now})
        self._remove_expired_members(now)
        self._refresh_token()

    @redis_errors_as_os_errors()
    def withdraw(self, member: Member) -> None:
        self._client.zrem(self._members_key, member.to_json())

    @redis_errors_as_os_errors()
    def members(self) -> list[Member]:
        # Readers remove members too, because only a write reveals that the server has become a replica.
        self._remove_expired_members(self._server_time())
        records = self._client.zrange(self._members_key, 0, -1)
        self._refresh_token()
        members = [member for member in map(Member.from_json, records) if member is not None]
        return sorted(members, key=lambda member: member.start_id)

    def shared_token(self) -> str:
        if not self._tokens:
            self._agree_on_token(proposal=secrets.token_urlsafe(32))
        return " ".join(self._tokens)

    @redis_errors_as_os_errors()
    def get(self, key: str) -> str | None:
        value: bytes | None = self._client.get(self._prefix + key)
        return None if value is None else value.decode()

    @redis_errors_as_os_errors()
    def put(self, key: str, value: str, seconds: float) -> None:
        self._client.set(self._prefix + key, value, px=round(seconds * 1000))

    @redis_errors_as_os_errors()
    def lease(self, key: str, value: str, seconds: float) -> str:
        ttl_ms = round(seconds * 1000)
        holder = self._get_or_set(key, value, ttl_ms)
        if holder == value:
            self._client.pexpire(self._prefix + key, ttl_ms)
        return holder

    @redis_errors_as_os_errors()
    def increment(
        self, key: str, amounts: Mapping[str, int], stale_names: Collection[str], seconds: float
    ) -> dict[str, int]:
        key = self._prefix + key
        transaction = self._client.pipeline()
        for name, amount in amounts.items():
            transaction.hincrby(key, name, amount)
        if stale_names:
            transaction.hdel(key, *stale_names)
        transaction.pexpire(key, round(seconds * 1000))
        transaction.hgetall(key)
        *_, counts = transaction.execute()
        return {name.decode(): int(count) for name, count in counts.items()}

    def _remove_expired_members(self, now: float) -> None:
        self._client.zremrangebyscore(self._members_key, "-inf", now - MEMBER_TTL_SECONDS)

    def _refresh_token(self) -> None:
        """After Redis has restarted empty, the first process to arrive sets the token, and the others adopt it."""
        if self._tokens:
            self._agree_on_token(proposal=self._tokens[0])

    @redis_errors_as_os_errors()
    def _agree_on_token(self, proposal: str) -> None:
        agreed = self._get_or_set("token", proposal)
        older = [token for token in self._tokens if token != agreed]
        self._tokens = [agreed, *older][:_MAX_TOKENS]

    def _get_or_set(self, key: str, value: str, ttl_ms: int | None = None) -> str:
        """It reads first, so that a Redis which refuses writes still gives out what it has."""
        while True:
            current = self.get(key)
            if current is not None:
                return current
            if self._client.set(self._prefix + key, value, nx=True, px=ttl_ms):
                return value

    def _server_time(self) -> float:
        seconds, microseconds = self._client.time()
        return float(seconds + microseconds / 1e6)
