"""A directory in Redis: a sorted set of members, scored by the server's clock. Heartbeats rebuild all of it."""

import contextlib
import secrets
import time
from typing import TYPE_CHECKING, Any

from common_engine.protocol.membership import HEARTBEAT_SECONDS, LISTED_SECONDS, Member
from kv_store.locations import redis_errors_as_os_errors

if TYPE_CHECKING:
    from redis import Redis


class RedisDirectory:
    def __init__(self, client: "Redis", cluster_name: str) -> None:
        self._client: Any = client
        self._members_key = f"baton:{{{cluster_name}}}:members"
        self._token_key = f"baton:{{{cluster_name}}}:token"
        self._token: str | None = None

    @redis_errors_as_os_errors()
    def announce(self, member: Member) -> None:
        now = self._now()
        self._client.zadd(self._members_key, {member.to_json(): now})
        self._client.zremrangebyscore(self._members_key, "-inf", now - LISTED_SECONDS)
        self._restore_token()

    @redis_errors_as_os_errors()
    def withdraw(self, member: Member) -> None:
        self._client.zrem(self._members_key, member.to_json())

    @redis_errors_as_os_errors()
    def members(self) -> list[Member]:
        records = self._client.zrangebyscore(self._members_key, self._now() - LISTED_SECONDS, "+inf")
        self._restore_token()
        return sorted(filter(None, map(Member.from_json, records)), key=lambda member: member.start_id)

    @redis_errors_as_os_errors()
    def shared_token(self) -> str:
        # If Redis has just restarted empty, those who hold the token are about to put it back.
        while not self._client.exists(self._token_key) and self._uptime() <= 2 * HEARTBEAT_SECONDS:
            time.sleep(0.1)
        self._client.set(self._token_key, secrets.token_urlsafe(32), nx=True)
        self._token = token = str(self._client.get(self._token_key).decode())
        return token

    def _restore_token(self) -> None:
        if self._token:
            self._client.set(self._token_key, self._token, nx=True)

    def _now(self) -> float:
        seconds, microseconds = self._client.time()
        return float(seconds + microseconds / 1e6)

    def _uptime(self) -> float:
        from redis import ResponseError

        with contextlib.suppress(ResponseError):  # an access list may forbid INFO
            return float(self._client.info("server")["uptime_in_seconds"])
        return float("inf")
