"""Discovery of train.csv and the images in the small or full-size CheXpert release."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from vlbench import DatasetError

_PATIENT_DIRECTORY_PATTERN = re.compile(r"patient\d+")
# Enough to reach CheXpert/CheXpert-v1.0-small/train from a directory of datasets.
_MAX_SEARCH_DEPTH = 3


class CheXpertLayout:
    """Locations of the label table and the images under a CheXpert root directory.

    Attributes:
        root: The directory that was searched.
        train_table_paths: Every train.csv under `root`.
        image_directories: The directories that contain patient directories. The small release has
            one, `train`. The full-size release has one per download batch.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.train_table_paths: list[Path] = []
        self.image_directories: list[Path] = []
        self._scan_directory(root, _MAX_SEARCH_DEPTH, visited=set())
        if not self.image_directories:
            raise DatasetError(
                f"--data {root} contains no CheXpert images; expected paths such as "
                "train/patient00001/study1/view1_frontal.jpg. Extract CheXpert and pass its "
                "directory."
            )

    def _scan_directory(self, directory: Path, remaining_depth: int, visited: set[Path]) -> None:
        resolved_directory = directory.resolve()
        if resolved_directory in visited or not os.access(directory, os.R_OK | os.X_OK):
            return
        visited.add(resolved_directory)
        if (directory / "train.csv").is_file():
            self.train_table_paths.append(directory / "train.csv")
        subdirectories = []
        # Unlike iterdir, scandir can stop without listing all 64,000 patient directories.
        with os.scandir(directory) as entries:
            for entry in entries:
                if _PATIENT_DIRECTORY_PATTERN.fullmatch(entry.name):
                    self.image_directories.append(directory)
                    return
                is_hidden = entry.name.startswith((".", "__MACOSX"))
                if remaining_depth > 0 and entry.is_dir() and not is_hidden:
                    subdirectories.append(directory / entry.name)
        for subdirectory in sorted(subdirectories):
            self._scan_directory(subdirectory, remaining_depth - 1, visited)

    def get_train_table_path(self) -> Path:
        """Return the path of train.csv, or raise `DatasetError` if there is not exactly one."""
        if not self.train_table_paths:
            raise DatasetError(
                f"--data {self.root} contains no train.csv to sample images from. Pass the "
                "directory that contains it, or an image list with --dataset "
                "chexpert5x200:list=FILE."
            )
        _check_single_release(self.train_table_paths)
        return self.train_table_paths[0]

    def find_images(self, image_names: Sequence[str]) -> list[Path]:
        """Return the file path of each of `image_names`.

        Args:
            image_names: Path suffixes of the form `patient/study/view`.

        Raises:
            DatasetError: If an image is missing, or exists in more than one directory.
        """
        matches = {
            name: [
                directory / name
                for directory in self.image_directories
                if (directory / name).is_file()
            ]
            for name in image_names
        }
        missing_names = [name for name in image_names if not matches[name]]
        if missing_names:
            raise DatasetError(
                f"{len(missing_names)} of {len(image_names)} images are missing from {self.root}, "
                f"such as {', '.join(missing_names[:3])}. Extract all batches of CheXpert's "
                "training set into that directory."
            )
        for image_paths in matches.values():
            _check_single_release(image_paths)
        return [matches[name][0] for name in image_names]


def _check_single_release(matching_paths: Sequence[Path]) -> None:
    """Raise `DatasetError` if the same CheXpert file exists at several `matching_paths`."""
    if len(matching_paths) > 1:
        raise DatasetError(
            f"--data is ambiguous: found both {matching_paths[0]} and {matching_paths[1]}. Pass "
            "the directory of a single CheXpert release, since the small and full-size releases "
            "give different scores."
        )
