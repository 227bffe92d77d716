"""Whisper's prompts, and the reading of its output. A request covers one window of a recording."""

import hashlib
import re
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.multimodal import audio_files
from common_engine.frontend.multimodal.audio_files import AudioWindow, Samples
from common_engine.frontend.multimodal.transcript import Segment, SpeechTask
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Token
from common_engine.protocol.media import MediaItem
from common_engine.support.errors import RequestError, StartupError, brief

_SECONDS_PER_TIMESTAMP = 0.02
_LANGUAGE_TOKEN = re.compile(r"<\|([a-z]{2,3})\|>")
# No logit comes near this, so adding or subtracting it decides which tokens are possible.
_DECISIVE_BIAS = 100.0
# The English-only models have fewer tokens than this.
_MULTILINGUAL_VOCAB_SIZE = 51865


class SpeechProcessor:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, config_digest: str) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        config = checkpoint.json("config.json") | checkpoint.json("generation_config.json")
        checkpoint.file("preprocessor_config.json")
        features = checkpoint.json("preprocessor_config.json")
        self.sample_rate: int = features.get("sampling_rate", 16000)
        self.window_samples: int = features.get("chunk_length", 30) * self.sample_rate
        self.num_positions: int = config["max_source_positions"]
        self.is_multilingual: bool = config.get("is_multilingual", config["vocab_size"] >= _MULTILINGUAL_VOCAB_SIZE)
        self._tokenizer = tokenizer
        self._config_digest = config_digest
        self._start = self._token_id("startoftranscript")
        self._no_timestamps = self._token_id("notimestamps")
        self._first_timestamp = self._no_timestamps + 1
        self._end_of_text = self._token_id("endoftext")
        self._suppressed: list[int] = config.get("suppress_tokens") or []
        matches = (
            _LANGUAGE_TOKEN.fullmatch(tokenizer.id_to_token(token)) for token in range(self._start, self._no_timestamps)
        )
        codes = [match[1] for match in matches if match] if self.is_multilingual else ["en"]
        self.language_names: dict[str, str] = {code: LANGUAGES.get(code, code) for code in codes}

    def check_language(self, language: str, task: SpeechTask) -> str:
        """Returns the code of a language that is given by its code, its name or a tag such as en-US, or "" for none."""
        if task == "translate" and not self.is_multilingual:
            raise RequestError("This model knows only English, and cannot translate.", "model")
        if not language:
            return "" if self.is_multilingual else "en"
        wanted = language.lower().partition("-")[0]
        code = next((code for code, name in self.language_names.items() if wanted in (code, name)), None)
        if code is None:
            known = ", ".join(sorted(self.language_names))
            raise RequestError(f"{brief(language)} is not one of this model's languages: {known}.", "language")
        return code

    def check_recording(self, data: bytes) -> None:
        audio_files.check_recording(data)

    def read_windows(self, data: bytes) -> Iterator[AudioWindow]:
        return audio_files.read_windows(data, self.sample_rate, self.window_samples)

    def media_item_of_clip(self, audio: Any) -> MediaItem:
        """Takes what `LLM` is given: a pair of samples and their rate, which must fit one window."""
        try:
            given, rate = audio
            array = np.asarray(given)
            is_clip = array.ndim == 1 and 0 < len(array) * self.sample_rate <= self.window_samples * rate
        except (TypeError, ValueError):
            raise RequestError("audio must be a pair of an array of samples and their rate.", "audio") from None
        if not is_clip or array.dtype.kind not in "if":
            seconds = self.window_samples // self.sample_rate
            raise RequestError(
                f"audio must be one channel of up to {seconds} s, in floats or signed integers. "
                "The server takes longer recordings.",
                "audio",
            )
        return self.media_item(audio_files.read_array(array, round(rate), self.sample_rate)[: self.window_samples])

    def media_item(self, samples: Samples) -> MediaItem:
        data = samples.astype("<f4").tobytes()
        digest = hashlib.sha256(self._config_digest.encode() + data).digest()
        return MediaItem(
            digest=digest, data=data, offset=0, length=self.num_positions, num_embeddings=self.num_positions
        )

    def language_detection(self) -> tuple[list[int], dict[int, float]]:
        """Returns a prompt and a logit bias under which the next token is the most likely language."""
        return [self._start], {self._token_id(code): _DECISIVE_BIAS for code in self.language_names}

    def detected_language(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id).strip("<|>")

    def context_token_ids(self, text: str, max_model_len: int) -> list[int]:
        """Returns the tokens of a text that the speech continues. Whisper keeps half of its context for the output."""
        if not text.strip():
            return []
        # A token has at most this many characters, so nothing before them can matter.
        ending = text.strip()[-max_model_len * self._tokenizer.longest_token :]
        token_ids = self._tokenizer.encode(f" {ending}", add_special_tokens=False)
        text_ids = [token_id for token_id in token_ids if token_id < self._end_of_text]
        return [self._token_id("startofprev"), *text_ids[-(max_model_len // 2 - 1) :]]

    def decoder_prompt(self, context: list[int], language: str, task: SpeechTask, *, has_timestamps: bool) -> list[int]:
        language_and_task = [self._token_id(language), self._token_id(task)] if self.is_multilingual else []
        last = self._first_timestamp if has_timestamps else self._no_timestamps
        return [*context, self._start, *language_and_task, last]

    def logit_bias(self) -> dict[int, float]:
        """Rules out the tokens that the model's generation config suppresses, which are symbols that nobody says."""
        return dict.fromkeys([*self._suppressed, self._no_timestamps], -_DECISIVE_BIAS)

    def read_segments(self, tokens: Sequence[Token], window: AudioWindow, temperature: float) -> list[Segment]:
        """Divides a window's output at its timestamps. With none, it is one segment as long as the window."""
        make_segment = partial(self._segment, window=window, temperature=temperature)
        segments = []
        start = window.start
        text_tokens: list[Token] = []
        for token in tokens:
            if token.token < self._end_of_text:
                text_tokens.append(token)
            elif token.token >= self._first_timestamp:
                stated = window.start + (token.token - self._first_timestamp) * _SECONDS_PER_TIMESTAMP
                # Nothing keeps the model from going back in time, or past the window's end.
                time = min(max(stated, start), window.end)
                if text_tokens:
                    segments.append(make_segment(text_tokens, start, time))
                start = time
                text_tokens = []
        if text_tokens:
            segments.append(make_segment(text_tokens, start, window.end))
        return segments

    def _segment(
        self, tokens: list[Token], start: float, end: float, *, window: AudioWindow, temperature: float
    ) -> Segment:
        token_ids = [token.token for token in tokens]
        text = b"".join(map(self._tokenizer.token_bytes, token_ids)).decode(errors="replace")
        mean_logprob = statistics.fmean(token.logprobs.logprob for token in tokens if token.logprobs)
        return Segment(round(start, 3), round(end, 3), text, token_ids, mean_logprob, window.start, temperature)

    def _token_id(self, name: str) -> int:
        token_id = self._tokenizer.added_id(f"<|{name}|>")
        if token_id is None:
            raise StartupError(f"The tokeniser lacks Whisper's token <|{name}|>. Fix it or fetch it again.")
        return token_id
