"""BERTHop's hyperparameters, schedules, class-balanced sampling and modality dropout."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from vlbench import Floats, Ints

type LearningRate = Annotated[float, Field(gt=0, lt=1)]
type UnitInterval = Annotated[float, Field(ge=0, le=1)]

_WARMUP_FRACTION = 0.1
_KEEP_RAMP_START = 0.8
"""Fraction of the steps after which the sentence retention probability increases to 1."""


@dataclass(frozen=True)
class TrainingConfig:
    """The training hyperparameters, which are documented in `BertHop`."""

    max_tokens: Annotated[int, Field(ge=3)] = 128
    optimizer: Literal["adamw", "sgd"] = "adamw"
    epochs: PositiveInt = 4
    min_steps: NonNegativeInt = 64
    batch_size: PositiveInt = 16
    lr: LearningRate = 2e-4
    new_lr: LearningRate = 1e-3
    layers: PositiveInt | Literal["all"] = 6
    balance: UnitInterval = 0.75
    keep: UnitInterval = 0.2

    def count_epochs(self, sample_count: int) -> int:
        """Return `epochs`, increased if necessary to reach `min_steps` with `sample_count`."""
        steps_per_epoch = math.ceil(sample_count / self.batch_size)
        return max(self.epochs, math.ceil(self.min_steps / steps_per_epoch))

    def get_lr_factor(self, step: int, step_count: int) -> float:
        """Return the learning rate multiplier at the zero-based `step` of `step_count`."""
        if self.optimizer == "sgd":
            return 1.0
        warmup_factor = (step + 1) / (_WARMUP_FRACTION * step_count)
        decay_factor = (step_count - step) / ((1 - _WARMUP_FRACTION) * step_count)
        return min(1.0, warmup_factor, decay_factor)

    def get_keep_probability(self, step: int, step_count: int) -> float:
        """Return the sentence retention probability at the zero-based `step` of `step_count`.

        It reaches 1 at the last step, because test reports are not augmented.
        """
        progress = (step + 1) / step_count
        return float(np.interp(progress, (_KEEP_RAMP_START, 1), (self.keep, 1)))


def compute_sampling_probabilities(targets: Floats, exponent: float) -> Floats:
    """Return (N,) probabilities proportional to (size of a sample's rarest class) ** -`exponent`.

    Samples without a positive label in the (N, K) `targets` form an additional class.
    """
    membership = np.column_stack([targets, ~targets.any(axis=1)]).astype(float)
    class_weights = np.maximum(membership.sum(axis=0), 1) ** -exponent
    probabilities: Floats = (membership * class_weights).max(axis=1)
    probabilities /= probabilities.sum()
    return probabilities


def sample_epoch_indices(probabilities: Floats, rng: np.random.Generator) -> Ints:
    """Draw N shuffled indices by systematic resampling of the (N,) `probabilities`.

    Index i occurs N * probabilities[i] times, rounded up or down.
    """
    quantiles = (np.arange(len(probabilities)) + rng.random()) / len(probabilities)
    return rng.permutation(np.searchsorted(np.cumsum(probabilities)[:-1], quantiles, side="right"))


class ModalityMask(NamedTuple):
    """Flags for the modalities that each sample of a batch retains."""

    has_report: list[bool]
    has_image: list[bool]


def sample_modality_mask(
    batch_size: int, joint_probability: float, rng: np.random.Generator
) -> ModalityMask:
    """Retain both modalities with `joint_probability`, and otherwise one of them at random.

    Without modality dropout, the model memorizes a small training set from one modality and learns
    nothing from the other.
    """
    uniform_draws = rng.random(batch_size)
    drop_probability = (1 - joint_probability) / 2
    return ModalityMask(
        has_report=(uniform_draws >= drop_probability).tolist(),
        has_image=(uniform_draws < 1 - drop_probability).tolist(),
    )


def compute_prior_logits(targets: Floats, probabilities: Floats, multilabel: bool) -> Floats:
    """Return the (K,) logits of the class frequencies under the sampling `probabilities`.

    The frequencies are smoothed with a pseudocount of 0.5 positives and 0.5 negatives.
    """
    frequencies = (len(targets) * probabilities @ targets + 0.5) / (len(targets) + 1)
    logits: Floats = np.log(frequencies / (1 - frequencies) if multilabel else frequencies)
    return logits
