"""How image files are read, how each family's tokens are counted, and how URLs are fetched."""

import asyncio
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import MediaInputSettings, ModelSettings
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.multimodal.families import image_processor_class
from common_engine.frontend.multimodal.image_files import read_pixels, read_size
from common_engine.frontend.multimodal.urls import check_url, fetch_urls
from common_engine.protocol.request import Limits
from common_engine.support.errors import RequestError, StartupError
from tests.support.image_server import image_server
from tests.support.vision import VISION_FAMILIES, image_file, load_processor, picture

UPRIGHT = picture(60, 40)
LOOPBACK = MediaInputSettings(allowed_media_domains=["127.0.0.1"], max_image_size=1000)


def mean_error(data, expected):
    assert read_size(data) == expected.size
    return np.abs(np.asarray(read_pixels(data), int) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_as_its_exif_data_says(format, orientation):
    tagged = UPRIGHT.copy()
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(tagged)
    assert mean_error(image_file(UPRIGHT, format, exif=tagged.getexif()), expected) < 8


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG"), ("P", "GIF"), ("RGB", "WEBP"), ("RGB", "BMP")],
)
def test_each_colour_mode_reads_as_the_same_picture(mode, format):
    converted = UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)
    assert mean_error(image_file(converted, format), UPRIGHT) < 8


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    grey = UPRIGHT.convert("L")
    assert mean_error(image_file(Image.fromarray(np.asarray(grey, np.uint16) * 257), format), grey) == 0


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("RGBA", "WEBP"), ("LA", "PNG"), ("P", "PNG"), ("RGBA", "GIF")]
)
def test_black_on_a_transparent_ground_lies_on_white(mode, format):
    drawing = Image.new("RGBA", (20, 20), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (0, 0, 10, 20))
    pixels = read_pixels(image_file(drawing.convert(mode), format, lossless=True))
    assert (pixels.getpixel((2, 2)), pixels.getpixel((15, 2))) == ((0, 0, 0), (255, 255, 255))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_data_is_ignored(format):
    assert mean_error(image_file(UPRIGHT, format, exif=b"Exif\0\0not a TIFF header"), UPRIGHT) < 8


def test_a_damaged_file_raises_only_a_request_error():
    rng = random.Random(0)
    num_refused = 0
    for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"):
        whole = image_file(UPRIGHT, format)
        for _ in range(40):
            data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
            data[rng.randrange(min(len(data), 150))] = rng.randrange(256)
            try:
                if np.prod(read_size(bytes(data)), dtype=float) < 1e6:
                    read_pixels(bytes(data))
            except RequestError:
                num_refused += 1
    assert num_refused > 100


def inputs_in_transformers(folder, text, sizes):
    processor = load_processor(folder)
    outputs = [processor(text=[text], images=[[picture(*size)]], return_tensors="pt") for size in sizes]
    return [(each["input_ids"][0].tolist(), each["pixel_values"].float().numpy()) for each in outputs]


@pytest.mark.parametrize("family", ["Idefics3", "SmolVLM", "Qwen3VL", "Gemma3", "Gemma4", "Llama4", "Kimi_K25"])
def test_tokens_and_pixels_are_those_of_transformers_at_any_size(vision_model, in_references, family):
    rng = random.Random(0)
    sizes = [(4, 4), (16, 16), (17, 16), (300, 5), (5, 300)]
    sizes += [(rng.randint(5, 200), rng.randint(5, 200)) for _ in range(40)]
    checkpoint = Checkpoint.open(ModelSettings(model=str(vision_model(family))))
    input_processor = InputProcessor(checkpoint)
    image_processor = image_processor_class(checkpoint)(checkpoint)
    text = f"Look {VISION_FAMILIES[family]['marker']} here"
    limits = Limits(4096, 4096, 600, takes_priorities=False)
    expected = in_references(inputs_in_transformers, checkpoint.folder, text, sizes)
    for size, (token_ids, pixels) in zip(sizes, expected, strict=True):
        prompt = input_processor.encode_with_images(text, [picture(*size)], limits, add_special_tokens=True)
        assert prompt.token_ids == token_ids, size
        parts = [part["pixel_values"].ravel() for part in image_processor.preprocess(picture(*size))]
        # transformers resizes these two with torchvision, which rounds a few pixels to the next of their 256 levels.
        errors = np.abs(np.concatenate(parts) - pixels.ravel())
        assert errors.max() <= (0.07 if family in ("Llama4", "Kimi_K25") else 0), size
        assert errors.mean() < 1e-3, size


@pytest.mark.parametrize(
    "url",
    [
        "http://example.invalid/a.png",
        "http://127.0.0.1.example.invalid/a.png",
        "http://127.0.0.1@example.invalid/a.png",
        "http://example.invalid#@127.0.0.1/a.png",
        "ftp://127.0.0.1/a.png",
        "http://[::1/a.png",
        "http://xn--/a.png",
        "http://127.0.0.1/\ud800",
    ],
)
def test_only_the_very_host_that_is_named_is_allowed(url):
    check_url("https://127.0.0.1:8443/a.png", LOOPBACK)
    with pytest.raises(RequestError):
        check_url(url, LOOPBACK)


def test_no_host_is_allowed_by_default_and_a_pattern_is_refused():
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        check_url("http://127.0.0.1/a.png", MediaInputSettings())
    for domain in ("*.example.invalid", "https://example.invalid", "example.invalid:80"):
        with pytest.raises(StartupError, match="one bare host name"):
            MediaInputSettings(allowed_media_domains=[domain])


@pytest.mark.parametrize(
    ("path", "cause"), [("/image", "--max-image-size"), ("/absent", "answered 404"), ("/loop", "redirects more than")]
)
def test_a_fetch_that_fails_names_the_cause(path, cause):
    with image_server(bytes(1001)) as server, pytest.raises(RequestError, match=cause):
        asyncio.run(fetch_urls([server.root + path], LOOPBACK))
