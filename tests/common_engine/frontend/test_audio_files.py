"""How a recording is cut into windows."""

import contextlib
import io

import av
import numpy as np
import pytest
import soundfile

from common_engine.frontend.multimodal import audio_files
from common_engine.support.errors import RequestError
from tests.support.speech import SAMPLE_RATE, recording

WINDOW = 30 * SAMPLE_RATE


def tone(seconds):
    return 0.5 * np.sin(2 * np.pi * 440 / SAMPLE_RATE * np.arange(seconds * SAMPLE_RATE))


@pytest.mark.parametrize(("rate", "subtype"), [(16000, "PCM_16"), (11025, "PCM_24"), (48000, "FLOAT"), (8000, "ULAW")])
def test_windows_end_in_pauses_and_together_are_the_recording(rate, subtype):
    samples = tone(70)
    for pause in (27, 55):
        samples[pause * SAMPLE_RATE : pause * SAMPLE_RATE + 8000] = 0
    windows = list(audio_files.read_windows(recording(samples, rate=rate, subtype=subtype), SAMPLE_RATE, WINDOW))
    assert [int(window.end) for window in windows] == [27, 55, 70]
    assert [window.start for window in windows] == [0, windows[0].end, windows[1].end]
    assert np.abs(np.concatenate([window.samples for window in windows]) - samples).mean() < 0.01


def encoded(samples, format, codec, **options):
    """Returns a file from FFmpeg's encoders, as a phone or a browser would make it."""
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options) as container:
        stream = container.add_stream(codec, rate=48000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = SAMPLE_RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def with_bytes(data, offset, replacement):
    return data[:offset] + replacement + data[offset + len(replacement) :]


def mp3_without_its_length():
    """Its bit rate starts high, so a length that is guessed from the first frames is far too short."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, SAMPLE_RATE)
    return recording(np.concatenate([noise, tone(5)]), "MP3", 44100, bitrate_mode="VARIABLE").replace(
        b"Xing", bytes(4), 1
    )


FILES_OF_SIX_SECONDS = {
    "M4A": lambda: encoded(tone(6), "mp4", "aac"),
    "WebM": lambda: encoded(tone(6), "webm", "libopus"),
    "MP3 without its length": mp3_without_its_length,
    "two joined MP3s": lambda: encoded(tone(2), "mp3", "mp3") + recording(tone(4), "MP3", 22050),
    "MP3 that starts within a frame": lambda: encoded(tone(6), "mp3", "mp3")[700:],
    "WAV of length 0": lambda: with_bytes(recording(tone(6)), 40, bytes(4)),
    "FLAC of unknown length": lambda: with_bytes(recording(tone(6), "FLAC"), 22, bytes(4)),
}


@pytest.mark.parametrize("name", FILES_OF_SIX_SECONDS)
def test_a_file_as_people_have_it_is_read_to_its_end(name):
    data = FILES_OF_SIX_SECONDS[name]()
    audio_files.check_recording(data)
    [window] = audio_files.read_windows(data, SAMPLE_RATE, WINDOW)
    assert window.end == pytest.approx(6, abs=0.25)
    assert np.abs(window.samples[-SAMPLE_RATE:]).max() > 0.3


def test_a_playlist_is_not_followed(tmp_path):
    (tmp_path / "part.wav").write_bytes(recording(tone(1)))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/part.wav\n#EXT-X-ENDLIST\n"
    for text in (playlist, "ffconcat version 1.0\nfile part.wav\n"):
        with contextlib.chdir(tmp_path), pytest.raises(RequestError, match="cannot be read"):
            audio_files.check_recording(text.encode())


def test_an_array_of_integers_is_scaled():
    samples = audio_files.read_array((tone(1) * 32768).astype(np.int16), SAMPLE_RATE, SAMPLE_RATE)
    assert np.abs(samples - tone(1)).max() < 1e-4


def test_a_recording_past_the_limit_is_refused_from_its_header():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(1000 * audio_files.MAX_SECONDS + 1, np.int16), 1000, format="FLAC")
    with pytest.raises(RequestError, match="longer than the limit of 4 hours"):
        audio_files.check_recording(file.getvalue())
