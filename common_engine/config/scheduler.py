"""The limits within which the scheduler builds each step's batch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from common_engine.config.fields import Settings, setting

# `with_device` replaces None with the device's default before an engine is built, so engine code reads plain ints.
if TYPE_CHECKING:
    IntOrDeviceDefault = int
else:
    IntOrDeviceDefault = int | None


class BatchLimits(NamedTuple):
    max_num_seqs: int
    max_num_batched_tokens: int


CPU_BATCH_LIMITS = BatchLimits(128, 512)
_GPU_BATCH_LIMITS = BatchLimits(256, 2048)
_LARGE_GPU_BATCH_LIMITS = BatchLimits(1024, 8192)
_LARGE_GPU_BYTES = 70 << 30


def gpu_batch_limits(name: str, memory_bytes: float) -> BatchLimits:
    """Returns the defaults of vLLM's server for this GPU. vLLM found that the larger ones slow an A100 down."""
    is_large = memory_bytes >= _LARGE_GPU_BYTES and "a100" not in name.lower()
    return _LARGE_GPU_BATCH_LIMITS if is_large else _GPU_BATCH_LIMITS


def _describe_defaults(name: str) -> str:
    cpu, gpu, large_gpu = (
        getattr(limits, name) for limits in (CPU_BATCH_LIMITS, _GPU_BATCH_LIMITS, _LARGE_GPU_BATCH_LIMITS)
    )
    return f"The default is {cpu} on a CPU, and {gpu} or {large_gpu} on a GPU, by its size (docs/gpus.md)."


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(Settings):
    max_model_len: int | None = setting(
        None, "The context length: prompt plus output tokens. The default is the model's own.", minimum=2
    )
    max_num_seqs: IntOrDeviceDefault = setting(
        None,
        f"The maximum number of sequences that a node runs at once. {_describe_defaults('max_num_seqs')}",
        minimum=1,
    )
    max_num_batched_tokens: IntOrDeviceDefault = setting(
        None,
        "The token budget of a step. A longer prompt is prefilled in chunks. "
        f"{_describe_defaults('max_num_batched_tokens')}",
        minimum=1,
    )
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "priority orders requests by their `priority`, lowest first, then by deadline. fcfs by arrival."
    )
