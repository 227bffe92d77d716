"""gRPC's standard health check, for Kubernetes' probes. It needs no cluster token, and tells nothing else."""

from collections.abc import Callable, Mapping
from typing import Any

import grpc

# The standard's two messages have one field each, number 1, as these do. So a node needs no further package.
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

from common_engine.protocol.rpc import HEALTH_SERVICE

_SERVING, _NOT_SERVING = 1, 2


def add_health_checks(server: grpc.aio.Server, checks: Mapping[str, Callable[[], bool]]) -> None:
    """`checks` go by the service name that a probe gives."""

    async def check(service: StringValue, context: Any) -> Int32Value:
        if service.value not in checks:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such check")
        return Int32Value(value=_SERVING if checks[service.value]() else _NOT_SERVING)

    handler = grpc.unary_unary_rpc_method_handler(check, StringValue.FromString, Int32Value.SerializeToString)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(HEALTH_SERVICE, {"Check": handler})])
