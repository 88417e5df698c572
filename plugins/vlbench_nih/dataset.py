"""The ChestX-ray14 dataset, in the directory layout of NIH or Kaggle."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlbench import Dataset, DatasetError, Sample, SplitName, Table, Task, read_table
from vlbench_nih import CITATION, DOWNLOAD_URL, LICENSE

FINDINGS = (
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pleural_Thickening",
    "Pneumonia",
    "Pneumothorax",
)

# In order of preference.
_TABLE_FILENAMES = (
    "Data_Entry_2017_v2020.csv",
    "Data_Entry_2017_v2020.csv.gz",
    "Data_Entry_2017.csv",
    "Data_Entry_2017.csv.gz",
)
_SPLIT_LIST_FILES: dict[str, SplitName] = {"train_val_list.txt": "train", "test_list.txt": "test"}
_PUBLISHED_IMAGE_COUNT = 112_120
_PUBLISHED_TEST_COUNT = 25_596
_DOWNLOAD_INSTRUCTIONS = (
    f"Download {_TABLE_FILENAMES[0]}, {', '.join(_SPLIT_LIST_FILES)} and the images from "
    f"{DOWNLOAD_URL}, extract the images, and pass the directory as --data."
)
_PROMPT_PHRASES = {"Effusion": "pleural effusion", "Pleural_Thickening": "pleural thickening"}
_PROMPT_TEMPLATES = (
    "{}",
    "{} is present",
    "{} is seen",
    "there is {}",
    "evidence of {}",
    "signs of {}",
    "findings consistent with {}",
    "findings suggesting {}",
    "chest X-ray showing {}",
    "chest X-ray with {}",
    "frontal chest radiograph showing {}",
    "impression: {}",
)


@dataclass(frozen=True)
class ChestXray14(Dataset):
    """NIH ChestX-ray14 with its official test set.

    `--data` is a directory that contains the label table, the two split lists and the images, at
    any depth.

    Attributes:
        view: `PA` or `AP` restricts the dataset to images with that view position.
    """

    view: Literal["all", "PA", "AP"] = "all"

    def load(self, root: Path | None) -> Task:
        if root is None or not root.is_dir():
            raise DatasetError(
                f"chestxray14 requires the dataset directory as --data, got {root or 'no value'}. "
                f"{_DOWNLOAD_INSTRUCTIONS}"
            )
        paths_by_name = _scan_files(root)
        table_paths = [paths_by_name[name] for name in _TABLE_FILENAMES if name in paths_by_name]
        missing_names = [name for name in _SPLIT_LIST_FILES if name not in paths_by_name]
        if not table_paths:
            missing_names.insert(0, _TABLE_FILENAMES[0])
        if missing_names:
            raise DatasetError(
                f"--data {root} is missing {', '.join(missing_names)}. {_DOWNLOAD_INSTRUCTIONS}"
            )
        table = read_table(table_paths[0], expect=["Image Index"])
        image_splits = _read_split_lists(paths_by_name)
        return Task(
            name="chestxray14",
            classes=FINDINGS,
            samples=self._build_samples(table, image_splits, paths_by_name, root),
            multilabel=True,
            prompts={finding: _build_prompts(finding) for finding in FINDINGS},
            source=f"NIH Clinical Center, {DOWNLOAD_URL}; {CITATION}. {LICENSE}.",
            origins=("NIH ChestX-ray14",),
            notes=self._build_notes(len(table), image_splits),
            allow_overlap=True,
            missing_images=_DOWNLOAD_INSTRUCTIONS,
        )

    def _build_samples(
        self,
        table: Table,
        image_splits: Mapping[str, SplitName],
        paths_by_name: Mapping[str, Path],
        root: Path,
    ) -> list[Sample]:
        """Validate every row of `table`, and return the samples with the selected `view`."""
        samples = []
        for line_number, image_name, label_text, patient_id, age, sex, view in zip(
            table.lines,
            table["Image Index"],
            table["Finding Labels"],
            table["Patient ID"],
            table["Patient Age"],
            table[table.require("Patient Sex", "Patient Gender")],
            table["View Position"],
            strict=True,
        ):
            if image_name not in image_splits:
                raise DatasetError(
                    f"{table.path}, line {line_number}: {image_name} is in neither "
                    f"{' nor '.join(_SPLIT_LIST_FILES)}. Expected each image in one split list. "
                    f"Download the files again from {DOWNLOAD_URL}."
                )
            labels = () if label_text == "No Finding" else tuple(label_text.split("|"))
            if not set(labels).issubset(FINDINGS):
                raise DatasetError(
                    f"{table.path}, line {line_number}: {image_name} has the unknown label "
                    f"'{label_text}'; expected 'No Finding' or ChestX-ray14 findings separated by "
                    f"'|'. Download the table again from {DOWNLOAD_URL}."
                )
            if self.view in ("all", view):
                sample = Sample(
                    name=image_name,
                    labels=labels,
                    image=paths_by_name.get(image_name) or root / "images" / image_name,
                    patient=patient_id,
                    split=image_splits[image_name],
                    attributes={"sex": sex, "age": age, "view": view},
                )
                samples.append(sample)
        return samples

    def _build_notes(
        self, image_count: int, image_splits: Mapping[str, SplitName]
    ) -> tuple[str, ...]:
        notes = ["The labels were extracted automatically from radiology reports, and are noisy."]
        test_count = sum(split_name == "test" for split_name in image_splits.values())
        if image_count != _PUBLISHED_IMAGE_COUNT or test_count != _PUBLISHED_TEST_COUNT:
            notes.append(
                f"Not the published data: {image_count} images, with {test_count} in the test "
                f"set; the NIH release has {_PUBLISHED_IMAGE_COUNT} and {_PUBLISHED_TEST_COUNT}."
            )
        if self.view != "all":
            notes.append(f"Restricted to {self.view} images by view={self.view}.")
        return tuple(notes)


def _build_prompts(finding: str) -> list[str]:
    phrase = _PROMPT_PHRASES.get(finding, finding.lower())
    return [template.format(phrase) for template in _PROMPT_TEMPLATES]


def _scan_files(root: Path) -> dict[str, Path]:
    """Map the name of every file under `root` to its first path.

    Symbolic links are followed, since large datasets are often stored on another disk.

    Raises:
        DatasetError: If two images have the same name but different file sizes.
    """
    paths_by_name: dict[str, Path] = {}
    visited_directories = set()
    for directory, subdirectories, filenames in os.walk(root, followlinks=True):
        resolved_directory = Path(directory).resolve()
        if resolved_directory in visited_directories:
            subdirectories.clear()
        subdirectories.sort()
        visited_directories.add(resolved_directory)
        for filename in filenames:
            path = Path(directory, filename)
            first_path = paths_by_name.setdefault(filename, path)
            is_duplicate_image = first_path is not path and filename.endswith(".png")
            if is_duplicate_image and first_path.stat().st_size != path.stat().st_size:
                raise DatasetError(
                    f"The images {first_path} and {path} have the same name but different file "
                    f"sizes: {first_path.stat().st_size} and {path.stat().st_size} bytes. "
                    f"Keep only one version of the images under {root}."
                )
    return paths_by_name


def _read_split_lists(paths_by_name: Mapping[str, Path]) -> dict[str, SplitName]:
    """Return the official split of each image name, from the list files in `paths_by_name`."""
    image_splits: dict[str, SplitName] = {}
    for filename, split_name in _SPLIT_LIST_FILES.items():
        for image_name in paths_by_name[filename].read_text("utf-8-sig", errors="replace").split():
            if image_splits.setdefault(image_name, split_name) != split_name:
                raise DatasetError(
                    f"{image_name} is in both {' and '.join(_SPLIT_LIST_FILES)}. Expected each "
                    f"image in one split list. Download the files again from {DOWNLOAD_URL}."
                )
    return image_splits
