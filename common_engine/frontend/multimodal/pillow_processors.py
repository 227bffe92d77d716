"""The image processors of Llama 4 and Kimi K2.5, on Pillow.

transformers has these two only on torch and torchvision, which a router does not load. Tests compare them with those.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import numpy.typing as npt
from PIL import Image

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.multimodal.image_processors import ImageProcessor, ImageTokens, TowerInputs
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.math import cdiv

Pixels = npt.NDArray[np.float32]  # [channels, height, width]


class _PillowProcessor(ImageProcessor):
    overridable_options: ClassVar[Mapping[str, Any]] = {"max_patches": 16}
    default_resample: Image.Resampling

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        nested = checkpoint.json("processor_config.json").get("image_processor")
        self._options: dict[str, Any] = (nested or checkpoint.json("preprocessor_config.json")) | self._overrides
        self._resample = Image.Resampling(self._options.get("resample", self.default_resample))
        self._rescale_factor: float = self._options.get("rescale_factor", 1 / 255)
        self._mean = np.array(self._options.get("image_mean", 0.5), np.float32).reshape(-1, 1, 1)
        self._std = np.array(self._options.get("image_std", 0.5), np.float32).reshape(-1, 1, 1)

    def _resize_and_pad(self, image: Image.Image, size: tuple[int, int], canvas_size: tuple[int, int]) -> Pixels:
        """The image lies at the top left of a black canvas. Its values are still those from 0 to 255."""
        canvas = Image.new("RGB", canvas_size)
        canvas.paste(image.resize(size, self._resample))
        return np.asarray(canvas, np.float32).transpose(2, 0, 1)


class Llama4Processor(_PillowProcessor):
    """An image is fitted into a grid of tiles, which are followed by a small copy of the whole if there are several."""

    default_resample = Image.Resampling.BILINEAR

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        super()._read_options(checkpoint, config)
        self._tile_size: int = self._options.get("size", {}).get("height", 336)
        self._max_tiles: int = self._options.get("max_patches", 16)
        self._fills_largest_grid: bool = self._options.get("resize_to_max_canvas", False)
        self.patches_per_token = round(config.vision_config.pixel_shuffle_ratio**-2)
        num_patches = (self._tile_size // config.vision_config.patch_size) ** 2
        self._tokens_per_tile = int(num_patches // self.patches_per_token)

    def marker(self, tokenizer: Tokenizer) -> str:
        return "<|image|>"

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        num_columns, num_rows = self._choose_grid(width, height)
        tile = tokenizer.id_to_token(self.placeholder_id) * self._tokens_per_tile
        if num_columns * num_rows == 1:
            return ImageTokens(f"<|image_start|><|image|>{tile}<|image_end|>", self._tokens_per_tile)
        row = "<|tile_x_separator|>".join([tile] * num_columns) + "<|tile_y_separator|>"
        text = f"<|image_start|>{row * num_rows}<|image|>{tile}<|image_end|>"
        return ImageTokens(text, (num_columns * num_rows + 1) * self._tokens_per_tile)

    def preprocess(self, image: Image.Image) -> list[TowerInputs]:
        side = self._tile_size
        num_columns, num_rows = self._choose_grid(*image.size)
        canvas_size = (num_columns * side, num_rows * side)
        canvas = self._resize_and_pad(image, self._fitted_size(*image.size, *canvas_size), canvas_size)
        tiles = [tile for row in np.split(canvas, num_rows, axis=1) for tile in np.split(row, num_columns, axis=2)]
        if len(tiles) > 1:
            tiles.append(self._resize_and_pad(image, (side, side), (side, side)))
        return [{"pixel_values": self._normalize(tile)[None]} for tile in tiles]

    def _choose_grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and the rows of the smallest grid that holds the image, or else shrinks it least."""
        scales = {
            (columns, rows): min(columns * self._tile_size / width, rows * self._tile_size / height)
            for rows in range(1, self._max_tiles + 1)
            for columns in range(1, self._max_tiles // rows + 1)
        }
        large_enough = [scale for scale in scales.values() if scale >= 1]
        chosen = min(large_enough) if large_enough and not self._fills_largest_grid else max(scales.values())
        return min((grid for grid, scale in scales.items() if scale == chosen), key=math.prod)

    def _fitted_size(self, width: int, height: int, max_width: int, max_height: int) -> tuple[int, int]:
        if not self._fills_largest_grid:
            # An image is enlarged only as far as one tile.
            max_width = min(max(width, self._tile_size), max_width)
            max_height = min(max(height, self._tile_size), max_height)
        if max_width / width < max_height / height:
            return max_width, max(min(math.floor(height * (max_width / width)), max_height), 1)
        return max(min(math.floor(width * (max_height / height)), max_width), 1), max_height

    def _normalize(self, pixels: Pixels) -> Pixels:
        """The model was trained on pixels that were rounded to bfloat16 after each of these operations."""
        rescaled = _round_to_bfloat16(pixels * np.float32(self._rescale_factor))
        centred = _round_to_bfloat16(rescaled - _round_to_bfloat16(self._mean))
        return _round_to_bfloat16(centred / _round_to_bfloat16(self._std))


def _round_to_bfloat16(values: npt.NDArray[Any]) -> Pixels:
    """Rounds float32 to its upper 16 bits, with ties to even."""
    bits = values.view(np.uint32)
    rounded: Pixels = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return rounded


class KimiK25Processor(_PillowProcessor):
    """An image is never enlarged. It is shrunk to a limit on its patches, and padded to whole tokens."""

    default_resample = Image.Resampling.BICUBIC

    def _read_options(self, checkpoint: Checkpoint, config: Any) -> None:
        super()._read_options(checkpoint, config)
        self._patch_size: int = self._options.get("patch_size", 14)
        self._merge_size: int = self._options.get("merge_size", 2)
        self._max_patches: int = self._options.get("max_patches", 16384)
        self._max_side: int = self._options.get("size", {}).get("max_height", 512) * self._patch_size
        self.patches_per_token = self._merge_size**2

    def tokens(self, tokenizer: Tokenizer, width: int, height: int) -> ImageTokens:
        num_tokens = math.prod(self._token_grid(self._shrunk_size(width, height)))
        return ImageTokens(self.marker(tokenizer) * num_tokens, num_tokens)

    def preprocess(self, image: Image.Image) -> list[TowerInputs]:
        side = self._patch_size
        size = self._shrunk_size(*image.size)
        num_columns, num_rows = (count * self._merge_size for count in self._token_grid(size))
        pixels = self._resize_and_pad(image, size, (num_columns * side, num_rows * side))
        normalized = (pixels * np.float32(self._rescale_factor) - self._mean) / self._std
        patches = normalized.reshape(3, num_rows, side, num_columns, side).transpose(1, 3, 0, 2, 4)
        grid = np.array([[1, num_rows, num_columns]])
        return [{"pixel_values": patches.reshape(-1, 3, side, side), "image_grid_thw": grid}]

    def _shrunk_size(self, width: int, height: int) -> tuple[int, int]:
        num_patches = max(width // self._patch_size, 1) * max(height // self._patch_size, 1)
        scale = min(1, math.sqrt(self._max_patches / num_patches), self._max_side / max(width, height))
        return max(int(width * scale), 1), max(int(height * scale), 1)

    def _token_grid(self, size: tuple[int, int]) -> list[int]:
        return [cdiv(length, self._patch_size * self._merge_size) for length in size]
