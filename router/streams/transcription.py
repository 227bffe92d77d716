"""Transcribes a recording on the cluster. Each window of it is a stream, so a transcription survives its nodes too."""

import itertools
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from common_engine.frontend.input_processor import EnginePrompt
from common_engine.frontend.multimodal.transcript import Segment, Transcript
from common_engine.frontend.output.choice import PLAIN_TEXT
from common_engine.protocol.events import Token
from common_engine.protocol.params import SamplingParams
from router.api.interface import PreparedTranscription
from router.http.memory import Reservation
from router.models.context import ServedModelContext
from router.services import Services
from router.slo import Slo
from router.streams.generation import Generation, RoutingHints, Stream, build_streams

if TYPE_CHECKING:  # It needs the optional audio libraries.
    from common_engine.frontend.multimodal.audio_files import AudioWindow

# This many windows of one recording run at once.
_BATCH_SIZE = 4
# A window's samples are held as an array, in its request, and in the message to its node.
_COPIES_OF_SAMPLES = 3
_FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


class TranscriptionRunner:
    def __init__(
        self,
        prepared: PreparedTranscription,
        services: Services,
        model: ServedModelContext,
        hints: RoutingHints,
        generation: Generation,
        memory: Reservation,
    ) -> None:
        """`generation` gets the first streams, which are admitted in the name of all, and the usage of all."""
        self.transcript = Transcript()
        self._prepared = prepared
        self._language = prepared.language
        self._pacer = services.pacer
        self._in_thread = partial(services.workers.in_thread, hints.tenant)
        self._model = model
        self._speech = model.input_processor.speech
        self._limits = model.cluster.limits()
        self._hints = hints
        self._first_generation = generation
        self._memory = memory

    async def run(self) -> AsyncIterator[str]:
        """Fills in the transcript, and yields its text piece by piece."""
        windows = self._speech.read_windows(self._prepared.recording)
        has_text = False
        while batch := await self._in_thread(lambda: list(itertools.islice(windows, _BATCH_SIZE))):
            self.transcript.duration = batch[-1].end
            num_bytes = _COPIES_OF_SAMPLES * sum(window.samples.nbytes for window in batch)
            self._memory.grow(num_bytes)
            # Whisper makes words up if it hears nothing.
            text = await self._transcribe([window for window in batch if not window.is_silent])
            self._memory.shrink(num_bytes)
            if text.strip():
                yield text if has_text else text.lstrip()
                has_text = True
        self.transcript.language_name = self._speech.language_names.get(self._language, "")

    async def _transcribe(self, windows: list["AudioWindow"]) -> str:
        if not windows:
            return ""
        prepared = self._prepared
        speech = self._speech
        if not self._language:
            prompt, logit_bias = speech.language_detection()
            params = SamplingParams(temperature=0, max_tokens=1, logit_bias=logit_bias)
            # A full context is about as much output as a batch of windows has.
            admission_params = SamplingParams(max_tokens=self._limits.context - len(prompt))
            [[token]] = await self._generate(windows[:1], prompt, params, admission_params)
            self._language = speech.detected_language(token.token)
        prompt = speech.decoder_prompt(
            prepared.context_token_ids, self._language, prepared.task, has_timestamps=prepared.has_timestamps
        )
        outputs = await self._generate(windows, prompt, prepared.params)
        segments = []
        for window, tokens in zip(windows, outputs, strict=True):
            segments += await self._segments_of(window, prompt, tokens)
        self.transcript.segments += segments
        return "".join(segment.text for segment in segments)

    async def _segments_of(self, window: "AudioWindow", prompt: list[int], tokens: list[Token]) -> list[Segment]:
        """Greedy decoding can repeat a phrase until the context is full. Sampling then breaks out of that loop."""
        params = self._prepared.params
        fallback_temperatures = _FALLBACK_TEMPERATURES if params.temperature == 0 else ()
        for temperature in fallback_temperatures:
            if tokens[-1].finish_reason != "length":
                break
            params = replace(params, temperature=temperature, seed=params.seed or 0)
            [tokens] = await self._generate([window], prompt, params)
        return self._speech.read_segments(tokens, window, params.temperature)

    async def _generate(
        self,
        windows: Sequence["AudioWindow"],
        prompt: list[int],
        params: SamplingParams,
        admission_params: SamplingParams | None = None,
    ) -> list[list[Token]]:
        """The memory of the tokens stays reserved, since the transcript keeps them."""
        is_admitted = bool(self._first_generation.streams)
        generation = Generation(self._memory) if is_admitted else self._first_generation
        hints = replace(self._hints, admission_params=admission_params)
        if is_admitted:
            hints = replace(hints, slo=Slo(), is_admitted=True)
        make_streams = (self._make_stream(window, prompt, params, hints, generation) for window in windows)
        dispatcher = self._model.dispatcher
        try:
            for stream in await build_streams(make_streams, self._in_thread):
                if is_admitted:
                    dispatcher.add_admitted(stream)
                else:
                    await dispatcher.add(stream)
            choices = await generation.wait_for_choices()
        finally:
            await dispatcher.abort(generation.streams, self._pacer, hints.tenant)
            if is_admitted:
                self._first_generation.usage.add(generation.usage)
                generation.discard()
        return [[delta.token for delta in deltas] for deltas in choices]

    def _make_stream(
        self,
        window: "AudioWindow",
        prompt: list[int],
        params: SamplingParams,
        hints: RoutingHints,
        generation: Generation,
    ) -> Stream:
        input_processor = self._model.input_processor
        engine_prompt = EnginePrompt(prompt, (self._speech.media_item(window.samples),))
        (request,) = input_processor.process([engine_prompt], params, self._limits, tenant=hints.tenant).requests
        return Stream(
            request, hints, generation, tokenizer=input_processor.tokenizer, structure=PLAIN_TEXT, likely_node=None
        )
