"""Conversion of a saved predictor's log-odds to calibrated probabilities, classes and sets."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import logit

from vlbench.analysis.statistics.calibration import (
    LogitCalibrator,
    LogitStandardizer,
    compute_prevalence_shift,
)
from vlbench.analysis.statistics.conformal import (
    compute_conformal_threshold,
    compute_conformity_scores,
    compute_label_shift_thresholds,
)
from vlbench.classifiers.storage import Classifier, ClassifierHeader
from vlbench.components.arrays import (
    Floats,
    convert_logits_to_log_odds,
    convert_probabilities_to_log_odds,
    to_probabilities,
)
from vlbench.errors import ConfigError, suggest_closest_name
from vlbench.metrics.decisions import apply_thresholds
from vlbench.metrics.ground_truth import BoolArray

type Prevalence = str | Mapping[str, float]
"""Fractions by class name, a string such as "edema=0.02,effusion=10%", "equal" or "labels"."""

_PREVALENCE_ITEM = re.compile(r"\s*(.+?)\s*=\s*(\d*\.?\d+(?:[eE]-\d+)?)\s*(%?)\s*(?:,|$)")
_SUM_TOLERANCE = 0.011
"""Allows rounded fractions, such as three times 0.33, to count as summing to 1."""
_MIN_REMAINING_FRACTION = 1e-9


def postprocess_log_odds(
    classifier: Classifier, log_odds: Floats, logit_shift: Floats
) -> tuple[Floats, BoolArray]:
    """Convert `log_odds` to calibrated probabilities and conformal prediction sets.

    Args:
        classifier: A cross-validated classifier.
        log_odds: The output of the predictor, of shape (samples, classes).
        logit_shift: The result of `compute_logit_shift`, of shape (classes,).

    Returns:
        The probabilities, and a mask of the classes in each prediction set. Both have the shape
        of `log_odds`.
    """
    header = classifier.header
    assert header.assessment, "header.assessment is None: the classifier was not cross-validated"
    coverage = header.assessment.coverage
    standardizer = LogitStandardizer(**classifier.get_arrays("standardiser"))
    calibrator = LogitCalibrator(**classifier.get_arrays("scaling"))
    logits = calibrator(standardizer(log_odds, header.multilabel))
    calibration_set = classifier.get_arrays("held_out")
    y_true = calibration_set["positive"]
    if header.multilabel:
        # Coverage is conditional on an image having a finding, so `logit_shift` is not applied.
        conformity_scores = compute_conformity_scores(calibration_set["logits"], y_true)
        threshold = compute_conformal_threshold(conformity_scores[y_true.any(axis=1)], coverage)
        set_mask = logits >= threshold
    else:
        calibration_log_odds = convert_logits_to_log_odds(calibration_set["logits"] + logit_shift)
        conformity_scores = compute_conformity_scores(calibration_log_odds, y_true)
        class_thresholds = compute_label_shift_thresholds(
            conformity_scores, y_true.argmax(axis=1), np.exp(logit_shift), coverage
        )
        set_mask = convert_logits_to_log_odds(logits + logit_shift) >= class_thresholds
    return to_probabilities(logits + logit_shift, header.multilabel), set_mask


def predict_classes(
    header: ClassifierHeader, probabilities: Floats, logit_shift: Floats
) -> BoolArray:
    """Apply the operating thresholds to `probabilities` of shape (samples, classes).

    The thresholds are adjusted by the same `logit_shift` as the probabilities were, so that the
    prevalence does not change the sensitivity and specificity.
    """
    multilabel, thresholds = header.multilabel, None
    if header.thresholds:
        logits = logit(header.thresholds) if multilabel else np.log(header.thresholds)
        thresholds = convert_logits_to_log_odds(logits + logit_shift, multilabel)
    log_odds = convert_probabilities_to_log_odds(probabilities, multilabel)
    return apply_thresholds(log_odds, thresholds, multilabel)


def compute_logit_shift(header: ClassifierHeader, prevalence: Prevalence | None) -> Floats:
    """Compute the logit offsets that adjust a classifier to `prevalence`.

    Args:
        header: The header of the classifier.
        prevalence: The target prevalence. None and "labels" mean that of the training set. Omitted
            classes retain their prevalence, or in a single-label task their relative proportions.

    Returns:
        Offsets of shape (classes,).

    Raises:
        ConfigError: If `prevalence` is invalid, or the classifier was not cross-validated.
    """
    class_count = len(header.classes)
    if prevalence is None or prevalence == "labels":
        return np.zeros(class_count)
    if header.assessment is None:
        raise ConfigError(
            f"--prevalence {prevalence!r} requires a calibrated classifier, but the classifier for "
            f"'{header.dataset}' was not cross-validated. Fit it again with --held-out-folds of "
            "at least 1, or omit --prevalence."
        )
    # Clipping by half an image keeps the logits finite for a prevalence of 0 or 1.
    source_prevalence = np.clip(header.prevalence, 0.5 / header.labels, 1 - 0.5 / header.labels)
    if prevalence == "equal":
        target_prevalence = np.full(class_count, 0.5 if header.multilabel else 1 / class_count)
    else:
        fractions = _parse_prevalence(prevalence) if isinstance(prevalence, str) else prevalence
        _validate_fractions(fractions, header.classes)
        target_prevalence = _build_target_prevalence(header, source_prevalence, fractions)
    return compute_prevalence_shift(source_prevalence, target_prevalence, header.multilabel)


def _parse_prevalence(prevalence_text: str) -> dict[str, float]:
    matches = _PREVALENCE_ITEM.findall(prevalence_text)
    fractions = {
        class_name: float(number_text) / (100 if percent_sign else 1)
        for class_name, number_text, percent_sign in matches
    }
    unparsed_text = _PREVALENCE_ITEM.sub("", prevalence_text).strip()
    if not matches or unparsed_text or len(fractions) < len(matches):
        raise ConfigError(
            f"Cannot parse --prevalence '{prevalence_text}': expected 'equal', or CLASS=FRACTION "
            "pairs that name each class at most once, such as edema=0.02,effusion=10%."
        )
    return fractions


def _validate_fractions(fractions: Mapping[str, float], class_names: Sequence[str]) -> None:
    for class_name, fraction in fractions.items():
        if class_name not in class_names:
            raise ConfigError(
                f"Unknown class '{class_name}' in --prevalence. "
                f"{suggest_closest_name(str(class_name), class_names)}"
            )
        if not 0 < fraction < 1:
            raise ConfigError(
                f"--prevalence of '{class_name}' must be in the open interval (0, 1), got "
                f"{fraction:g}. Pass a fraction such as 0.02, or a percentage such as 2%."
            )


def _build_target_prevalence(
    header: ClassifierHeader, source_prevalence: Floats, fractions: Mapping[str, float]
) -> Floats:
    """Return `fractions` as a (classes,) array, with defaults from `source_prevalence`."""
    target_prevalence = np.array(
        [
            fractions.get(class_name, source_fraction)
            for class_name, source_fraction in zip(header.classes, source_prevalence, strict=True)
        ]
    )
    if header.multilabel:
        return target_prevalence
    is_omitted = np.array([class_name not in fractions for class_name in header.classes])
    specified_sum = target_prevalence[~is_omitted].sum()
    remaining_fraction = 1 - specified_sum
    if is_omitted.any():
        is_valid = remaining_fraction >= _MIN_REMAINING_FRACTION
    else:
        is_valid = abs(remaining_fraction) <= _SUM_TOLERANCE
    if not is_valid:
        raise ConfigError(
            f"The fractions in --prevalence sum to {specified_sum:g}. The classes are mutually "
            "exclusive, so the sum must be 1 if all of them are listed, and less than 1 otherwise."
        )
    if is_omitted.any():
        target_prevalence[is_omitted] *= remaining_fraction / target_prevalence[is_omitted].sum()
    return target_prevalence
