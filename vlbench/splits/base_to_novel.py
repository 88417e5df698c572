"""The base-to-novel protocol: train on half of the classes, and test on each half separately."""

import math
from dataclasses import replace

from vlbench.components.dataset import Task
from vlbench.errors import SplitError
from vlbench.splits.hold_out import NO_INDICES, Split

_MIN_CLASS_COUNT = 4


def partition_classes(task: Task) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the first ceil(K / 2) of `task.classes` as base classes, and the remainder as novel.

    Raises:
        SplitError: If the task is multi-label, or has fewer than four classes.
    """
    if task.multilabel:
        raise SplitError(
            f"--base-to-novel needs a single-label task, but '{task.name}' is multi-label, so an "
            "image could have both a base and a novel class. Remove --base-to-novel."
        )
    if len(task.classes) < _MIN_CLASS_COUNT:
        raise SplitError(
            f"--base-to-novel needs at least {_MIN_CLASS_COUNT} classes, so that there are two "
            f"novel classes, but '{task.name}' has {len(task.classes)}. Remove --base-to-novel."
        )
    base_count = math.ceil(len(task.classes) / 2)
    return tuple(task.classes[:base_count]), tuple(task.classes[base_count:])


def split_base_to_novel(split: Split) -> tuple[Split, Split]:
    """Return `(base_split, novel_split)`: `split` restricted to each half of the classes.

    `split` covers all classes, so patients and duplicates are also separated between the halves.

    Raises:
        SplitError: If either half has an empty test set.
    """
    base_classes, novel_classes = partition_classes(split.sample_table.task)
    note = (
        f"Base-to-novel protocol: methods train on {', '.join(sorted(base_classes))}, and see no "
        f"image of {', '.join(sorted(novel_classes))}. Each half is scored among its own classes."
    )
    base_split = replace(split, notes=(*split.notes, note))
    novel_split = replace(
        split, train=NO_INDICES, val=NO_INDICES, notes=("These are the novel classes.",)
    )
    return _select_classes(base_split, base_classes), _select_classes(novel_split, novel_classes)


def _select_classes(split: Split, class_names: tuple[str, ...]) -> Split:
    """Return `split` restricted to the target columns and samples of `class_names`."""
    sample_table = split.sample_table
    columns = [column for column, name in enumerate(sample_table.classes) if name in class_names]
    sample_table = replace(
        sample_table, classes=tuple(sorted(class_names)), targets=sample_table.targets[:, columns]
    )
    has_class = sample_table.targets.any(axis=1)
    train, val, test = (indices[has_class[indices]] for indices in split.indices_by_name.values())
    if not len(test):
        raise SplitError(
            "--base-to-novel requires test images of both halves of the classes, but none of the "
            f"{len(split.test)} test images of '{sample_table.task.name}' has a class in "
            f"{list(sample_table.classes)}. Use another split, or remove --base-to-novel."
        )
    return Split(sample_table, split.grouping, train, val, test, split.notes)
