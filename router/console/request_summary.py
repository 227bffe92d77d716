"""What the console shows of one request: its line in the log, and the failovers of its first prompt."""

import time
from collections.abc import Mapping, Sequence

from router.api.interface import Json
from router.http.access import RequestContext
from router.http.errors import CLIENT_LEFT
from router.metrics.model_metrics import slo_outcome
from router.streams.stats import Failover, Timeline


def describe_request(
    context: RequestContext, generation_fields: Mapping[str, str | int], timelines: Sequence[Timeline]
) -> Json:
    seconds = time.monotonic() - context.arrival_time
    failovers = timelines[0].failovers if timelines else []
    return {
        **context.log_fields,
        **generation_fields,
        "id": context.id,
        "arrival": f"{context.arrival_time!r} {context.id}",  # A client may give several requests one id.
        "arrived_at": time.time() - seconds,
        "route": context.route,
        "key": context.key.name,
        "status": context.status,
        "outcome": slo_outcome(context.status or CLIENT_LEFT, timelines, seconds),
        "ms": 1e3 * seconds,
        "failovers": [_describe_failover(failover, context.arrival_time) for failover in failovers],
    }


def _describe_failover(failover: Failover, arrival_time: float) -> Json:
    at_ms = 1e3 * (failover.left_at - arrival_time)
    return {"at_ms": at_ms, "from": failover.source, "to": failover.target, "cause": failover.cause}
