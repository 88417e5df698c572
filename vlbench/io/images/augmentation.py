"""Deterministic random crops and horizontal flips, for data augmentation."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from vlbench.components.dataset import ImageSource
from vlbench.utils.hashing import hash_values

_MAX_ASPECT_RATIO = 4 / 3


@dataclass(frozen=True, eq=False)
class RandomCrop:
    """A random resized crop of an image, seeded by `source_hash` and `crop_index`."""

    source: ImageSource
    source_hash: str
    """The content hash of `source`."""
    crop_index: int
    min_area_fraction: float
    """The minimum fraction of the image's area that the crop covers."""
    is_mirrored: bool

    @property
    def key(self) -> str:
        """Return the hash that identifies this crop in the feature cache."""
        return hash_values(
            "view", self.source_hash, self.crop_index, self.min_area_fraction, self.is_mirrored
        )

    def transform_image(self, image: Image.Image) -> Image.Image:
        """Crop `image`, resize the crop to the original size, and mirror it if `is_mirrored`."""
        rng = np.random.default_rng([int(hash_values(self.source_hash), 16), self.crop_index])
        area_fraction = rng.uniform(self.min_area_fraction, 1)
        # At an aspect ratio above 1 / area_fraction, the crop would extend outside the image.
        aspect_ratio = min(_MAX_ASPECT_RATIO, 1 / area_fraction) ** rng.uniform(-1, 1)
        relative_size = np.minimum(
            [math.sqrt(area_fraction * aspect_ratio), math.sqrt(area_fraction / aspect_ratio)], 1
        )
        origin = rng.uniform(0, 1 - relative_size)
        left, top, right, bottom = np.array([origin, origin + relative_size]).clip(0, 1).ravel()
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        cropped_image = image.resize(image.size, Image.Resampling.BICUBIC, box)
        return ImageOps.mirror(cropped_image) if self.is_mirrored else cropped_image
