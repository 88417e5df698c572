"""The `precomputed` backbone: features that are read from an .npz file."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlbench import DatasetError, Floats, Ints, Rows, Spec, StoredFeatures, unpack
from vlbench_local_datasets.formatting import format_list
from vlbench_local_datasets.normalization import normalize_path

type _FeatureType = Literal["pooled", "tokens"]

_ARRAY_NAMES: dict[_FeatureType, str] = {"pooled": "features", "tokens": "tokens"}
_AXIS_NAMES: dict[_FeatureType, tuple[str, ...]] = {
    "pooled": ("images", "width"),
    "tokens": ("images", "tokens", "width"),
}
_VALUES_PER_CHUNK = 1 << 20


class _ValidatedFeatures(NamedTuple):
    """A memory-mapped feature array (N, ...), and a mask (N,) of its rows that are finite."""

    features: NDArray[Any]
    is_finite: NDArray[np.bool_]


@dataclass
class PrecomputedBackbone(StoredFeatures):
    """An .npz file with `paths` (N,), and `features` (N, D), `tokens` (N, T, width) or both.

    file: the .npz file. Its paths are those of the manifest, or relative to the dataset directory.
        It is extracted into the cache once, and its arrays are memory-mapped from there.
    """

    file: Path

    def describe(self, spec: Spec) -> Spec:
        try:
            with zipfile.ZipFile(self.file) as archive:
                array_names = [name.removesuffix(".npy") for name in archive.namelist()]
        except (OSError, zipfile.BadZipFile) as error:
            raise DatasetError(
                f"Cannot read {self.file}: {error}. The 'file' parameter must be an .npz file, as "
                "written by numpy.savez."
            ) from error
        feature_types = tuple(
            feature_type for feature_type, name in _ARRAY_NAMES.items() if name in array_names
        )
        if "paths" not in array_names or not feature_types:
            raise DatasetError(
                f"{self.file} contains {format_list(array_names) or 'no arrays'}: expected the "
                "arrays `paths`, and `features` or `tokens`. Save the arrays under these names."
            )
        return replace(spec, provides=feature_types)

    def look_up(self, names: Sequence[str], kind: _FeatureType) -> Rows:
        if kind not in self._feature_cache:
            self._feature_cache[kind] = self._load_features(kind)
        features, is_finite = self._feature_cache[kind]
        row_indices = [self._find_row_index(normalize_path(name)) for name in names]
        missing_names = [
            name for name, index in zip(names, row_indices, strict=True) if index is None
        ]
        if missing_names:
            raise DatasetError(
                f"{self.file} has no features for {format_list(missing_names)}. Its first path is "
                f"{self._paths[0]}. Encode the same dataset, or make `paths` match the dataset."
            )
        image_count = len(set(map(normalize_path, names)))
        if len(set(row_indices)) < image_count:
            raise DatasetError(
                f"{self.file} matches {image_count} images to {len(set(row_indices))} rows, since "
                "images in different directories have the same file name. Expected one row per "
                "image. Save full paths in `paths`."
            )
        index_array = np.array(row_indices, np.intp)
        non_finite_names = [
            name for name, index in zip(names, index_array, strict=True) if not is_finite[index]
        ]
        if non_finite_names:
            raise DatasetError(
                f"{self.file} has NaN or infinity for {format_list(non_finite_names)}: expected "
                "finite features. Encode these images again."
            )
        return _RowSubset(features, index_array)

    def _find_row_index(self, path: str) -> int | None:
        """Return the row index of `path`, or else of its file name.

        A manifest of bare file names yields an .npz file of bare names, whereas the datasets
        yield resolved paths.
        """
        file_name = path.rpartition("/")[2]
        return self._row_index_by_path.get(path, self._row_index_by_path.get(file_name))

    def _load_features(self, feature_type: _FeatureType) -> _ValidatedFeatures:
        """Memory-map the array of `feature_type`, and validate its type, shape and duplicates."""
        array_name = _ARRAY_NAMES[feature_type]
        axis_names = _AXIS_NAMES[feature_type]
        features = self._open_array(array_name)
        is_numeric = features.dtype.kind in "fiu"
        if not is_numeric or features.ndim != len(axis_names) or 0 in features.shape:
            raise DatasetError(
                f"`{array_name}` in {self.file} has dtype {features.dtype} and shape "
                f"{features.shape}. Save a numeric array of shape ({', '.join(axis_names)})."
            )
        if len(features) != len(self._paths):
            raise DatasetError(
                f"{self.file} has {len(self._paths)} paths but {len(features)} rows in "
                f"`{array_name}`. Save one row per path."
            )
        for index, path in enumerate(self._paths):
            last_index = self._row_index_by_path[path]
            if last_index != index and not np.array_equal(features[last_index], features[index]):
                raise DatasetError(
                    f"{self.file} has different features for the duplicate path {path}, in rows "
                    f"{index} and {last_index}. Expected one row per path. Remove one of the rows."
                )
        rows_per_chunk = _VALUES_PER_CHUNK // features[0].size + 1
        finite_masks = []
        for start in range(0, len(features), rows_per_chunk):
            chunk = features[start : start + rows_per_chunk]
            finite_masks.append(np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1))
        return _ValidatedFeatures(features, np.concatenate(finite_masks))

    @cached_property
    def _feature_cache(self) -> dict[_FeatureType, _ValidatedFeatures]:
        return {}

    @cached_property
    def _row_index_by_path(self) -> dict[str, int]:
        return {path: index for index, path in enumerate(self._paths)}

    @cached_property
    def _extracted_directory(self) -> Path:
        return unpack(self.file)

    @cached_property
    def _paths(self) -> list[str]:
        paths = self._open_array("paths")
        if paths.dtype.kind not in "USiu" or paths.ndim != 1:
            raise DatasetError(
                f"`paths` in {self.file} has dtype {paths.dtype} and shape {paths.shape}. Save a "
                "one-dimensional array of strings."
            )
        decoded_paths = np.char.decode(paths, "utf-8") if paths.dtype.kind == "S" else paths
        return [normalize_path(str(path).strip()) for path in decoded_paths.tolist()]

    def _open_array(self, array_name: str) -> NDArray[Any]:
        try:
            # Unlike numpy.load, open_memmap can never unpickle.
            return np.lib.format.open_memmap(
                self._extracted_directory / f"{array_name}.npy", mode="r"
            )
        except (OSError, ValueError) as error:
            raise DatasetError(
                f"Cannot read `{array_name}` in {self.file}: {error} Save numeric or string "
                "arrays, such as numpy.array(paths, dtype=str): object arrays could execute code."
            ) from error


@dataclass(frozen=True, eq=False)
class _RowSubset:
    """A lazy view of the rows of a memory-mapped array at `row_indices`."""

    array: NDArray[Any]
    row_indices: Ints

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.row_indices), *self.array.shape[1:])

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, indices: slice | Ints, /) -> Floats:
        return np.asarray(self.array[self.row_indices[indices]], np.float32)
