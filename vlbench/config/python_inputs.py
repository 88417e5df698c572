"""Conversion of DataFrames, arrays and torch modules to dataset and backbone configurations.

A DataFrame or array is saved under its content hash, and passed to the component whose `Spec.opens`
lists the file's suffix. Keys, cluster jobs and `benchmark.toml` then treat it like any other file.
"""

import hashlib
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vlbench.components.spec import Spec
from vlbench.config.schema import BenchmarkConfig, load_config
from vlbench.errors import ConfigError, DatasetError, PluginError
from vlbench.models.torch_module import TorchModule
from vlbench.registry.discovery import Registry, require_unique_entry, validate_spec
from vlbench.utils.atomic_io import write_bytes

type _SaveInput = Callable[[str, bytes], Path]
"""Saves content under a file name, and returns the absolute path of the file."""

_DATASET_KEYS = ("dataset", "datasets", "test_on")
_HASH_PREFIX_LENGTH = 16


def load_config_with_objects(
    registry: Registry,
    source: str | Path | None,
    overrides: Mapping[str, Any],
    get_input_directory: Callable[[], Path],
    list_sample_names: Callable[[BenchmarkConfig], list[str]],
) -> BenchmarkConfig:
    """Call `load_config` with `overrides` that may contain in-memory datasets and backbones.

    Args:
        registry: The available components.
        source: The name or path of a benchmark, or None.
        overrides: Values by key of `BenchmarkConfig`. None values are ignored.
        get_input_directory: Returns the directory in whose `inputs/` subdirectory DataFrames and
            arrays are saved. It is called only if there are any.
        list_sample_names: Returns the sample names of a configuration's dataset, in the dataset's
            order. It is called only for a feature array without paths.

    Raises:
        ConfigError: If a value is invalid.
        DatasetError: If a feature array has an invalid type or shape.
    """
    options = {key: value for key, value in overrides.items() if value is not None}

    def save_input(filename: str, content: bytes) -> Path:
        content_hash = hashlib.sha256(content).hexdigest()[:_HASH_PREFIX_LENGTH]
        path = get_input_directory() / "inputs" / content_hash / filename
        if not path.is_file() or path.read_bytes() != content:
            write_bytes(path, content)
        return path.absolute()

    def get_sample_names() -> list[str]:
        config = load_config(registry, source, options | {"backbones": None})
        dataset_count = len(config.datasets) + len(config.test_on)
        if dataset_count > 1:
            raise ConfigError(
                f"A feature array without paths requires exactly one dataset, got {dataset_count}. "
                "Pass the backbone as (paths, features)."
            )
        return list_sample_names(config)

    if "data" in options and _is_dataframe(_unwrap_dataset(options.get("dataset"))):
        raise ConfigError(
            "data= cannot be combined with a DataFrame. To set the image directory, pass "
            'dataset={"name": frame, "images": DIRECTORY}.'
        )
    for key in options.keys() & _DATASET_KEYS:
        options[key] = [
            _convert_dataset(dataset, save_input) for dataset in _list_components(options[key])
        ]
    if "backbones" in options:
        options["backbones"] = [
            _convert_backbone(registry, backbone, save_input, get_sample_names)
            for backbone in _list_components(options["backbones"])
        ]
    return load_config(registry, source, options)


def _is_instance(value: object, package_name: str, class_name: str) -> bool:
    """Return whether `value` is a `package_name.class_name`, without importing the package."""
    return any(
        base_class.__name__ == class_name and base_class.__module__.split(".")[0] == package_name
        for base_class in type(value).__mro__
    )


def _is_dataframe(value: object) -> bool:
    return _is_instance(value, "pandas", "DataFrame")


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or _is_instance(value, "torch", "Tensor")


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_feature_pair(value: Any) -> bool:
    """Return whether `value` is `(paths, features)`, as opposed to a list of two backbones."""
    if not _is_pair(value):
        return False
    paths, features = value
    if not _is_array(features):
        return False
    if isinstance(paths, list | tuple):
        return not _is_feature_pair(paths) and not _is_module_pair(paths)
    return getattr(paths, "ndim", 0) == 1


def _is_module_pair(value: Any) -> bool:
    """Return whether `value` is `(module, transform)`."""
    if not _is_pair(value):
        return False
    module, transform = value
    return _is_instance(module, "torch", "Module") and callable(transform)


def _list_components(value: Any) -> list[Any]:
    """Return `value` as a list. `(paths, features)` or `(module, transform)` is one element."""
    is_backbone_pair = _is_feature_pair(value) or _is_module_pair(value)
    return list(value) if isinstance(value, list | tuple) and not is_backbone_pair else [value]


def _unwrap_dataset(dataset: Any) -> Any:
    """Return `dataset["name"]` for a mapping, `dataset.target` for a `Spec`, or else `dataset`."""
    if isinstance(dataset, Mapping):
        return dataset.get("name")
    return dataset.target if isinstance(dataset, Spec) else dataset


def _convert_dataset(dataset: Any, save_input: _SaveInput) -> Any:
    """If `dataset` is a DataFrame, save it with `save_input` and return the manifest's config.

    The `images` parameter defaults to the working directory. Any other `dataset` is returned as is.
    """
    frame = _unwrap_dataset(dataset)
    if not _is_dataframe(frame):
        return dataset
    dataset_name = validate_spec(dataset).name if isinstance(dataset, Spec) else "dataframe"
    frame = frame.map(_format_cell)
    csv_text = frame.to_csv(index=_is_index_column(frame), lineterminator="\n")
    manifest_path = save_input(f"{dataset_name}.csv", csv_text.encode())
    params = dataset if isinstance(dataset, Mapping) else {}
    return {"images": Path.cwd(), **params, "name": str(manifest_path)}


def _is_index_column(frame: Any) -> bool:
    """Return whether `frame.index` has a name that no column has, or is unnamed and textual."""
    index_names = [name for name in frame.index.names if name]
    if index_names:
        return any(name not in frame.columns for name in index_names)
    return bool(frame.index.inferred_type == "string")


def _format_cell(value: object) -> object:
    """Return `value` joined with "|" if it is a collection, and otherwise unchanged."""
    if isinstance(value, list | tuple | set | frozenset | np.ndarray):
        return "|".join(sorted(map(str, value))) or "[]"
    return value


def _convert_backbone(
    registry: Registry,
    backbone: Any,
    save_input: _SaveInput,
    get_sample_names: Callable[[], list[str]],
) -> Any:
    """Convert `backbone`: a torch module to a `Spec`, or a feature array to a saved file's config.

    Other backbones are returned unchanged.
    """
    target: Any = validate_spec(backbone).target if isinstance(backbone, Spec) else backbone
    if _is_instance(target, "torch", "Module"):
        raise ConfigError(
            f"The torch module {type(target).__name__} has no preprocessing transform. Pass the "
            "backbone as (module, transform)."
        )
    if _is_module_pair(target):
        module, transform = target
        target = TorchModule(module, transform)
    if isinstance(target, TorchModule):
        if isinstance(backbone, Spec):
            return replace(backbone, target=target)
        module_name = re.sub(r"[^a-z0-9]+", "-", type(target.module).__name__.lower()).strip("-")
        return Spec(module_name or "module", target)

    if _is_array(target):
        paths, features = get_sample_names(), target
    elif _is_feature_pair(target):
        paths, features = target
    else:
        return backbone
    entries = [entry for entry in registry.list_entries("backbone") if ".npz" in entry.spec.opens]
    if not entries:
        raise PluginError(
            "A feature array requires a backbone that opens .npz files, but none is installed. "
            "Reinstall vlbench."
        )
    file_stem = backbone.name if isinstance(backbone, Spec) else "features"
    feature_path = save_input(f"{file_stem}.npz", _serialize_features(paths, features))
    return {"name": require_unique_entry(entries, "feature arrays").spec.name, "file": feature_path}


def _serialize_features(paths: Sequence[object], features: Any) -> bytes:
    """Return `paths` and `features` as .npz bytes in the format of `vlbench encode`."""
    if not isinstance(features, np.ndarray):
        features = features.detach().float().cpu()
    feature_array = np.asarray(features)
    is_real_valued = feature_array.dtype.kind in "fiub"
    if not is_real_valued or feature_array.ndim != 2 or len(feature_array) != len(paths):
        raise DatasetError(
            f"Expected numeric features of shape ({len(paths)}, D) for {len(paths):,} images, got "
            f"dtype {feature_array.dtype} and shape {feature_array.shape}. If the dataset drops or "
            "merges rows, pass the backbone as (paths, features)."
        )
    buffer = io.BytesIO()
    np.savez(
        buffer,
        paths=np.array([str(path) for path in paths]),
        features=np.ascontiguousarray(feature_array, np.float32),
    )
    return buffer.getvalue()
