"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import html
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, Strict

from common_engine.frontend.multimodal.transcript import Segment, SpeechTask, Transcript
from common_engine.protocol.params import SamplingParams
from common_engine.support.errors import RequestError
from router.api.form_data import parse_form
from router.api.interface import Body, Json, PreparedTranscription, UnsupportedFields
from router.api.lazy_json import json_parts, server_sent_event
from router.api.openai.protocol import error_body
from router.api.served_models import ServedModel

ResponseFormat = Literal["json", "text", "verbose_json", "srt", "vtt"]
_SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty"}
_SAMPLING_FIELDS |= {"presence_penalty", "frequency_penalty"}


class AudioBody(Body):
    content_type: ClassVar[str] = "multipart/form-data"
    unsupported: ClassVar[UnsupportedFields] = {
        "chunking_strategy": ("auto",),
        "include": (),
        "known_speaker_names": (),
        "max_completion_tokens": (),
        "to_language": ("en",),
        "use_beam_search": ("false", "False"),
    }

    file: Annotated[bytes, Strict()]
    language: str = ""
    prompt: str = ""
    response_format: ResponseFormat = "json"
    timestamp_granularities: Annotated[list[Literal["segment"]], Field(fail_fast=True)] | None = None
    stream: bool = False
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def decode(cls, data: bytes, content_type: str) -> Any:
        return parse_form(data, content_type)


def prepare_transcription(body: AudioBody, model: ServedModel) -> PreparedTranscription:
    return _prepare(body, model, "transcribe")


def prepare_translation(body: AudioBody, model: ServedModel) -> PreparedTranscription:
    return _prepare(body, model, "translate")


def _prepare(body: AudioBody, model: ServedModel, task: SpeechTask) -> PreparedTranscription:
    speech = model.input_processor.speech
    if body.stream and body.response_format not in ("json", "text"):
        raise RequestError("stream needs the response_format json or text.", "stream")
    language = speech.check_language(body.language, task)
    speech.check_recording(body.file)
    params = SamplingParams(
        **body.model_dump(include=_SAMPLING_FIELDS, exclude_none=True),
        logit_bias=speech.logit_bias(),
        logprobs=0,
        min_tokens=1,
        max_tokens=None,
    )
    return PreparedTranscription(
        model_id=model.id,
        recording=body.file,
        task=task,
        language=language,
        context_token_ids=speech.context_token_ids(body.prompt, model.limits.context),
        has_timestamps=body.response_format not in ("json", "text"),
        params=params,
        is_streamed=body.stream,
        reply=AudioReply(model.name_in_reply(body.model), body.response_format, task),
    )


@dataclass(frozen=True)
class AudioReply:
    model: str
    response_format: ResponseFormat
    task: SpeechTask

    @property
    def content_type(self) -> str:
        return "application/json" if self.response_format.endswith("json") else "text/plain; charset=utf-8"

    def stream(self, text: str) -> Iterator[bytes]:
        return server_sent_event({"type": "transcript.text.delta", "delta": text})

    def end_stream(self, transcript: Transcript) -> Iterator[bytes]:
        yield from server_sent_event({"type": "transcript.text.done", "text": transcript.text})
        yield b"data: [DONE]\n\n"

    def fail_stream(self, error: RequestError) -> Iterator[bytes]:
        return server_sent_event(error_body(error))

    def whole(self, transcript: Transcript) -> Iterator[bytes]:
        if self.response_format == "text":
            yield f"{transcript.text}\n".encode()
        elif self.response_format in ("srt", "vtt"):
            yield from (cue.encode() for cue in self._subtitles(transcript.segments))
        else:
            yield from json_parts(self._json(transcript))

    def _json(self, transcript: Transcript) -> Json:
        fields = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
        if self.response_format == "json":
            return fields
        segments = (self._segment_fields(index, segment) for index, segment in enumerate(transcript.segments))
        details = {"task": self.task, "language": transcript.language_name, "duration": transcript.duration}
        return fields | details | {"segments": segments}

    def _segment_fields(self, index: int, segment: Segment) -> Json:
        text_bytes = segment.text.encode()
        return {
            "id": index,
            "seek": round(100 * segment.window_start),  # OpenAI counts frames of the spectrogram.
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids,
            "temperature": segment.temperature,
            "avg_logprob": segment.mean_logprob,
            "compression_ratio": len(text_bytes) / len(zlib.compress(text_bytes)),
        }

    def _subtitles(self, segments: list[Segment]) -> Iterator[str]:
        is_vtt = self.response_format == "vtt"
        if is_vtt:
            yield "WEBVTT\n\n"
        for number, segment in enumerate(segments, 1):
            start, end = (_clock_time(seconds, "." if is_vtt else ",") for seconds in (segment.start, segment.end))
            # A blank line would end the cue, and an arrow would start another.
            text = " ".join(segment.text.split()).replace("-->", "->")
            if is_vtt:
                yield f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"
            else:
                yield f"{number}\n{start} --> {end}\n{text}\n\n"


def _clock_time(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
