"""An image or a piece of audio in a prompt. Its embeddings take the place of placeholder tokens."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

# This has a row for each placeholder token. A row holds the bytes of values in the model's dtype, which numpy may lack.
Embeddings = npt.NDArray[np.uint8]


@dataclass(frozen=True, kw_only=True)
class MediaItem:
    digest: bytes  # It covers the data and the settings by which that is preprocessed.
    data: bytes = field(repr=False)  # an image's file, or audio as little-endian float32 samples at the model's rate
    offset: int  # the position of its first placeholder token
    # The number of tokens up to its last placeholder. Others may lie between them, such as those that separate tiles.
    length: int
    num_embeddings: int
    is_bidirectional: bool = False  # Its tokens attend to each other in both directions, as in Gemma.
    grid_width: int = 0  # Under multi-axis RoPE, its tokens lie in rows of this many.

    @property
    def end(self) -> int:
        return self.offset + self.length


def embeddings_key(encoder_identity: str, cache_salt: str, item: MediaItem) -> bytes:
    """Names an item's embeddings on every node and in the store. Like KV, they are not shared across salts."""
    salt_digest = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
    return hashlib.sha256(b"baton embeddings key 1" + encoder_identity.encode() + salt_digest + item.digest).digest()
