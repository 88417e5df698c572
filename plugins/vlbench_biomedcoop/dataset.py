"""The datasets of the BiomedCoOp benchmark."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlbench import ConfigError, Dataset, Sample, Task
from vlbench_biomedcoop import CITATION, SUBSET_METADATA
from vlbench_biomedcoop.layout import find_image_directory, find_split_file
from vlbench_biomedcoop.split_file import SPLIT_NAMES, read_split_file

_TEST_FRACTION = 0.3


@dataclass(frozen=True)
class BiomedCoOpDataset(Dataset):
    """A dataset of the BiomedCoOp benchmark, downloaded on first use.

    To use a local copy, pass NAME.zip as `--data`, or a directory that contains NAME.zip or NAME.

    Attributes:
        subset: The authors' name for the dataset, such as BUSI.
        split: `published` is the authors' split, whose leakage is reported on the leaderboard.
            With `clean`, no duplicate image and no patient identified from file names occurs in
            more than one split.
    """

    subset: str
    split: Literal["published", "clean"] = "published"

    def load(self, root: Path | None) -> Task:
        if self.subset not in SUBSET_METADATA:
            raise ConfigError(
                f"subset={self.subset} is not a BiomedCoOp dataset. Choose from: "
                f"{', '.join(SUBSET_METADATA)}."
            )
        metadata = SUBSET_METADATA[self.subset]
        split_file = read_split_file(find_split_file(self.subset, root))
        relative_paths = [entry.relative_path for entry in split_file.entries]
        image_directory = find_image_directory(self.subset, root, relative_paths)
        is_clean = self.split == "clean"
        # An official split of the source dataset may separate patients that cannot be identified
        # here, so only the authors' random splits are replaced.
        should_resplit = is_clean and metadata.get("random_split", True)
        samples = [
            Sample(
                name=entry.relative_path,
                labels=(entry.class_name,),
                image=image_directory / entry.relative_path,
                patient=_parse_patient_id(metadata.get("patient_pattern"), entry.relative_path),
                split=None if should_resplit else entry.split_name,
            )
            for entry in split_file.entries
        ]
        notes = ["Uses split=clean, which differs from the published split."] if is_clean else []
        split_counts = Counter(entry.split_name for entry in split_file.entries)
        split_sizes = [split_counts[split_name] for split_name in SPLIT_NAMES]
        if split_sizes != metadata["sizes"]:
            notes.append(
                "Not the published data: the train / val / test splits have "
                f"{_format_sizes(split_sizes)} images; BiomedCoOp has "
                f"{_format_sizes(metadata['sizes'])}."
            )
        return Task(
            name=self.subset,
            classes=split_file.class_names,
            samples=samples,
            source=f"{CITATION}, from {metadata['source']}.",
            origins=tuple(metadata["origins"]),
            notes=tuple(notes),
            test_fraction=_TEST_FRACTION,
            allow_overlap=not is_clean,
            drop_overlap=is_clean,
        )


def _format_sizes(split_sizes: list[int]) -> str:
    return " / ".join(map(str, split_sizes))


def _parse_patient_id(pattern: str | None, relative_path: str) -> str | None:
    """Return the joined groups of `pattern` in the file name of `relative_path`, or None."""
    if not pattern:
        return None
    _, _, filename = relative_path.rpartition("/")
    match = re.fullmatch(pattern, filename)
    return "".join(match.groups()) if match else None
