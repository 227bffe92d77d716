"""Chooses the step-time model by which each node is priced, so that noise and poor calibrations skew no load."""

import math
from collections.abc import Sequence

from common_engine.scheduler.step_time import StepTime
from router.placement.node_view import NodeView

# Nodes count as equally fast if the logarithms of their step times differ by less than this, which is about 20%.
_STEP_TIME_NOISE = 0.2


def placement_step_times(pool: Sequence[NodeView], reported: list[StepTime]) -> list[StepTime]:
    """Returns the step-time model that placement should use for each node of a pool, given those that they report.

    A new node is assumed to be as fast as a measured one. Otherwise a poor calibration would keep work away from it,
    and it would never be measured.
    """
    pairs = list(zip(pool, reported, strict=True))
    measured = [model for node, model in pairs if node.is_measured]
    if measured:
        reported = [model if node.is_measured else measured[0] for node, model in pairs]
    return merge_similar(reported)


def unmeasured_prefill_step_time(calibrated: StepTime, similar_decode_nodes: Sequence[NodeView]) -> StepTime:
    """Returns the step-time model for a prefill node in a pool that has no measured node.

    It is assumed to be at least as fast as the first decode node that is configured like it. Otherwise a disturbed
    calibration would keep every prompt away from it, and it would never be measured.
    """
    if not similar_decode_nodes:
        return calibrated
    return min(calibrated, similar_decode_nodes[0].step_time, key=_typical_prefill_seconds)


def _typical_prefill_seconds(model: StepTime) -> float:
    return model.prefill_seconds(0, 1024, 512)


def merge_similar(models: list[StepTime]) -> list[StepTime]:
    """Replaces each model by the first that is similar to it.

    Identical nodes never measure quite the same, but should still get equal shares of the load.
    """
    distinct: list[tuple[StepTime, float, float]] = []
    merged = []
    for model in models:
        log_decode = math.log(max(model.token_seconds(8, 512), 1e-9))
        log_prefill = math.log(max(_typical_prefill_seconds(model), 1e-9))
        for other, other_decode, other_prefill in distinct:
            if max(abs(other_decode - log_decode), abs(other_prefill - log_prefill)) < _STEP_TIME_NOISE:
                merged.append(other)
                break
        else:
            distinct.append((model, log_decode, log_prefill))
            merged.append(model)
    return merged
