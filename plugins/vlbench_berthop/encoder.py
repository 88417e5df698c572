"""The fitted PixelHop++ feature extractor: a Saab tree followed by per-channel PCA."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from vlbench import ConfigError, DatasetError, Floats, parallel_map, track

from .pca import ChannelPca, fit_channel_pcas
from .saab import GrayscaleImage, SaabLevel, apply_tree, fit_tree

_BATCH_SIZE = 192


@dataclass(frozen=True, eq=False)
class PixelHopEncoder:
    """The levels of a fitted Saab tree, and the PCA of each level's channels."""

    levels: Sequence[SaabLevel]
    pcas: Sequence[ChannelPca]

    @classmethod
    def fit(
        cls,
        images: Sequence[GrayscaleImage],
        *,
        depth: int,
        threshold: float,
        max_features: int,
        thread_count: int,
    ) -> Self:
        """Fit the Saab tree and the PCAs.

        Args:
            images: Training images, all of the same shape.
            depth: Maximum number of levels.
            threshold: Minimum energy of a retained channel.
            max_features: Total number of principal components, divided equally among the channels.
            thread_count: Number of worker and BLAS threads.

        Raises:
            DatasetError: If there are fewer than two images.
            ConfigError: If `threshold` retains no channel, or more than `max_features` channels.
        """
        if len(images) < 2:
            raise DatasetError(
                f"pixelhop requires at least 2 training images, got {len(images)}. Add images to "
                "the training set."
            )
        with tempfile.TemporaryFile() as spool_file, threadpool_limits(thread_count):
            # Decoding costs more than a pass of the fit, so each image is decoded only once.
            for image in track(images, "Reading images for PixelHop++"):
                spool_file.write(image.tobytes())
            spool_file.flush()
            pixels = np.memmap(spool_file, np.uint8, "r", shape=(len(images), *image.shape))
            levels = fit_tree(pixels, depth, threshold, thread_count)
            channel_count = sum(len(level.parents) for level in levels)
            if channel_count > max_features:
                raise ConfigError(
                    f"pixelhop retained {channel_count} channels, but vectors * width allows at "
                    f"most {max_features} features. Increase the 'vectors', 'width' or 'threshold' "
                    "parameter."
                )

            def iter_batches() -> Iterator[list[Floats]]:
                for start in range(0, len(pixels), _BATCH_SIZE):
                    batch = list(pixels[start : start + _BATCH_SIZE])
                    yield _compute_feature_maps(levels, batch, thread_count)

            return cls(levels, fit_channel_pcas(iter_batches, max_features // channel_count))

    def encode_images(self, images: Sequence[GrayscaleImage], thread_count: int) -> list[Floats]:
        """Return the PCA scores of `images`, with shape (N, channels, components) per level."""
        level_maps = _compute_feature_maps(self.levels, images, thread_count)
        return [pca.transform(maps) for pca, maps in zip(self.pcas, level_maps, strict=True)]

    def to_state(self) -> dict[str, NDArray[Any]]:
        """Return all fitted arrays, keyed by field name and level index, such as `kernels0`."""
        return {
            f"{field_name}{level_index}": array
            for transforms in (self.levels, self.pcas)
            for level_index, transform in enumerate(transforms)
            for field_name, array in vars(transform).items()
        }

    @classmethod
    def from_state(cls, state: Mapping[str, NDArray[Any]]) -> Self:
        """Rebuild an encoder from `state`, the output of `to_state`."""
        depth = sum(key.startswith("parents") for key in state)

        def get_arrays(transform_class: type, level_index: int) -> dict[str, NDArray[Any]]:
            field_names = [field.name for field in fields(transform_class)]
            return {name: state[f"{name}{level_index}"] for name in field_names}

        levels = [SaabLevel(**get_arrays(SaabLevel, index)) for index in range(depth)]
        pcas = [ChannelPca(**get_arrays(ChannelPca, index)) for index in range(depth)]
        return cls(levels, pcas)


def _compute_feature_maps(
    levels: Sequence[SaabLevel], images: Sequence[GrayscaleImage], thread_count: int
) -> list[Floats]:
    """Return the pooled maps of `images`, with shape (channels, N, pixels) per level."""
    level_batches: list[Floats] = []
    tree_outputs = parallel_map(partial(apply_tree, levels), images, thread_count)
    for image_index, (_, *level_maps) in enumerate(tree_outputs):
        if image_index == 0:
            level_batches = [
                np.empty((len(maps), len(images), maps[0].size), np.float32) for maps in level_maps
            ]
        for batch, maps in zip(level_batches, level_maps, strict=True):
            batch[:, image_index] = maps.reshape(len(maps), -1)
    return level_batches
