"""The options of the evaluation protocol, and its version."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

type Shots = int | str
"""Images per class, 0 for zero-shot, "all", or a percentage of the training set such as "25%"."""

type Support = Literal["balanced", "relaxed", "realistic"]

PROTOCOL_VERSION = 2
"""Increment it whenever the same data and options could give other groups, splits or episodes."""


class Protocol(BaseModel):
    """The options that control how episodes are sampled. The fields are hashed and stored."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    version: int = PROTOCOL_VERSION
    val_shots: int | None = None
    """Validation images per class. None means min(shots, 4)."""
    support: Support = "balanced"
    equal_labels: bool = True
    """Whether methods that use no validation set also train on the validation images."""
