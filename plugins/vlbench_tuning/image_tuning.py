"""The base class and head initialization of adapters that fine-tune the image encoder."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

lazy import torch
lazy from torch import Tensor
lazy from torch.nn import functional

from vlbench import AugmentingAdapter, Episode, Floats, Predictor, unit
from vlbench_tuning.schedules import get_eta_step_counts

_L2_PENALTY = 1e-3


@dataclass(frozen=True, kw_only=True)
class ImageTuningAdapter(AugmentingAdapter):
    """Base class of adapters that fine-tune the image encoder, one episode at a time."""

    @abstractmethod
    def count_steps(self, episode: Episode) -> int:
        """Return the number of optimizer steps for `episode`."""

    @abstractmethod
    def fit_episode(self, episode: Episode, eta_step_count: int) -> Predictor:
        """Return a predictor that is fine-tuned on `episode`.

        If `eta_step_count` is nonzero, the estimated duration of that many steps is logged.
        """

    def fit(self, episode: Episode) -> Predictor:
        return self.fit_episode(episode, self.count_steps(episode))

    def fit_many(self, episodes: Sequence[Episode]) -> Iterator[Predictor]:
        step_counts = [self.count_steps(episode) for episode in episodes]
        return map(self.fit_episode, episodes, get_eta_step_counts(step_counts), strict=True)


def fit_initial_head(episode: Episode, features: Floats, logit_scale: float) -> Floats:
    """Fit a logistic regression on the frozen `features`, to initialize a linear head.

    With a random head, early updates would distort the features (Kumar et al., ICLR 2022).

    Args:
        episode: The episode whose `train.targets` are fitted.
        features: Features of the first N samples of `episode.train`, with shape (N, D).
        logit_scale: Factor by which the caller multiplies the logits.

    Returns:
        Weights with shape (K, D), for logits `logit_scale * unit(features) @ weights.T`.
    """
    inputs = torch.tensor(unit(features), dtype=torch.float64)
    targets = torch.tensor(episode.train.targets[: len(inputs)], dtype=torch.float64)
    head = inputs.new_zeros(targets.shape[1], inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([head], max_iter=500, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        cross_entropy = functional.cross_entropy(inputs @ head.T, targets, reduction="sum")
        loss = cross_entropy + _L2_PENALTY * head.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return (head / logit_scale).float().numpy(force=True)
