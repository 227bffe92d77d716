"""What nodes and `LLM` see of a media encoder. It needs no torch."""

from typing import Protocol

from common_engine.config.model_config import MediaEncoderConfig
from common_engine.protocol.media import Embeddings, MediaItem


class MediaEncoder(Protocol):
    """Its methods block, and only one thread at a time may call them. That need not be the engine's."""

    config: MediaEncoderConfig
    identity: str  # Encoders that share it compute the same embeddings.
    bytes_per_token: int

    def load(self) -> None:
        """Loads the weights now. Otherwise the first item does."""

    def encode(self, item: MediaItem) -> Embeddings:
        """Raises a RequestError if the item's data is damaged."""
