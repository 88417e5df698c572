"""Draw a contact sheet: a grid with a few preprocessed images of each class."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vlbench.errors import ConfigError

IMAGES_PER_ROW = 8

_TILE_SIZE = 160
_GAP = 8
_HEADING_HEIGHT = 28
_CAPTION_HEIGHT = 16
# Neither black nor white, so that padding added by a backbone's preprocessing is visible.
_BACKGROUND_COLOR = (32, 48, 72)


def resize_to_tile(preprocessed: Any) -> Any:
    """Downscale `preprocessed` in place to the tile size if it is a PIL image, and return it."""
    if isinstance(preprocessed, Image.Image):
        preprocessed.thumbnail((_TILE_SIZE, _TILE_SIZE))
    return preprocessed


def convert_to_images(preprocessed: Sequence[Any]) -> list[Image.Image]:
    """Convert `preprocessed`, the outputs of a backbone's `prepare`, to PIL images.

    All arrays are rescaled with the same per-channel range, which preserves relative contrast.

    Raises:
        ConfigError: If an item of `preprocessed` is not an image or an image-shaped array.
    """
    if all(isinstance(item, Image.Image) for item in preprocessed):
        return list(preprocessed)
    arrays = [_convert_to_channels_last(item) for item in preprocessed]
    minimum = np.min([array.min(axis=(0, 1)) for array in arrays], axis=0)
    maximum = np.max([array.max(axis=(0, 1)) for array in arrays], axis=0)
    value_range: NDArray[np.float32] = maximum - minimum
    images = []
    for array in arrays:
        pixels = np.rint((array - minimum) * 255 / np.where(value_range, value_range, 1))
        rgb_pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
        images.append(Image.fromarray(rgb_pixels.astype(np.uint8)))
    return images


def _convert_to_channels_last(preprocessed: Any) -> NDArray[np.float32]:
    try:
        # A Hugging Face processor returns named arrays, and the largest one has the pixels.
        candidates = preprocessed.values() if isinstance(preprocessed, Mapping) else [preprocessed]
        array = max(map(np.asarray, candidates), key=np.size).astype(np.float32).squeeze()
    except (TypeError, ValueError) as error:
        raise _build_not_an_image_error(f"a {type(preprocessed).__name__}") from error
    if array.ndim == 4:  # Multiple crops, which are concatenated horizontally.
        array = np.concatenate(array, axis=-1 if array.shape[1] == 3 else -2)
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3 and 3 in (array.shape[0], array.shape[2]):
        return np.moveaxis(array, 0, 2) if array.shape[0] == 3 else array
    raise _build_not_an_image_error(f"an array of shape {array.shape}")


def _build_not_an_image_error(description: str) -> ConfigError:
    return ConfigError(
        f"Cannot draw a contact sheet: the backbone's `prepare` returned {description}, expected "
        "an image or an array of shape (H, W), (3, H, W) or (H, W, 3). Omit --backbone."
    )


def draw_contact_sheet(
    title: str, rows_by_heading: Mapping[str, Sequence[tuple[str, Image.Image]]]
) -> Image.Image:
    """Draw one row of (caption, image) tiles under each heading of `rows_by_heading`."""
    row_height = _HEADING_HEIGHT + _TILE_SIZE + _CAPTION_HEIGHT
    width = IMAGES_PER_ROW * (_TILE_SIZE + _GAP) + _GAP
    height = _HEADING_HEIGHT + len(rows_by_heading) * row_height + _GAP
    sheet = Image.new("RGB", (width, height), _BACKGROUND_COLOR)
    canvas = ImageDraw.Draw(sheet)
    heading_font = ImageFont.load_default(16)
    caption_font = ImageFont.load_default(11)
    canvas.text((_GAP, _GAP), title, "lightgray", heading_font)
    for row_index, (heading, tiles) in enumerate(rows_by_heading.items()):
        row_y = _HEADING_HEIGHT + row_index * row_height
        tile_y = row_y + _HEADING_HEIGHT
        canvas.text((_GAP, row_y + 6), heading, "white", heading_font)
        for column_index, (caption, image) in enumerate(tiles):
            tile_x = _GAP + column_index * (_TILE_SIZE + _GAP)
            sheet.paste(ImageOps.contain(image, (_TILE_SIZE, _TILE_SIZE)), (tile_x, tile_y))
            # Captions are paths, whose end is the most informative part.
            while canvas.textlength(caption, caption_font) > _TILE_SIZE:
                caption = caption[1:]
            canvas.text((tile_x, tile_y + _TILE_SIZE + 2), caption, "lightgray", caption_font)
    return sheet
