"""The input of Whisper's encoder, from transformers' feature extractor."""

import numpy as np
import torch
from transformers import WhisperFeatureExtractor

from common_engine.checkpoint.files import Checkpoint


class Spectrogram:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # Dither is random noise, which would change the tokens from one run to the next.
        self._extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder, dither=0.0)

    def __call__(self, data: bytes) -> torch.Tensor:
        """Pads the samples to a whole window, and returns the log-mel frames, two in each row."""
        samples = np.frombuffer(data, "<f4")
        features = self._extractor(samples, sampling_rate=self._extractor.sampling_rate, return_tensors="pt")
        frames: torch.Tensor = features["input_features"][0].T
        return frames.reshape(-1, 2 * frames.shape[1])
