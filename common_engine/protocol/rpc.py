"""gRPC channels and servers, with the cluster token, keep-alives that end a dead peer's calls, and health checks."""

import hmac
import itertools
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from common_engine.protocol.membership import ClusterToken

_TOKEN_KEY = "x-baton-cluster-token"
_START_ID_KEY = "x-baton-start-id"
_HEALTH_SERVICE = "grpc.health.v1.Health"
_SERVING = 1
_NOT_SERVING = 2

_COMMON_OPTIONS = [
    ("grpc.keepalive_time_ms", 2_000),
    ("grpc.keepalive_timeout_ms", 4_000),
    ("grpc.http2.ping_timeout_ms", 4_000),
    # A call can be silent for minutes while a prompt waits, so neither side may limit pings on a silent connection.
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_receive_message_length", 256 << 20),
]
_CHANNEL_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]
_SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    # By default a second process could bind the same port, and each would get some of the calls.
    ("grpc.so_reuseport", 0),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)


def credentials(token: str, start_id: str = "") -> tuple[tuple[str, str], ...]:
    """Returns a call's metadata. With a start id, any other node that now listens at the address refuses the call."""
    if start_id:
        return ((_TOKEN_KEY, token), (_START_ID_KEY, start_id))
    return ((_TOKEN_KEY, token),)


def new_server(token: ClusterToken, start_id: str) -> grpc.aio.Server:
    return grpc.aio.server(interceptors=[_AuthInterceptor(token, start_id)], options=_SERVER_OPTIONS)


def add_health_checks(server: grpc.aio.Server, checks: Mapping[str, Callable[[], bool]]) -> None:
    """Serves gRPC's standard health check, for Kubernetes' probes. A probe's service name picks one of `checks`.

    It needs no cluster token, and reveals nothing else. The standard's request and reply have one field each, with
    number 1. So do protobuf's wrapper types, and using those spares nodes the grpcio-health-checking package.
    """

    async def check(service: StringValue, context: Any) -> Int32Value:
        if service.value not in checks:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such check")
        is_healthy = checks[service.value]()
        return Int32Value(value=_SERVING if is_healthy else _NOT_SERVING)

    handler = grpc.unary_unary_rpc_method_handler(
        check, request_deserializer=StringValue.FromString, response_serializer=Int32Value.SerializeToString
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_HEALTH_SERVICE, {"Check": handler})])


def is_invalid_request(error: BaseException) -> bool:
    """Returns whether a node refused a call because of what the client had sent."""
    return isinstance(error, grpc.aio.AioRpcError) and error.code() == grpc.StatusCode.INVALID_ARGUMENT


def describe(error: BaseException) -> str:
    """Returns the cause of a failed call in a few words, since a gRPC error's own text runs to several lines."""
    if isinstance(error, grpc.aio.AioRpcError):
        return str(error.details())
    return str(error) or type(error).__name__


class _AuthInterceptor(grpc.aio.ServerInterceptor):  # type: ignore[misc]
    """Refuses a call that lacks the cluster token, or that was meant for an earlier node at this address."""

    def __init__(self, token: ClusterToken, start_id: str) -> None:
        self._token = token
        self._start_id = start_id

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        metadata = dict(details.invocation_metadata)
        is_health_check = details.method == f"/{_HEALTH_SERVICE}/Check"
        if not is_health_check and not self._shares_a_token(metadata.get(_TOKEN_KEY, "")):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the cluster token is wrong; check --cluster-token")
        if metadata.get(_START_ID_KEY, self._start_id) != self._start_id:
            return _refusal(grpc.StatusCode.FAILED_PRECONDITION, "another node has taken its address")
        return await continuation(details)

    def _shares_a_token(self, caller_tokens: str) -> bool:
        pairs = itertools.product(caller_tokens.encode().split(), self._token().encode().split())
        return any(hmac.compare_digest(theirs, ours) for theirs, ours in pairs)


def _refusal(code: grpc.StatusCode, reason: str) -> Any:
    """Returns a handler that fails a call of any kind."""

    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, reason)

    return grpc.stream_stream_rpc_method_handler(refuse)
