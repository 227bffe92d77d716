"""Reads an image's file as people see it. A router reads only the header, and the node that encodes it the pixels."""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from common_engine.support.errors import RequestError, first_line

# Pillow's other readers are rarely wanted, and some of them run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
# This has the change that puts an image upright, for each EXIF orientation that needs one.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS_ORIENTATION = 5


def read_size(data: bytes) -> tuple[int, int]:
    """Returns the width and the height of the upright image."""
    with _open(data) as image:
        width, height = image.size
        return (height, width) if _orientation(image) >= _FIRST_SIDEWAYS_ORIENTATION else (width, height)


def read_pixels(data: bytes) -> Image.Image:
    """Returns the upright image in RGB. An animation gives its first frame."""
    with _open(data) as image:
        return _upright_rgb(image)


def to_file(image: Image.Image) -> bytes:
    """Returns a file that `read_pixels` reads as this image, without loss."""
    file = io.BytesIO()
    _upright_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextlib.contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        raise RequestError(f"An image is in none of the formats {', '.join(_FORMATS)}.", "messages") from None
    except Image.DecompressionBombError:
        raise RequestError("An image has far more pixels than --max-image-pixels allows.", "messages") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise RequestError(f"An image is damaged: {first_line(error)[:200]}", "messages") from None


def _orientation(image: Image.Image) -> int:
    """Call it before the pixels are loaded, so that it sees the same header every time."""
    if image.format == "TIFF":
        return 1  # Pillow turns a TIFF itself.
    # A PNG's own method would decode every pixel, to look for EXIF data after them.
    try:
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers show an image whose EXIF data is damaged as it is stored.
    return int(orientation) if orientation in _TRANSPOSITIONS else 1


def _upright_rgb(image: Image.Image) -> Image.Image:
    transposition = _TRANSPOSITIONS.get(_orientation(image))
    rgb = _to_rgb(image)
    rgb.info = {}
    return rgb if transposition is None else rgb.transpose(transposition)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16 bits to 8, which turns nearly all of the image white.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks differ too much from their nominal colours to do without their profile, unless that is unusable.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        rgba = image if image.mode == "RGBA" else image.convert("RGBA")
        on_white = Image.new("RGB", image.size, "white")
        on_white.paste(rgba, mask=rgba)
        return on_white
    return image.convert("RGB")
