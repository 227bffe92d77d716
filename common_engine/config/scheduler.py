"""The limits within which the scheduler builds each step's batch."""

from dataclasses import dataclass
from typing import Literal

from common_engine.config.fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(Settings):
    max_model_len: int | None = setting(
        None, "The context length: prompt plus output tokens. The default is the model's own.", minimum=2
    )
    max_num_seqs: int = setting(128, "The maximum number of sequences that a node runs at once.", minimum=1)
    max_num_batched_tokens: int = setting(
        512, "The token budget of a step. A longer prompt is prefilled in chunks.", minimum=1
    )
    scheduling_policy: Literal["priority", "fcfs"] = setting(
        "priority", "priority orders requests by their `priority`, lowest first, then by deadline. fcfs by arrival."
    )
