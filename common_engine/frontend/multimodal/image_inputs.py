"""Checks a request's images against the limits, and gives each its place among the prompt's tokens."""

import base64
import hashlib
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image

from common_engine.config import MediaInputSettings
from common_engine.frontend.multimodal import image_files
from common_engine.frontend.multimodal.image_processors import ImageProcessor, ImageTokens
from common_engine.frontend.multimodal.urls import UrlsNeeded, check_url
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.media import MediaItem
from common_engine.support.errors import RequestError, brief, first_line
from common_engine.support.sizes import format_size


class _CheckedImage(NamedTuple):
    data: bytes
    tokens: ImageTokens


class ImageInputs:
    def __init__(
        self, processor: ImageProcessor, tokenizer: Tokenizer, settings: MediaInputSettings, config_digest: str
    ) -> None:
        """`config_digest` covers the processor's settings, on which an image's embeddings depend."""
        self._processor = processor
        self._tokenizer = tokenizer
        self._settings = settings
        self._config_digest = config_digest

    def place_images(
        self, text: str, sources: Sequence[Any], fetched: Mapping[str, bytes], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """Tokenises a text that has a marker for each image. A source is a URL, or one of Pillow's images.

        It raises `UrlsNeeded` unless `fetched` has the content of every URL that is not a data URL.
        """
        if len(sources) > self._settings.max_images:
            limit = f"{self._settings.max_images} (--limit-mm-per-prompt)"
            raise RequestError(f"The prompt has {len(sources)} images, and the limit is {limit}.", "messages")
        first_piece, *later_pieces = text.split(self._processor.marker(self._tokenizer))
        if len(later_pieces) != len(sources):
            raise self._marker_mismatch(len(later_pieces), len(sources))
        self._require_urls(sources, fetched)
        images = []
        for number, source in enumerate(sources, 1):
            try:
                images.append(self._check(self._file_of(source, fetched)))
            except RequestError as error:
                raise RequestError(f"{error} (image {number} of {len(sources)})", "messages") from None
        pieces = (image.tokens.text + piece for image, piece in zip(images, later_pieces, strict=True))
        token_ids = encode(first_piece + "".join(pieces))
        return token_ids, self._locate(images, token_ids)

    def _marker_mismatch(self, num_markers: int, num_images: int) -> RequestError:
        marker = self._processor.marker(self._tokenizer)
        if num_markers > num_images:
            advice = "Remove that token from the text."
        else:
            advice = "It needs that marker once for each, and a chat template may write it only in user messages."
        return RequestError(
            f"The prompt has {num_images} images, but {marker} {num_markers} times. {advice}", "messages"
        )

    def _require_urls(self, sources: Sequence[Any], fetched: Mapping[str, bytes]) -> None:
        urls = [source for source in sources if isinstance(source, str) and not _is_data_url(source)]
        missing = list(dict.fromkeys(url for url in urls if url not in fetched))
        for url in missing:
            check_url(url, self._settings)
        if missing:
            raise UrlsNeeded(missing)

    def _file_of(self, source: Any, fetched: Mapping[str, bytes]) -> bytes:
        if isinstance(source, Image):
            self._check_pixels(*source.size)
            return image_files.to_file(source)
        if not isinstance(source, str):
            raise RequestError(f"An image is a URL or one of Pillow's images, not {brief(source)}.", "messages")
        data = _decode_data_url(source) if _is_data_url(source) else fetched[source]
        if len(data) > self._settings.max_image_bytes:
            limit = f"{format_size(self._settings.max_image_bytes)} (--max-image-size)"
            raise RequestError(f"An image has {format_size(len(data))}, and the limit is {limit}.", "messages")
        return data

    def _check(self, data: bytes) -> _CheckedImage:
        width, height = image_files.read_size(data)
        self._check_pixels(width, height)
        try:
            return _CheckedImage(data, self._processor.tokens(self._tokenizer, width, height))
        except ValueError as error:
            message = f"The model cannot take an image of {width} x {height} pixels: {first_line(error)}"
            raise RequestError(message, "messages") from None

    def _check_pixels(self, width: int, height: int) -> None:
        limit = self._settings.max_image_pixels
        if not 0 < width * height <= limit:
            message = f"An image has {width} x {height} pixels, and the limit is {limit:,} (--max-image-pixels)."
            raise RequestError(message, "messages")

    def _locate(self, images: list[_CheckedImage], token_ids: list[int]) -> tuple[MediaItem, ...]:
        positions = np.flatnonzero(np.array(token_ids) == self._processor.placeholder_id).tolist()
        if len(positions) != sum(image.tokens.num_embeddings for image in images):
            placeholder = self._tokenizer.id_to_token(self._processor.placeholder_id)
            raise RequestError(f"A prompt with images cannot hold {placeholder} in its text.", "messages")
        items = []
        first = 0
        for data, tokens in images:
            last = first + tokens.num_embeddings - 1
            item = MediaItem(
                digest=hashlib.sha256(self._config_digest.encode() + data).digest(),
                data=data,
                offset=positions[first],
                length=positions[last] + 1 - positions[first],
                num_embeddings=tokens.num_embeddings,
                is_bidirectional=self._processor.max_bidirectional_tokens > 0,
                grid_width=tokens.grid_width,
            )
            items.append(item)
            first = last + 1
        return tuple(items)


def _is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def _decode_data_url(url: str) -> bytes:
    """The media type is ignored, since clients often name the wrong one."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise RequestError("An image's data URL must be like data:image/png;base64,...", "messages")
    try:
        # Clients also send it in lines, percent-encoded, or in the alphabet for URLs.
        return base64.b64decode("".join(urllib.parse.unquote(payload).split()), altchars="-_", validate=True)
    except ValueError as error:
        raise RequestError(f"An image's data URL is not valid base64: {error}.", "messages") from None
