"""The output of a saved classifier, and its conversion to a table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

lazy import pandas as pd

from vlbench.classifiers.external_scores import ExternalScores
from vlbench.components.arrays import Floats
from vlbench.report.formats.summary_csv import format_csv

_DECISION_COLUMNS = ("predicted", "set", "unfamiliar")
_RESERVED_COLUMNS = ("path", *_DECISION_COLUMNS)


@dataclass(frozen=True, eq=False)
class Predictions:
    """The output of `predict`. The members from `paths` to `unfamiliar` follow the input order."""

    paths: list[str]
    """The path or sample name of each image."""
    classes: tuple[str, ...]
    """The class names, in the order of the columns of `probabilities`."""
    probabilities: Floats
    """The class probabilities, of shape (images, classes)."""
    predicted: list[tuple[str, ...]]
    """The class at the classifier's operating thresholds. In a multi-label task, all classes whose
    probability exceeds their threshold."""
    sets: list[tuple[str, ...]] | None
    """The conformal prediction sets: the classes that cannot be excluded, most probable first.
    None if the classifier was not cross-validated."""
    unfamiliar: list[bool] | None
    """Whether each image is out of distribution relative to the training set. None if the
    classifier has no out-of-distribution detector."""
    multilabel: bool
    """Whether an image can have any number of classes instead of exactly one."""
    scores: list[ExternalScores]
    """The performance on each input that is a labeled dataset."""

    @property
    def class_counts(self) -> dict[str, int]:
        """The number of images for which each class is predicted."""
        counts = Counter(class_name for labels in self.predicted for class_name in labels)
        return {class_name: counts[class_name] for class_name in self.classes}

    @property
    def ood_fraction(self) -> float | None:
        """The fraction of the images that are out of distribution, or None without a detector."""
        return None if self.unfamiliar is None else sum(self.unfamiliar) / len(self.unfamiliar)

    def to_csv(self) -> str:
        """Return CSV text with one line per image. Probabilities round-trip exactly as float32."""
        records: list[list[Any]] = [
            ["path", *_get_probability_columns(self.classes), *_DECISION_COLUMNS]
        ]
        for path, probabilities, (predicted_labels, prediction_set, is_ood) in zip(
            self.paths, self.probabilities, self._build_decision_cells(), strict=True
        ):
            # str() gives the shortest decimal that identifies a float32.
            probability_cells = [float(str(probability)) for probability in probabilities]
            ood_cell = None if is_ood is None else str(is_ood).lower()
            records.append([path, *probability_cells, predicted_labels, prediction_set, ood_cell])
        return format_csv(records)

    def to_frame(self, decisions: bool = False) -> pd.DataFrame:
        """Return the probabilities as a pandas DataFrame, or with `decisions` all CSV columns.

        Args:
            decisions: Whether to add the columns `predicted`, `set` and `unfamiliar`. A class with
                one of these names then gets the suffix " (class)".

        Returns:
            One row per image, indexed by path.
        """
        index = pd.Index(self.paths, name="path")
        if not decisions:
            return pd.DataFrame(self.probabilities, index=index, columns=list(self.classes))
        probability_frame = pd.DataFrame(
            self.probabilities, index=index, columns=_get_probability_columns(self.classes)
        )
        decision_frame = pd.DataFrame(
            self._build_decision_cells(), index=index, columns=list(_DECISION_COLUMNS)
        )
        return pd.concat([probability_frame, decision_frame], axis=1)

    def _build_decision_cells(self) -> list[tuple[str, str | None, bool | None]]:
        """Return the values of `_DECISION_COLUMNS` for each image."""
        return [
            (
                "|".join(sorted(predicted_labels)),
                None if self.sets is None else "|".join(self.sets[image_index]),
                None if self.unfamiliar is None else self.unfamiliar[image_index],
            )
            for image_index, predicted_labels in enumerate(self.predicted)
        ]


def _get_probability_columns(class_names: Sequence[str]) -> list[str]:
    """Return `class_names`, with " (class)" appended to reserved names until they are unique."""
    columns = []
    for class_name in class_names:
        column = class_name
        while column in _RESERVED_COLUMNS or (column != class_name and column in class_names):
            column += " (class)"
        columns.append(column)
    return columns
