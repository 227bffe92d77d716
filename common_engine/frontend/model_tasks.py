"""What a client can ask of a model. The names are those of vLLM."""

from typing import Literal

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.pooler import PoolerConfig
from common_engine.support.errors import RequestError

ENCODER_DECODER_TYPES = ("t5", "whisper")
ModelTask = Literal["generate", "embed", "score", "classify", "transcription"]
_WHERE_TO_ASK: dict[ModelTask, str] = {
    "generate": "/v1/completions, /v1/chat/completions, /v1/responses",
    "embed": "/v1/embeddings",
    "score": "/v1/rerank, /v1/score",
    "classify": "/classify",
    "transcription": "/v1/audio/transcriptions, /v1/audio/translations",
}


def tasks_of(checkpoint: Checkpoint, pooler: PoolerConfig | None) -> tuple[ModelTask, ...]:
    if pooler is None:
        return ("transcription",) if checkpoint.json("config.json").get("model_type") == "whisper" else ("generate",)
    if not pooler.labels:
        return "embed", "score"
    return ("classify", "score") if len(pooler.labels) == 1 else ("classify",)


def check_task(task: ModelTask, tasks: tuple[ModelTask, ...]) -> None:
    if task not in tasks:
        offered = " and ".join(f"{each} ({_WHERE_TO_ASK[each]})" for each in tasks)
        raise RequestError(f"This model lacks the task {task}. It has {offered}.", "model", code="unsupported_task")
