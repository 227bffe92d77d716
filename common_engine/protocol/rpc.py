"""gRPC channels and servers that carry the cluster token, and keep-alives that end a dead peer's calls."""

import hmac
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from common_engine.protocol.membership import ClusterToken

HEALTH_SERVICE = "grpc.health.v1.Health"
_TOKEN_KEY = "x-baton-cluster-token"
_START_ID_KEY = "x-baton-start-id"
_OPTIONS = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 4_000),
    ("grpc.http2.ping_timeout_ms", 4_000),
    # A call can be silent for minutes while a prompt waits, and neither side may take offence at pings.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_receive_message_length", 256 << 20),
]
_CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_OPTIONS + _CHANNEL_OPTIONS)


def credentials(token: str, start_id: str = "") -> tuple[tuple[str, str], ...]:
    """A call's metadata. With a start id, any other node that has come to listen at the address refuses the call."""
    return ((_TOKEN_KEY, token), (_START_ID_KEY, start_id)) if start_id else ((_TOKEN_KEY, token),)


def new_server(token: ClusterToken, start_id: str) -> grpc.aio.Server:
    # By default a second process could bind the same port, and the two would split the calls.
    return grpc.aio.server(interceptors=[_CallerCheck(token, start_id)], options=[*_OPTIONS, ("grpc.so_reuseport", 0)])


def describe(error: BaseException) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return str(error.details())
    return str(error) or type(error).__name__


class _CallerCheck(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    def __init__(self, token: ClusterToken, start_id: str) -> None:
        self._token = token
        self._start_id = start_id

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata)
        pairs = itertools.product(metadata.get(_TOKEN_KEY, "").encode().split(), self._token().encode().split())
        is_probe = details.method == f"/{HEALTH_SERVICE}/Check"
        if not (is_probe or any(hmac.compare_digest(theirs, ours) for theirs, ours in pairs)):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the cluster token is wrong; check --cluster-token")
        if metadata.get(_START_ID_KEY, self._start_id) != self._start_id:
            return _refusal(grpc.StatusCode.FAILED_PRECONDITION, "another node has taken its address")
        return await continuation(details)


def _refusal(code: grpc.StatusCode, reason: str) -> Any:
    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)
