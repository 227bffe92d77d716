"""Reads a recording as mono windows at a model's sample rate, one at a time, so that any length takes little memory."""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
import numpy.typing as npt
from av.container import InputContainer

from common_engine.support.errors import RequestError

Samples = npt.NDArray[np.float32]

MAX_SECONDS = 4 * 3600
_TOO_LONG = f"The recording is longer than the limit of {MAX_SECONDS // 3600} hours."
_MIN_SAMPLE_RATE = 1000
# Some of FFmpeg's other formats are playlists, which would make it open files and URLs.
_FFMPEG_OPTIONS = {"format_whitelist": "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff", "protocol_whitelist": "none"}
# Samples lie from -1 to 1, and lossy formats overshoot that only a little.
_MAX_PEAK = 16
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
    with _open(data) as container:
        if (container.duration or 0) > MAX_SECONDS * av.time_base:
            raise RequestError(_TOO_LONG, "file")


def read_windows(data: bytes, sample_rate: int, window_samples: int) -> Iterator[AudioWindow]:
    blocks: list[Samples] = []
    num_pending = 0
    start = 0
    with _open(data) as container:
        for block in _resample(_decode(container), sample_rate):
            blocks.append(block)
            num_pending += len(block)
            while num_pending > window_samples:
                pending = np.concatenate(blocks)
                length = _quietest_end(pending[:window_samples], sample_rate)
                yield _window(pending[:length], start, sample_rate)
                blocks = [pending[length:]]
                num_pending -= length
                start += length
    if not num_pending:
        raise RequestError("The recording is empty.", "file")
    yield _window(np.concatenate(blocks), start, sample_rate)


def read_array(array: npt.NDArray[Any], from_rate: int, to_rate: int) -> Samples:
    """Takes one channel, as floats or as signed integers that use their type's whole range."""
    scale = -np.iinfo(array.dtype).min if array.dtype.kind == "i" else 1
    frame = av.AudioFrame.from_ndarray((array[None] / scale).astype(np.float32), format="flt", layout="mono")
    frame.sample_rate = from_rate
    return _checked(np.concatenate(list(_resample([frame], to_rate))))


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[InputContainer]:
    try:
        with av.open(io.BytesIO(data), "r", container_options=_FFMPEG_OPTIONS, metadata_errors="ignore") as container:
            if not container.streams.audio:
                raise RequestError("The file has no sound.", "file")
            yield container
    except av.FFmpegError as error:
        message = f"The recording cannot be read as WAV, MP3, FLAC, Ogg, M4A or WebM: {error.strerror}."
        raise RequestError(message, "file") from None


def _decode(container: InputContainer) -> Iterator[av.AudioFrame]:
    """As a player does, it passes over a packet that is not audio, such as the tag between two joined MP3 files."""
    for packet in container.demux(audio=0):
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _resample(frames: Iterable[av.AudioFrame], sample_rate: int) -> Iterator[Samples]:
    """A resampler takes one kind of frame, and that can change within a file."""
    kinds = itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name))
    for (frame_rate, _, _), alike in kinds:
        if frame_rate < _MIN_SAMPLE_RATE:
            raise RequestError(f"The recording's rate of {frame_rate} Hz is too low for speech.", "file")
        resampler = av.AudioResampler("flt", rate=sample_rate)
        for frame in itertools.chain(alike, [None]):
            for resampled in resampler.resample(frame):
                yield resampled.to_ndarray().reshape(resampled.samples, -1).mean(axis=1)


def _window(samples: Samples, start: int, sample_rate: int) -> AudioWindow:
    # A header need not tell the truth, so the length is checked again as the samples come.
    if start > MAX_SECONDS * sample_rate:
        raise RequestError(_TOO_LONG, "file")
    return AudioWindow(start / sample_rate, (start + len(samples)) / sample_rate, _checked(samples))


def _checked(samples: Samples) -> Samples:
    if not (np.abs(samples) < _MAX_PEAK).all():
        raise RequestError("The recording holds samples that are not numbers from -1 to 1.", "file")
    return samples


def _quietest_end(window: Samples, sample_rate: int) -> int:
    """Returns the middle of the quietest moment near the window's end. Of equally quiet ones, it takes the last."""
    moment = round(_MOMENT_SECONDS * sample_rate)
    num_moments = min(_SEARCH_SECONDS * sample_rate, len(window) // 2) // moment
    energies = np.square(window[::-1][: num_moments * moment]).reshape(num_moments, moment).sum(axis=1)
    return len(window) - int(energies.argmin()) * moment - moment // 2
