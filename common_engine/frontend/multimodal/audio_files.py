"""Reads a recording as mono windows at a model's sample rate, one at a time, so that any length takes little memory."""

import contextlib
import io
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from common_engine.support.errors import RequestError

Samples = npt.NDArray[np.float32]

MAX_SECONDS = 4 * 3600
_TOO_LONG = f"The recording is longer than the limit of {MAX_SECONDS // 3600} hours."
_UNKNOWN_LENGTH = 2**63 - 1
_MIN_SAMPLE_RATE = 1000
_BLOCK_SAMPLES = 1 << 18
# A window ends at the quietest moment of its last few seconds, so that no word is cut in two.
_SEARCH_SECONDS = 5
_MOMENT_SECONDS = 0.1
# This is 66 dB below full scale, where not even the noise of a quiet room lies.
_SILENCE_PEAK = 0.0005


class AudioWindow(NamedTuple):
    start: float  # This and `end` are seconds from the start of the recording.
    end: float
    samples: Samples

    @property
    def is_silent(self) -> bool:
        return bool(np.abs(self.samples).max() < _SILENCE_PEAK)


def check_recording(data: bytes) -> None:
    """Refuses what the header alone shows to be wrong."""
    with _open(data) as file:
        if not file.frames:
            raise RequestError("The recording is empty.", "file")
        if file.samplerate < _MIN_SAMPLE_RATE:
            raise RequestError(f"The recording's rate of {file.samplerate} Hz is too low for speech.", "file")
        # A stream that was saved as it came does not know its length, and gives the largest possible one.
        if MAX_SECONDS * file.samplerate < file.frames < _UNKNOWN_LENGTH:
            raise RequestError(_TOO_LONG, "file")


def read_windows(data: bytes, sample_rate: int, window_samples: int) -> Iterator[AudioWindow]:
    pending = np.empty(0, np.float32)
    start = 0
    for block in _read_blocks(data, sample_rate):
        pending = np.concatenate([pending, block])
        while len(pending) > window_samples:
            length = _quietest_end(pending[:window_samples], sample_rate)
            yield AudioWindow(start / sample_rate, (start + length) / sample_rate, pending[:length])
            pending = pending[length:]
            start += length
        # A header need not tell the truth, so the length is checked as the samples come.
        if start > MAX_SECONDS * sample_rate:
            raise RequestError(_TOO_LONG, "file")
    if not len(pending):
        raise RequestError("The recording is empty.", "file")
    yield AudioWindow(start / sample_rate, (start + len(pending)) / sample_rate, pending)


def resample(samples: Samples, from_rate: float, to_rate: int) -> Samples:
    resampled: Samples = samples if from_rate == to_rate else soxr.resample(samples, from_rate, to_rate)
    return resampled


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[soundfile.SoundFile]:
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            yield file
    except soundfile.LibsndfileError as error:
        message = f"The recording cannot be read as WAV, MP3, FLAC or Ogg: {error.error_string}"
        raise RequestError(message, "file") from None


def _read_blocks(data: bytes, sample_rate: int) -> Iterator[Samples]:
    with _open(data) as file:
        resampler = soxr.ResampleStream(file.samplerate, sample_rate, num_channels=1)
        is_last = False
        while not is_last:
            block = file.read(_BLOCK_SAMPLES // file.channels, dtype="float32", always_2d=True).mean(axis=1)
            if not np.isfinite(block).all():
                raise RequestError("The recording holds samples that are not numbers.", "file")
            is_last = not len(block)
            yield block if file.samplerate == sample_rate else resampler.resample_chunk(block, last=is_last)


def _quietest_end(window: Samples, sample_rate: int) -> int:
    """Returns the middle of the quietest moment near the window's end. Of equally quiet ones, it takes the last."""
    moment = round(_MOMENT_SECONDS * sample_rate)
    num_moments = min(_SEARCH_SECONDS * sample_rate, len(window) // 2) // moment
    energies = np.square(window[::-1][: num_moments * moment]).reshape(num_moments, moment).sum(axis=1)
    return len(window) - int(energies.argmin()) * moment - moment // 2
