"""How each family of vision models cuts up an image, and which tokens stand for it in a prompt.

A router works those tokens out from an image's size alone, so it never holds pixels. The node that encodes the image
runs transformers' image processor, always on Pillow, whose results are the same with or without torchvision.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt
import transformers
from PIL.Image import Image
from PIL.Image import new as new_image

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import StartupError, first_line
from common_engine.support.math import cdiv

# These are the arguments of one call of the model's `get_image_features`.
TowerInputs = dict[str, npt.NDArray[Any]]


class ImageTokens(NamedTuple):
    text: str  # This takes the place of the marker that the chat template wrote.
    num_embeddings: int
    grid_width: int = 0  # as in `MediaItem`


class ImageProcessor(ABC):
    # This has an example of each option that --mm-processor-kwargs may set.
    overridable_options: ClassVar[Mapping[str, Any]] = {}
    default_mrope_section: ClassVar[list[int] | None] = None  # It is None in a family without multi-axis RoPE.
    num_mlp_matrices: ClassVar[int] = 2  # in a layer of the vision tower
    patches_per_token: float  # The tower merges this many patches into one embedding.
    max_bidirectional_tokens = 0  # This is 0 unless the tokens of an image see each other in both directions.

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._overrides = checkpoint.source.processor_overrides()
        for name, value in self._overrides.items():
            if name not in self.overridable_options or not _is_like(value, self.overridable_options[name]):
                raise StartupError(
                    f"--mm-processor-kwargs cannot set {name} to {json.dumps(value)}. "
                    f"For this model it takes options like those in {json.dumps(self.overridable_options)}."
                )
        try:
            if checkpoint.source.hf_overrides:
                config = transformers.AutoConfig.for_model(**checkpoint.json("config.json"))
            else:
                config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
            self.placeholder_id: int = config.image_token_id
            self._read_options(checkpoint, config)
            if self._overrides:
                # transformers finds a wrong value only once it processes an image.
                self.preprocess(new_image("RGB", (64, 64)))
        except (OSError, ValueError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            culprit = "--mm-processor-kwargs" if self._overrides else "its files"
            raise StartupError(
                f"Cannot read the image processor of {checkpoint.source.model} ({first_line(error)}). "
                f"Fix {culprit}, or serve only its text with --language-model-only."
            ) from None

    @abstractmethod
    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None: ...

    def marker(self, tokenizer: Tokenizer) -> str:
        """Returns what the chat template writes for an image."""
        return tokenizer.id_to_token(self.placeholder_id)

    @abstractmethod
    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        """Raises ValueError for a shape that the model cannot take."""

    @abstractmethod
    def preprocess(self, image: Image) -> list[TowerInputs]:
        """Returns the parts of an image that the tower encodes one by one, such as its tiles."""


def _is_like(value: Any, example: Any) -> bool:
    """Returns whether a value has the example's type and keys, and whether its numbers are positive."""
    if type(value) is not type(example):
        return False
    if isinstance(example, dict):
        return value.keys() == example.keys() and all(_is_like(value[key], example[key]) for key in example)
    return isinstance(value, bool) or value > 0


class Idefics3Processor(ImageProcessor):
    """An image is cut into tiles, which are followed by a small copy of the whole."""

    overridable_options: ClassVar[Mapping[str, Any]] = {"do_image_splitting": False, "size": {"longest_edge": 1024}}
    pillow_class = "Idefics3ImageProcessorPil"
    _SEPARATOR = "<fake_token_around_image>"

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        self._processor = getattr(transformers, self.pillow_class).from_pretrained(checkpoint.folder, **self._overrides)
        self.patches_per_token = config.scale_factor**2
        patches_per_side = self._processor.max_image_size["longest_edge"] // config.vision_config.patch_size
        self._tokens_per_tile: int = patches_per_side**2 // config.scale_factor**2

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        num_columns, num_rows = self._tile_grid(width, height)
        tile = self.marker(tokenizer) * self._tokens_per_tile
        lines = [
            "".join(f"{self._SEPARATOR}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(num_columns))
            for row in range(num_rows)
        ]
        tiles = "\n".join(lines) + "\n\n" if lines else ""
        text = f"{tiles}{self._SEPARATOR}<global-img>{tile}{self._SEPARATOR}"
        return ImageTokens(text, (num_rows * num_columns + 1) * self._tokens_per_tile)

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and the rows, which are 0 for an image that is not cut up.

        transformers' `get_number_of_image_patches` miscounts unless the longest edge is a whole number of tiles.
        """
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self._processor.do_image_splitting:
            return 0, 0
        if self._processor.do_resize:
            shape_only = np.broadcast_to(0, (height, width))
            height, width = get_resize_output_image_size(shape_only, self._processor.size["longest_edge"])
        tile_size = self._processor.max_image_size["longest_edge"]
        aspect_ratio = width / height
        # The longer side is stretched to whole tiles first, and the shorter one follows it.
        if width >= height:
            num_columns = cdiv(width, tile_size)
            num_rows = cdiv(int(num_columns * tile_size / aspect_ratio), tile_size)
        else:
            num_rows = cdiv(height, tile_size)
            num_columns = cdiv(int(num_rows * tile_size * aspect_ratio), tile_size)
        return (num_columns, num_rows) if num_columns * num_rows > 1 else (0, 0)

    def preprocess(self, image: Image) -> list[TowerInputs]:
        tiles = self._processor([[image]], return_tensors="np")["pixel_values"][0]
        return [{"pixel_values": tile[None, None]} for tile in tiles]


class SmolVLMProcessor(Idefics3Processor):
    pillow_class = "SmolVLMImageProcessorPil"


class Qwen3VLProcessor(ImageProcessor):
    """An image keeps about its size, and its tokens have a row and a column."""

    overridable_options: ClassVar[Mapping[str, Any]] = {
        "min_pixels": 65536,
        "max_pixels": 1048576,
        "size": {"shortest_edge": 65536, "longest_edge": 1048576},
    }
    default_mrope_section: ClassVar[list[int] | None] = [24, 20, 20]

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        self._processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder, **self._overrides)
        self.patches_per_token = self._processor.merge_size**2

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        token_side = self._processor.patch_size * self._processor.merge_size
        pixels = self._processor.size
        height, width = smart_resize(height, width, token_side, pixels["shortest_edge"], pixels["longest_edge"])
        num_tokens = (height // token_side) * (width // token_side)
        return ImageTokens(self.marker(tokenizer) * num_tokens, num_tokens, grid_width=width // token_side)

    def preprocess(self, image: Image) -> list[TowerInputs]:
        return [dict(self._processor([image], return_tensors="np"))]


class Qwen3_5Processor(Qwen3VLProcessor):
    default_mrope_section: ClassVar[list[int] | None] = [11, 11, 10]


class Gemma3Processor(ImageProcessor):
    """Every image is resized to one square."""

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        self._processor = transformers.Gemma3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._num_tokens: int = config.mm_tokens_per_image
        self._begin_id: int = config.boi_token_id
        self._end_id: int = config.eoi_token_id
        vision = config.vision_config
        self.patches_per_token = (vision.image_size // vision.patch_size) ** 2 / self._num_tokens
        self.max_bidirectional_tokens = self._num_tokens

    def marker(self, tokenizer: Tokenizer) -> str:
        return tokenizer.id_to_token(self._begin_id)

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        begin, placeholder, end = map(tokenizer.id_to_token, (self._begin_id, self.placeholder_id, self._end_id))
        return ImageTokens(f"\n\n{begin}{placeholder * self._num_tokens}{end}\n\n", self._num_tokens)

    def preprocess(self, image: Image) -> list[TowerInputs]:
        processed = self._processor([image], do_pan_and_scan=False, return_tensors="np")
        return [{"pixel_values": processed["pixel_values"]}]


class Gemma4Processor(ImageProcessor):
    """An image keeps its shape, and is resized to about a fixed number of tokens."""

    overridable_options: ClassVar[Mapping[str, Any]] = {"max_soft_tokens": 140}
    num_mlp_matrices = 3

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        self._processor = transformers.Gemma4ImageProcessorPil.from_pretrained(checkpoint.folder, **self._overrides)
        self._begin_id: int = config.boi_token_id
        self._end_id: int = config.eoi_token_id
        self.patches_per_token = self._processor.pooling_kernel_size**2
        if config.text_config.use_bidirectional_attention == "vision":
            self.max_bidirectional_tokens = self._processor.max_soft_tokens

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch_size = self._processor.patch_size
        pooling_size = self._processor.pooling_kernel_size
        max_patches = self._processor.max_soft_tokens * pooling_size**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch_size, max_patches, pooling_size)
        num_tokens = height * width // (patch_size * pooling_size) ** 2
        begin, placeholder, end = map(tokenizer.id_to_token, (self._begin_id, self.placeholder_id, self._end_id))
        return ImageTokens(f"{begin}{placeholder * num_tokens}{end}", num_tokens)

    def preprocess(self, image: Image) -> list[TowerInputs]:
        processed = self._processor([image], return_tensors="np")
        return [{name: processed[name] for name in ("pixel_values", "image_position_ids")}]
