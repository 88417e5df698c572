"""The feature vectors on which out-of-distribution images are detected, for any method."""

from collections.abc import Collection, Sequence

import numpy as np

from vlbench.components.arrays import Floats, Ints
from vlbench.components.spec import InputType
from vlbench.features.input_provider import InputProvider
from vlbench.features.input_types import FEATURE_TYPES, INPUT_TYPES

_BATCH_SIZE = 256
_MAX_SEGMENT_COUNT = 3


def select_ood_feature_types(
    capabilities: Collection[str], input_types: Collection[InputType]
) -> tuple[InputType, ...]:
    """Return the feature types in `capabilities` except "tokens", else those in `input_types`.

    The result is empty for a method that reads no image.
    """
    if not any(INPUT_TYPES[input_type].source == "image" for input_type in input_types):
        return ()
    compact_types = tuple(
        name for name in FEATURE_TYPES if name in capabilities and name != "tokens"
    )
    return compact_types or tuple(name for name in FEATURE_TYPES if name in input_types)


def compute_ood_features(
    provider: InputProvider, indices: Ints, feature_types: Sequence[InputType]
) -> Floats:
    """Return (N, V, D) vectors of the samples at `indices`, zero-padded to a common width.

    A sequence of vectors is reduced to the mean of each third.
    """
    arrays = []
    for feature_type in feature_types:
        features = provider.backbone.get_features(provider.sample_table, indices, feature_type)
        batches = [
            _pool_segments(features[start : start + _BATCH_SIZE])
            for start in range(0, len(indices), _BATCH_SIZE)
        ]
        arrays.append(np.concatenate(batches))
    width = max(array.shape[2] for array in arrays)
    return np.hstack(
        [np.pad(array, ((0, 0), (0, 0), (0, width - array.shape[2]))) for array in arrays]
    )


def _pool_segments(batch: Floats) -> Floats:
    vectors = batch.reshape(len(batch), -1, batch.shape[-1])
    segments = np.array_split(vectors, min(_MAX_SEGMENT_COUNT, vectors.shape[1]), axis=1)
    return np.stack([segment.mean(axis=1) for segment in segments], axis=1)
