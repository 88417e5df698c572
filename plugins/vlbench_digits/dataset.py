"""The UCI handwritten digits that are bundled with scikit-learn."""

from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from vlbench import Dataset, Sample, Task

CLASS_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_PROMPT_TEMPLATES = (
    "{}",
    "the number {}",
    "the digit {}",
    "a handwritten {}",
    "a blurry image of the number {}",
    "a low resolution image of the digit {}",
    "a white number {} on a black background",
)


@dataclass
class Digits(Dataset):
    """Handwritten digits as 8 x 8 grayscale images.

    Attributes:
        per_class: Use only the first `per_class` images of each digit. By default all are used.
    """

    per_class: PositiveInt | None = None

    def load(self, root: Path | None) -> Task:
        # Read the file directly, since importing scikit-learn would dominate a cached run's time.
        csv_path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.loadtxt(str(csv_path), delimiter=",", dtype=np.int64)
        images = np.rint(table[:, :-1] * 255 / 16).astype(np.uint8).reshape(-1, 8, 8)
        labels = table[:, -1]
        selected_indices = sorted(
            index
            for digit in range(len(CLASS_NAMES))
            for index in np.flatnonzero(labels == digit)[: self.per_class]
        )
        return Task(
            name="digits",
            classes=CLASS_NAMES,
            samples=[
                Sample(f"digit-{index}", (CLASS_NAMES[labels[index]],), images[index])
                for index in selected_indices
            ],
            prompts={
                class_name: [
                    template.format(spelling)
                    for template in _PROMPT_TEMPLATES
                    for spelling in (digit, class_name)
                ]
                for digit, class_name in enumerate(CLASS_NAMES)
            },
            source="Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, UCI, 1998; "
            "CC BY 4.0), as bundled with scikit-learn.",
            origins=("UCI digits",),
        )
