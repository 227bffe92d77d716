"""The settings for images and audio: what a request may hold, and how much a node caches."""

import json
import random
from dataclasses import dataclass

from common_engine.config.fields import Settings, parse_size, setting
from common_engine.config.model import ChatTemplateSettings, GenerationConfigSettings
from common_engine.support.errors import StartupError

_DEFAULT_MAX_IMAGES = 32
# Pillow refuses a larger image itself.
_MAX_PIXELS = 178_000_000


@dataclass(frozen=True, kw_only=True)
class MediaInputSettings(Settings):
    limit_mm_per_prompt: str | None = setting(
        None, f'The most images in one prompt, as JSON. The default is {{"image": {_DEFAULT_MAX_IMAGES}}}.'
    )
    max_image_size: str | int = setting("16MiB", "The size of the largest image file that is accepted.")
    max_image_pixels: int = setting(
        64_000_000, "The most pixels in an image, before it is resized.", minimum=1, maximum=_MAX_PIXELS
    )
    allowed_media_domains: list[str] | None = setting(
        None, "A host from which image URLs may be fetched. Repeat the flag for several. By default none is."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.max_images, self.max_image_bytes  # Parsing them validates them.
        for domain in self.allowed_media_domains or ():
            if any(character in domain for character in "/*, ") or domain.count(":") == 1:
                raise StartupError(f"--allowed-media-domains takes one bare host name each time, not {domain!r}.")

    @property
    def max_image_bytes(self) -> int:
        return parse_size(self.max_image_size, "max_image_size")

    @property
    def max_images(self) -> int:
        """vLLM's command lines also limit video and audio, which a prompt here never has."""
        try:
            count = json.loads(self.limit_mm_per_prompt or "{}").get("image", _DEFAULT_MAX_IMAGES)
        except (ValueError, AttributeError):
            count = None
        if type(count) is not int or count < 0:
            raise StartupError('--limit-mm-per-prompt must be a JSON object with a count, such as {"image": 4}.')
        return count


@dataclass(frozen=True, kw_only=True)
class InputSettings(MediaInputSettings, GenerationConfigSettings, ChatTemplateSettings):
    """All that decides how a user's request becomes the engine's."""

    seed: int | None = setting(
        None,
        "Requests that have no seed get theirs from this one, so the same requests in the same order repeat. "
        "By default each gets a random one.",
    )

    def seed_generator(self, process_number: int = 0) -> random.Random:
        """Each process behind one port has its own series, or a repeated prompt could get the same samples again."""
        return random.SystemRandom() if self.seed is None else random.Random(f"{self.seed} {process_number}")


@dataclass(frozen=True, kw_only=True)
class EncoderCacheSettings(Settings):
    encoder_cache_size: str | int | None = setting(
        None,
        "Host memory per node for the embeddings of images and audio. "
        "The default holds 32,768 image tokens, and is at least 128MiB.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.encoder_cache_bytes(0)  # Parsing the size validates it.

    def encoder_cache_bytes(self, bytes_per_token: int) -> int:
        if self.encoder_cache_size is None:
            return max(32_768 * bytes_per_token, 128 << 20)
        return parse_size(self.encoder_cache_size, "encoder_cache_size")
