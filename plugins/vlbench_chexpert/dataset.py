"""The CheXpert5x200 dataset."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from vlbench import ConfigError, Dataset, DatasetError, Sample, Task
from vlbench_chexpert.layout import CheXpertLayout
from vlbench_chexpert.prompts import build_prompt_pools
from vlbench_chexpert.subset_sampling import (
    CLASS_NAMES,
    SubsetEntry,
    UncertaintyPolicy,
    read_subset,
    sample_subset,
)

_DOWNLOAD_URL = "https://stanfordmlgroup.github.io/competitions/chexpert/"
_SAMPLING_PARAMETERS = ("seed", "per_class", "uncertain")
_POLICY_DESCRIPTIONS = {
    "drop": "images with any uncertain (-1) label are excluded",
    "negative": "uncertain (-1) labels are treated as negative",
    "positive": "uncertain (-1) labels are treated as positive",
}


@dataclass(frozen=True)
class CheXpert5x200(Dataset):
    """Chest X-rays with exactly one of five findings. `--data` is the CheXpert directory.

    Attributes:
        list: Table of the images to use, in the format of GLoRIA, BenchX or MedCLIP. By default
            the images are sampled from train.csv with GLoRIA's criteria.
        seed: Random seed for sampling the images.
        per_class: Number of images to sample per class.
        uncertain: Treatment of uncertain (-1) labels when sampling. GLoRIA uses `drop`.
        split: `patient` assigns all images of a patient to the same split. `image` is the paper's
            image-level split, which can put a patient in both the training and the test set.
    """

    list: Path | None = None
    seed: Annotated[int, Field(ge=0)] = 0
    per_class: Annotated[int, Field(gt=0)] = 200
    uncertain: UncertaintyPolicy = "drop"
    split: Literal["patient", "image"] = "patient"

    def __post_init__(self) -> None:
        overrides = [
            f"{name}={getattr(self, name)}"
            for name in _SAMPLING_PARAMETERS
            if getattr(self, name) != getattr(CheXpert5x200, name)
        ]
        if self.list and overrides:
            raise ConfigError(
                f"list={self.list} cannot be combined with {', '.join(overrides)}: the 'seed', "
                "'per_class' and 'uncertain' parameters apply only when sampling from train.csv. "
                "Omit these parameters, or omit 'list'."
            )

    def load(self, root: Path | None) -> Task:
        if root is None or not root.is_dir():
            raise DatasetError(
                "chexpert5x200 requires the extracted CheXpert directory as --data DIR, got "
                f"{root or 'no value'}. Download CheXpert from {_DOWNLOAD_URL}."
            )
        layout = CheXpertLayout(root)
        subset_path = self.list or sample_subset(
            layout.get_train_table_path(), self.per_class, self.seed, self.uncertain
        )
        entries = read_subset(subset_path)
        image_paths = layout.find_images([entry.image_name for entry in entries])
        is_split_by_image = self.split == "image"
        name_suffix = ", split by image" if is_split_by_image else ""
        return Task(
            name=f"CheXpert5x{self.per_class}{name_suffix}",
            classes=CLASS_NAMES,
            samples=[
                Sample(
                    name=entry.image_name,
                    labels=(entry.class_name,),
                    image=image_path,
                    patient=entry.patient_id,
                    attributes=entry.attributes,
                )
                for entry, image_path in zip(entries, image_paths, strict=True)
            ],
            prompts=build_prompt_pools(CLASS_NAMES),
            source="CheXpert (Irvin et al., AAAI 2019), under Stanford's research use agreement",
            origins=("CheXpert",),
            notes=self._build_notes(entries),
            test_fraction=0.8,
            allow_overlap=is_split_by_image,
        )

    def _build_notes(self, entries: Sequence[SubsetEntry]) -> tuple[str, ...]:
        """Return leaderboard notes that identify the subset `entries` and its label policy."""
        listing = "\n".join(f"{entry.image_name},{entry.class_name}" for entry in entries)
        subset_hash = hashlib.sha256(listing.encode()).hexdigest()[:12]
        lateral_count = sum("_lateral" in entry.image_name for entry in entries)
        if self.list:
            provenance = (
                "It was read from a user-supplied file. Blank and uncertain (-1) labels are "
                "treated as negative."
            )
        else:
            provenance = (
                f"It was sampled from train.csv with GLoRIA's criteria and seed {self.seed}. Blank "
                f"labels are treated as negative, and {_POLICY_DESCRIPTIONS[self.uncertain]}."
            )
        return (
            f"Subset {subset_hash} has {len(entries)} images, {lateral_count} of them lateral. "
            f"{provenance}",
            "There is no canonical CheXpert5x200: scores on different subsets are not comparable.",
            "The labels were extracted from radiology reports by the CheXpert labeler.",
        )
