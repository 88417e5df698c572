"""CheXpert5x200 subsets: reading a published image list, or sampling one with GLoRIA's criteria."""

import csv
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlbench import DatasetError, Table, atomic_write, cache_folder, path_digest, read_table

type UncertaintyPolicy = Literal["drop", "negative", "positive"]
"""The values of `LabelPolicy` that apply to CheXpert's uncertain (-1) labels."""

CLASS_NAMES = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
_OTHER_FINDINGS = (
    "Enlarged Cardiomediastinum",
    "Lung Opacity",
    "Lung Lesion",
    "Pneumonia",
    "Pneumothorax",
    "Pleural Other",
    "Fracture",
    "Support Devices",
)
_PATH_COLUMNS = ("Path", "imgpath")
_ATTRIBUTE_COLUMNS = {"sex": "Sex", "age": "Age", "view": "AP/PA"}
_IMAGE_PATH_PATTERN = re.compile(
    r"(?:^|[/\\])(patient\d+)[/\\]+(study\d+)[/\\]+(view\d+_[a-z]+\.\w+)$"
)
# Increment this when the same table and parameters would give a different subset.
_SAMPLING_VERSION = 1


@dataclass(frozen=True)
class SubsetEntry:
    """One labeled image of a CheXpert5x200 subset."""

    image_name: str
    """`patient/study/view`: the path suffix that is the same in all releases and image lists."""
    class_name: str
    attributes: dict[str, str]

    @property
    def patient_id(self) -> str:
        return self.image_name.partition("/")[0]


def read_subset(subset_path: Path) -> list[SubsetEntry]:
    """Read an image list in the format of GLoRIA, BenchX or MedCLIP.

    Args:
        subset_path: Table with a path column and one column for each of the five classes.

    Returns:
        The entries without duplicates, sorted by image name.

    Raises:
        DatasetError: If a path is invalid, an image does not have exactly one class, or a class
            has no images.
    """
    table = read_table(subset_path, expect=(*_PATH_COLUMNS, *CLASS_NAMES))
    row_findings = table.findings(CLASS_NAMES, blank="negative", uncertain="negative")
    attribute_values = {
        name: table[column] for name, column in _ATTRIBUTE_COLUMNS.items() if table.find(column)
    }
    entries: dict[str, SubsetEntry] = {}
    for row_index, image_name in enumerate(_parse_image_names(table)):
        location = f"{subset_path}, line {table.lines[row_index]}"
        findings = row_findings[row_index] or ()
        if len(findings) != 1:
            raise DatasetError(
                f"{location}: expected exactly one positive label among the five findings, got "
                f"{' and '.join(findings) or 'none'}. To sample from train.csv, omit list=."
            )
        attributes = {name: values[row_index] for name, values in attribute_values.items()}
        entry = SubsetEntry(image_name, findings[0], attributes)
        first_entry = entries.setdefault(image_name, entry)
        if first_entry.class_name != entry.class_name:
            raise DatasetError(
                f"{location}: {image_name} is labeled {entry.class_name}, but an earlier row "
                f"labels it {first_entry.class_name}. Expected one class per image. Remove one of "
                "the rows."
            )
    missing_classes = sorted(set(CLASS_NAMES) - {entry.class_name for entry in entries.values()})
    if missing_classes:
        raise DatasetError(
            f"{subset_path} has no images of {', '.join(missing_classes)}; expected all five "
            f"classes: {', '.join(CLASS_NAMES)}. Check that the file is not truncated."
        )
    return [entries[image_name] for image_name in sorted(entries)]


def sample_subset(
    train_table_path: Path, per_class: int, seed: int, uncertain: UncertaintyPolicy
) -> Path:
    """Sample frontal images that have one of the five findings and no other finding.

    The subset depends on `seed` and the eligible images, not on row order or path prefixes.

    Args:
        train_table_path: CheXpert's train.csv.
        per_class: Number of images to sample per class.
        seed: Random seed.
        uncertain: Treatment of uncertain (-1) labels.

    Returns:
        The path of a cached image list that `read_subset` can read.

    Raises:
        DatasetError: If a class has fewer than `per_class` eligible images.
    """
    filename = f"chexpert5x{per_class}-seed{seed}-{uncertain}-v{_SAMPLING_VERSION}.csv"
    subset_path = cache_folder("lists", path_digest(train_table_path)[:16], filename)
    if subset_path.is_file():
        return subset_path
    table = read_table(train_table_path, expect=(*_PATH_COLUMNS, *CLASS_NAMES))
    row_findings = table.findings(
        CLASS_NAMES + _OTHER_FINDINGS, blank="negative", uncertain=uncertain
    )
    image_names = _parse_image_names(table)
    views = table["Frontal/Lateral"]
    attribute_values = {
        column: table[column] for column in _ATTRIBUTE_COLUMNS.values() if table.find(column)
    }
    records = [["Path", *attribute_values, *CLASS_NAMES]]
    for class_name in CLASS_NAMES:
        eligible_indices = {
            image_names[row_index]: row_index
            for row_index, findings in enumerate(row_findings)
            if findings == (class_name,) and views[row_index].casefold() == "frontal"
        }
        if len(eligible_indices) < per_class:
            raise DatasetError(
                f"{train_table_path} has {len(eligible_indices)} frontal images with only "
                f"{class_name}, fewer than per_class={per_class}. Use CheXpert's complete "
                "train.csv, or reduce the count with --dataset chexpert5x200:per_class=N."
            )
        shuffled_names = sorted(
            eligible_indices, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest()
        )
        one_hot = ["1" if column == class_name else "0" for column in CLASS_NAMES]
        for image_name in shuffled_names[:per_class]:
            row_index = eligible_indices[image_name]
            attributes = [values[row_index] for values in attribute_values.values()]
            records.append([image_name, *attributes, *one_hot])
    with (
        atomic_write(subset_path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerows(records)
    return subset_path


def _parse_image_names(table: Table) -> list[str]:
    """Return the `patient/study/view` suffix of every path in `table`."""
    image_names = []
    image_paths = table[table.require(*_PATH_COLUMNS)]
    for line_number, image_path in zip(table.lines, image_paths, strict=True):
        match = _IMAGE_PATH_PATTERN.search(image_path)
        if not match:
            raise DatasetError(
                f"{table.path}, line {line_number}: '{image_path}' is not a CheXpert image path. "
                "Expected a path that ends like patient00001/study1/view1_frontal.jpg."
            )
        image_names.append("/".join(match.groups()))
    return image_names
