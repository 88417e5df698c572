"""Parser for split files in CoOp's JSON format."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from vlbench import DatasetError, SplitName

type _SplitRecords = dict[SplitName, list[tuple[str, int, str]]]
"""The path, label and class name of each image, by split."""

SPLIT_NAMES: tuple[SplitName, ...] = ("train", "val", "test")
_SCHEMA = TypeAdapter[_SplitRecords](_SplitRecords)
_FORMAT_HINT = (
    'Expected the keys "train", "val" and "test", each with a list of [path, label, class name].'
)


class SplitFileEntry(NamedTuple):
    """One image of a split file."""

    relative_path: str
    """The path inside the image directory, with forward slashes."""
    class_name: str
    split_name: SplitName


@dataclass(frozen=True)
class SplitFile:
    """The validated content of a split file."""

    class_names: list[str]
    """The class names, sorted by integer label."""
    entries: list[SplitFileEntry]


def read_split_file(split_path: Path) -> SplitFile:
    """Read the split file at `split_path`, normalizing its image paths and class names.

    Raises:
        DatasetError: If the file is malformed or empty, a path is outside the image directory, or
            labels and class names do not correspond one to one.
    """
    records = _load_records(split_path)
    entries = []
    label_name_pairs = set()
    for split_name in SPLIT_NAMES:
        for image_path, label, raw_class_name in records[split_name]:
            class_name = " ".join(raw_class_name.replace("_", " ").split())
            if not class_name:
                raise DatasetError(
                    f"{split_path} has an empty class name for {image_path}. {_FORMAT_HINT}"
                )
            relative_path = _normalize_image_path(split_path, image_path)
            entries.append(SplitFileEntry(relative_path, class_name, split_name))
            label_name_pairs.add((label, class_name))
    if not entries:
        raise DatasetError(f"{split_path} lists no images. {_FORMAT_HINT}")
    names_by_label: dict[int, str] = {}
    for label, class_name in sorted(label_name_pairs):
        if label in names_by_label:
            raise DatasetError(
                f"{split_path} maps label {label} to both '{names_by_label[label]}' and "
                f"'{class_name}'. Use one class name per label."
            )
        if class_name in names_by_label.values():
            first_label = next(key for key, name in names_by_label.items() if name == class_name)
            raise DatasetError(
                f"{split_path} maps the class '{class_name}' to both label {first_label} and label "
                f"{label}. Use one label per class."
            )
        names_by_label[label] = class_name
    return SplitFile(list(names_by_label.values()), entries)


def _load_records(split_path: Path) -> _SplitRecords:
    """Parse the JSON at `split_path`, and validate its keys and value types."""

    def reject_duplicate_keys(items: list[tuple[str, Any]]) -> dict[str, Any]:
        json_object = {}
        for key, value in items:
            if key in json_object:
                raise DatasetError(
                    f'{split_path} has the duplicate key "{key}": expected each key once. '
                    "Merge the two lists."
                )
            json_object[key] = value
        return json_object

    try:
        document = json.loads(split_path.read_bytes(), object_pairs_hook=reject_duplicate_keys)
    except (OSError, ValueError, RecursionError) as error:
        raise DatasetError(f"Cannot read {split_path} as JSON: {error}. {_FORMAT_HINT}") from error
    try:
        records = _SCHEMA.validate_python(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        json_path = "".join(f"[{key!r}]" for key in first_error["loc"] if key != "[key]")
        raise DatasetError(
            f"Invalid entry at {split_path}{json_path}: {first_error['msg']}. {_FORMAT_HINT}"
        ) from error
    for split_name in SPLIT_NAMES:
        if split_name not in records:
            raise DatasetError(f'{split_path} has no key "{split_name}". {_FORMAT_HINT}')
    return records


def _normalize_image_path(split_path: Path, image_path: str) -> str:
    """Return `image_path` with forward slashes, checking that it is inside the image directory.

    Backslashes and drive letters are interpreted as on Windows, whose rules are stricter.
    """
    path_parts = re.split(r"[\\/]", image_path.strip())
    if not path_parts[0] or ".." in path_parts or ":" in image_path or "\0" in image_path:
        raise DatasetError(
            f"{split_path} lists {image_path!r}, which is not inside the image directory. "
            "Expected a relative path such as CLASS_DIRECTORY/FILE."
        )
    return "/".join(part for part in path_parts if part not in ("", "."))
