"""Cross-validates a classifier's method by patient."""

import math
from collections.abc import Sequence

import numpy as np

from vlbench.classifiers.trainer import MethodTrainer
from vlbench.components.arrays import Floats, Ints
from vlbench.errors import format_error
from vlbench.planning.prepared_dataset import PreparedDataset
from vlbench.splits.folds import exclude_required_patients, partition_into_folds
from vlbench.utils.progress import logger, track

FOLD_COUNT = 5
_TARGET_HELD_OUT_COUNT = 4000
"""Beyond this many held-out images, further folds add time and little precision."""


class CrossValidationSkipped(Exception):
    """The classifier cannot be cross-validated. The message is shown in the model card."""


def create_validation_folds(dataset: PreparedDataset, indices: Ints) -> list[Ints]:
    """Partition `indices` into at most `FOLD_COUNT` non-empty stratified folds by patient."""
    salts = [(remaining_count,) for remaining_count in range(FOLD_COUNT, 1, -1)]
    folds = partition_into_folds(dataset.sample_table, dataset.grouping, indices, salts)
    return [fold for fold in folds if len(fold)]


def predict_held_out_logits(
    trainer: MethodTrainer, folds: Sequence[Ints], max_fold_count: int | None
) -> tuple[list[Ints], Floats]:
    """Refit the method of `trainer` without each of `folds`, and predict the held-out fold.

    Args:
        trainer: Fits the method.
        folds: The sample indices of each fold.
        max_fold_count: The number of folds to use, or None to choose it from the dataset's size.

    Returns:
        The folds that were used, and their concatenated standardized logits.

    Raises:
        CrossValidationSkipped: If no fold is requested or usable, or a refit fails.
    """
    if max_fold_count == 0:
        raise CrossValidationSkipped("Cross-validation was disabled with --held-out-folds 0.")
    sample_table, grouping = trainer.dataset.sample_table, trainer.dataset.grouping
    all_indices = np.arange(len(sample_table))
    reduced_folds = (
        exclude_required_patients(sample_table, grouping, all_indices, fold) for fold in folds
    )
    usable_folds = [fold for fold in reduced_folds if len(fold)]
    selected_folds = usable_folds[: max_fold_count or _choose_fold_count(trainer)]
    if not selected_folds:
        raise CrossValidationSkipped(
            f"No class has enough patients to hold one out: '{sample_table.task.name}' has 0 "
            "usable folds, expected at least 1. Add patients to each class."
        )
    try:
        logits = [
            _predict_fold(trainer, fold) for fold in track(selected_folds, "Cross-validating")
        ]
    except Exception as error:  # The method may need more patients than a fold leaves.
        logger.warning(f"{trainer.record.label} cannot be cross-validated: {format_error(error)}")
        raise CrossValidationSkipped(
            f"The method failed when patients were held out: {trainer.record.label} raised "
            f"{type(error).__name__}. See the warning of `vlbench fit` for the cause."
        ) from error
    return selected_folds, np.concatenate(logits)


def _choose_fold_count(trainer: MethodTrainer) -> int:
    """Return the number of folds to evaluate, which decreases with the dataset size.

    The result is 1 if the method of `trainer` requires the model, or its backbone requires fitting.
    """
    backbone = trainer.backbone
    if backbone and (trainer.method.config.requires_model or backbone.requires_fit):
        return 1
    sample_count = len(trainer.dataset.sample_table)
    return min(FOLD_COUNT, math.ceil(FOLD_COUNT * _TARGET_HELD_OUT_COUNT / sample_count))


def _predict_fold(trainer: MethodTrainer, fold: Ints) -> Floats:
    fitted_method = trainer.fit_predictor(held_out_indices=fold)
    standardizer = fitted_method.fit_standardizer()
    multilabel = trainer.dataset.sample_table.task.multilabel
    logits = standardizer(fitted_method.predict_log_odds(fold), multilabel)
    fitted_method.delete_checkpoints()
    return logits
