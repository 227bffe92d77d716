"""A directory in Redis: a sorted set of members, scored by the server's clock. Heartbeats rebuild all of it."""

import secrets
from typing import TYPE_CHECKING, Any

from common_engine.protocol.membership import LISTED_SECONDS, Member
from kv_store.locations import redis_errors_as_os_errors

if TYPE_CHECKING:
    from redis import Redis

_TOKENS_KEPT = 4


class RedisDirectory:
    def __init__(self, client: "Redis", cluster_name: str) -> None:
        self._client: Any = client
        self._prefix = f"baton:{{{cluster_name}}}:"
        self._members_key = f"{self._prefix}members"
        self._tokens: list[str] = []  # the newest first

    @redis_errors_as_os_errors()
    def announce(self, member: Member) -> None:
        now = self._now()
        self._client.zadd(self._members_key, {member.to_json(): now})
        self._client.zremrangebyscore(self._members_key, "-inf", now - LISTED_SECONDS)
        self._agree_on_token(self._tokens)

    @redis_errors_as_os_errors()
    def withdraw(self, member: Member) -> None:
        self._client.zrem(self._members_key, member.to_json())

    @redis_errors_as_os_errors()
    def members(self) -> list[Member]:
        # Readers prune too, because only a write reveals that the server has become a replica.
        self._client.zremrangebyscore(self._members_key, "-inf", self._now() - LISTED_SECONDS)
        records = self._client.zrange(self._members_key, 0, -1)
        self._agree_on_token(self._tokens)
        return sorted(filter(None, map(Member.from_json, records)), key=lambda member: member.start_id)

    def shared_token(self) -> str:
        if not self._tokens:
            self._agree_on_token([secrets.token_urlsafe(32)])
        return " ".join(self._tokens)

    @redis_errors_as_os_errors()
    def get(self, key: str) -> str | None:
        value = self._client.get(self._prefix + key)
        return None if value is None else str(value.decode())

    @redis_errors_as_os_errors()
    def put(self, key: str, value: str, seconds: float) -> None:
        self._client.set(self._prefix + key, value, px=round(seconds * 1e3))

    @redis_errors_as_os_errors()
    def lease(self, key: str, value: str, seconds: float) -> str:
        holder = self._get_or_set(key, value, round(seconds * 1e3))
        if holder == value:
            self._client.pexpire(self._prefix + key, round(seconds * 1e3))
        return holder

    @redis_errors_as_os_errors()
    def _agree_on_token(self, ours: list[str]) -> None:
        """After Redis has restarted empty, the first to come sets the token, and all the others take it up."""
        if ours:
            agreed = self._get_or_set("token", ours[0])
            self._tokens = list(dict.fromkeys([agreed, *self._tokens]))[:_TOKENS_KEPT]

    def _get_or_set(self, key: str, value: str, milliseconds: int | None = None) -> str:
        """It reads first, so that a Redis that refuses writes still gives out what it has."""
        while (holder := self.get(key)) is None:
            if self._client.set(self._prefix + key, value, nx=True, px=milliseconds):
                return value
        return holder

    def _now(self) -> float:
        seconds, microseconds = self._client.time()
        return float(seconds + microseconds / 1e6)
