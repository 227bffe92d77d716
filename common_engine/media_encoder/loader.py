"""Opens a model's media encoder, whose weights and libraries are loaded only once they are needed."""

import functools
import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.frontend.model_identity import config_digest, weights_origin
from common_engine.media_encoder.interface import MediaEncoder
from common_engine.protocol.media import Embeddings, MediaItem
from common_engine.support.digests import digest_of
from common_engine.support.errors import StartupError

if TYPE_CHECKING:
    import torch

log = logging.getLogger("baton.engine")


def check_takes_images(model: str, config: ModelConfig) -> None:
    if not (config.media_encoder and config.media_encoder.modality == "image"):
        raise StartupError(f"An encode node is for images, and {model} is served without them. Start none.")


def open_media_encoder(
    settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig, weights_digest: str
) -> MediaEncoder | None:
    """Returns None for a model that takes only text."""
    return _LazyMediaEncoder(settings, checkpoint, config, weights_digest) if config.media_encoder else None


class _LazyMediaEncoder:
    def __init__(
        self, settings: EngineSettings, checkpoint: Checkpoint, config: ModelConfig, weights_digest: str
    ) -> None:
        assert config.media_encoder
        self.config = config.media_encoder
        self.identity = digest_of([weights_digest, config.dtype, config_digest(checkpoint)])
        self.bytes_per_token = config.media_bytes_per_token
        self._settings = settings
        self._checkpoint = checkpoint
        self._dtype = config.dtype
        self._weights_origin = weights_origin(checkpoint)

    def load(self) -> None:
        _ = self._compute

    def encode(self, item: MediaItem) -> Embeddings:
        import torch

        from common_engine.kernels.torch_threads import one_torch_thread

        compute = self._compute
        with torch.inference_mode(), one_torch_thread():
            features = compute(item.data).to("cpu", getattr(torch, self._dtype))
        expected_shape = (item.num_embeddings, self.config.embedding_size)
        if features.shape != expected_shape:
            raise RuntimeError(f"the encoder made {tuple(features.shape)} values where {expected_shape} were expected")
        embeddings: Embeddings = features.contiguous().view(torch.uint8).numpy()
        return embeddings

    @functools.cached_property
    def _compute(self) -> "Callable[[bytes], torch.Tensor]":
        if self.config.modality == "audio":
            from common_engine.media_encoder.spectrogram import Spectrogram

            return Spectrogram(self._checkpoint)
        start = time.monotonic()
        from common_engine.media_encoder.vision_tower import VisionTower

        tower = VisionTower(self._settings, self._checkpoint, self._dtype)
        # A decode node gets here long after its start, and `identity` must not vouch for other weights.
        if weights_origin(self._checkpoint) != self._weights_origin:
            raise StartupError(f"The weights in {self._settings.model} have changed. Restart this node.")
        log.info(f"Loaded the vision tower in {time.monotonic() - start:.1f} s.")
        return tower
