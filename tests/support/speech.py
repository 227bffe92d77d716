"""Synthetic speech from flite, and recordings of it."""

import io
import subprocess
import tempfile

import soundfile
import soxr

SAMPLE_RATE = 16000


def speak(text):
    """Returns mono samples at SAMPLE_RATE."""
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", file.name], check=True, timeout=60)
        samples, rate = soundfile.read(file.name, dtype="float32")
    assert rate == SAMPLE_RATE
    return samples


def recording(samples, format="WAV", rate=SAMPLE_RATE, **options):
    """Returns a file's bytes, from samples at SAMPLE_RATE."""
    file = io.BytesIO()
    resampled = samples if rate == SAMPLE_RATE else soxr.resample(samples, SAMPLE_RATE, rate)
    soundfile.write(file, resampled, rate, format=format, **options)
    return file.getvalue()
