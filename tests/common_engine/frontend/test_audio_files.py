"""How a recording is cut into windows."""

import io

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


def test_a_recording_past_the_limit_is_refused_from_its_header():
    file = io.BytesIO()
    soundfile.write(file, np.zeros(1000 * audio_files.MAX_SECONDS + 1, np.int16), 1000, format="FLAC")
    with pytest.raises(RequestError, match="longer than the limit of 4 hours"):
        audio_files.check_recording(file.getvalue())
