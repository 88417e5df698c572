"""A multithreaded hyperparameter grid search that returns the best linear head of each episode."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vlbench import Floats, Ints, parallel_map
from vlbench_probing import kernel

_FIRST_WARMUP_LEARNING_RATE = 1e-5


class ProbeHyperparameters(NamedTuple):
    """The learning rate, weight decay and batch size of one grid point."""

    learning_rate: float
    weight_decay: float
    batch_size: int


class ProbeCheckpoint(NamedTuple):
    """The (K, D) weights with the highest validation AUC in a training run, and their metrics."""

    weights: Floats
    auc: float
    loss: float
    step: int
    hyperparameters: ProbeHyperparameters


def compute_lr_schedule(
    peak_learning_rate: float, step_count: int, warmup_steps: int
) -> NDArray[np.float64]:
    """Compute `step_count` learning rates with the peak `peak_learning_rate`, as in Lin et al.

    The schedule is 1e-5 for the first step, a linear warmup over `warmup_steps`, and then a cosine
    decay with a half-period of `step_count`.
    """
    steps = np.arange(step_count)
    warmup_factors = steps / max(warmup_steps, 1)
    cosine_factors = (1 + np.cos(np.pi * (steps - warmup_steps) / step_count)) / 2
    factors = np.where(steps < warmup_steps, warmup_factors, cosine_factors)
    learning_rates = peak_learning_rate * factors
    if warmup_steps:
        learning_rates[0] = _FIRST_WARMUP_LEARNING_RATE
    return learning_rates


@dataclass(eq=False, kw_only=True)
class ProbeTrainer:
    """The training data of one episode, shared by all points of its grid."""

    initial_weights: Floats
    features: Floats
    targets: Floats
    val_features: Floats
    val_targets: Floats
    batch_indices: dict[int, Ints]
    """For each batch size, (steps, batch size) indices into `features`."""
    logit_scale: float
    multilabel: bool = False
    break_ties_by_loss: bool = True
    """Whether ties in validation AUC go to the lower validation loss."""
    max_grid_index: NDArray[np.int64] = field(
        default_factory=lambda: np.array([np.iinfo(np.int64).max])
    )
    """(1,) array shared with running kernels. Grid points with a higher index are canceled."""

    def __post_init__(self) -> None:
        # With fixed argument types and layouts, numba compiles the kernel only once.
        self.features = kernel.pad_and_align(self.features)
        self.val_features = kernel.pad_and_align(self.val_features)
        self.targets = np.array(self.targets, np.float32, order="C")
        self.val_targets = np.array(self.val_targets, np.float32, order="C")

    def train_head(
        self,
        hyperparameters: ProbeHyperparameters,
        learning_rates: NDArray[np.float64],
        validation_interval: int,
        grid_index: int,
    ) -> ProbeCheckpoint:
        """Train one head with `hyperparameters`, and return its best checkpoint.

        If that checkpoint satisfies `kernel.is_optimal`, the grid points after `grid_index` are
        canceled.

        Args:
            hyperparameters: The grid point.
            learning_rates: The learning rate of each step.
            validation_interval: The number of steps between validations.
            grid_index: The index of `hyperparameters` in the grid.

        Returns:
            The checkpoint with the highest validation AUC.
        """
        best_weights = kernel.pad_and_align(self.initial_weights)
        auc, loss, step = kernel.train_head(
            self._create_optimizer_state(),
            self.features,
            self.targets,
            np.ascontiguousarray(self.batch_indices[hyperparameters.batch_size], np.int64),
            self.val_features,
            self.val_targets,
            learning_rates,
            float(hyperparameters.weight_decay),
            np.float32(self.logit_scale),
            self.multilabel,
            validation_interval,
            self.break_ties_by_loss,
            grid_index,
            self.max_grid_index,
            best_weights,
        )
        if kernel.is_optimal(auc, loss):
            self.cancel_after(grid_index)
        feature_dim = self.initial_weights.shape[1]
        return ProbeCheckpoint(best_weights[:, :feature_dim], auc, loss, step, hyperparameters)

    def train_without_validation(
        self, hyperparameters: ProbeHyperparameters, learning_rates: NDArray[np.float64]
    ) -> Floats:
        """Train a head with `hyperparameters`, and return its final (K, D) weights.

        Training takes one step per item of `learning_rates`.
        """
        state = self._create_optimizer_state()
        batch_indices = self.batch_indices[hyperparameters.batch_size][: len(learning_rates)]
        kernel.train_head(
            state,
            self.features,
            self.targets,
            np.ascontiguousarray(batch_indices, np.int64),
            self.val_features[:0],
            self.val_targets[:0],
            learning_rates,
            float(hyperparameters.weight_decay),
            np.float32(self.logit_scale),
            self.multilabel,
            len(learning_rates),
            False,
            0,
            self.max_grid_index,
            kernel.pad_and_align(self.initial_weights),
        )
        return state[0, :, : self.initial_weights.shape[1]]

    def _create_optimizer_state(self) -> kernel.Float32Array:
        zero_moment = np.zeros_like(self.initial_weights)
        return kernel.pad_and_align(np.stack([self.initial_weights, zero_moment, zero_moment]))

    def cancel_after(self, grid_index: int) -> None:
        """Cancel the grid points after `grid_index`. Kernels stop at their next validation."""
        self.max_grid_index[0] = min(self.max_grid_index[0], grid_index)

    def is_canceled(self, grid_index: int) -> bool:
        return bool(self.max_grid_index[0] < grid_index)


class _GridTask(NamedTuple):
    trainer: ProbeTrainer
    grid_index: int
    hyperparameters: ProbeHyperparameters


class _GridResult(NamedTuple):
    trainer: ProbeTrainer
    checkpoint: ProbeCheckpoint | None
    """None if the task was canceled before it started."""


@dataclass(frozen=True, kw_only=True)
class ProbeGridSearch:
    """A grid search for the probe checkpoint with the highest validation AUC.

    The grid is ordered by learning rate, weight decay and batch size. Ties go to the earlier grid
    point.
    """

    learning_rates: Sequence[float]
    weight_decays: Sequence[float]
    step_count: int
    warmup_steps: int
    validation_interval: int

    def list_distinct_pairs(self) -> list[tuple[float, float]]:
        """Return the `(learning_rate, weight_decay)` tuples that give distinct float32 updates.

        AdamW multiplies the weights by 1 - learning_rate * weight_decay. In float32 this is exactly
        1 for the paper's weight decay of 1e-4, so a third of its grid duplicates weight decay 0.
        """
        distinct_pairs: dict[tuple[float, bytes], tuple[float, float]] = {}
        for learning_rate in self.learning_rates:
            schedule = compute_lr_schedule(learning_rate, self.step_count, self.warmup_steps)
            for weight_decay in self.weight_decays:
                decay_factors = (1 - schedule * weight_decay).astype(np.float32)
                key = (learning_rate, decay_factors.tobytes())
                distinct_pairs.setdefault(key, (learning_rate, weight_decay))
        return list(distinct_pairs.values())

    def find_best_checkpoints(
        self, trainers: Iterable[ProbeTrainer], thread_count: int
    ) -> Iterator[ProbeCheckpoint]:
        """Yield the checkpoint with the highest validation AUC for each of `trainers`.

        The results do not depend on `thread_count`.
        """
        schedules = {
            learning_rate: compute_lr_schedule(learning_rate, self.step_count, self.warmup_steps)
            for learning_rate in self.learning_rates
        }
        distinct_pairs = self.list_distinct_pairs()
        active_trainers: set[ProbeTrainer] = set()

        def iter_tasks() -> Iterator[_GridTask]:
            for trainer in trainers:
                active_trainers.add(trainer)
                grid = [
                    ProbeHyperparameters(learning_rate, weight_decay, batch_size)
                    for learning_rate, weight_decay in distinct_pairs
                    for batch_size in trainer.batch_indices
                ]
                for grid_index, hyperparameters in enumerate(grid):
                    yield _GridTask(trainer, grid_index, hyperparameters)

        def run_task(task: _GridTask) -> _GridResult:
            trainer, grid_index, hyperparameters = task
            if trainer.is_canceled(grid_index):
                return _GridResult(trainer, None)
            schedule = schedules[hyperparameters.learning_rate]
            checkpoint = trainer.train_head(
                hyperparameters, schedule, self.validation_interval, grid_index
            )
            return _GridResult(trainer, checkpoint)

        try:
            results = parallel_map(
                run_task, iter_tasks(), thread_count, ahead=2 * thread_count + 16
            )
            for trainer, group in itertools.groupby(results, key=lambda result: result.trainer):
                checkpoints = [result.checkpoint for result in group if result.checkpoint]
                active_trainers.remove(trainer)
                yield _select_best_checkpoint(checkpoints)
        finally:
            for trainer in active_trainers:  # Stop the running kernels, for example on Ctrl-C.
                trainer.cancel_after(-1)


def _select_best_checkpoint(checkpoints: Sequence[ProbeCheckpoint]) -> ProbeCheckpoint:
    best_checkpoint, *candidates = checkpoints
    for candidate in candidates:
        if kernel.is_better(
            candidate.auc, candidate.loss, best_checkpoint.auc, best_checkpoint.loss
        ):
            best_checkpoint = candidate
    return best_checkpoint
