"""Divides a dataset into folds, each with a training split and its evaluation splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from vlbench.config.schema import BenchmarkConfig
from vlbench.errors import ConfigError
from vlbench.planning.evaluation_splits import EvaluationSplit, build_primary_splits
from vlbench.planning.prepared_dataset import PreparedDataset
from vlbench.splits.base_to_novel import split_base_to_novel
from vlbench.splits.folds import create_patient_folds, create_site_folds
from vlbench.splits.hold_out import Split, create_split
from vlbench.splits.protocol import Protocol
from vlbench.utils.hashing import hash_values


@dataclass(frozen=True, eq=False)
class FoldPlan:
    """One fold of a dataset. A run without cross-validation has one fold."""

    index: int
    held_out_site: str
    """`column=value` under --leave-out, and otherwise ""."""
    split: Split
    evaluation_splits: tuple[EvaluationSplit, ...]
    """The primary test set, followed by the novel classes or the external datasets."""

    def add_external_splits(self, external_splits: Iterable[EvaluationSplit]) -> FoldPlan:
        """Return a copy with `external_splits` appended, and keyed by `self.split.key`."""
        keyed_splits = [
            replace(external, key=hash_values(external.key, external.name, self.split.key))
            for external in external_splits
        ]
        return replace(self, evaluation_splits=(*self.evaluation_splits, *keyed_splits))


def plan_folds(dataset: PreparedDataset, config: BenchmarkConfig) -> list[FoldPlan]:
    """Split `dataset` as `config` specifies, and return one `FoldPlan` per fold.

    Raises:
        ConfigError: If several split options are set.
        SplitError: If the dataset cannot be split that way.
    """
    sites, splits = _create_splits(dataset, config)
    novel_splits: list[list[EvaluationSplit]] = [[] for _ in splits]
    if config.base_to_novel:
        splits, novel_halves = zip(*map(split_base_to_novel, splits), strict=True)
        novel_tests = build_primary_splits(dataset.source, novel_halves)
        novel_splits = [
            [replace(novel, kind="novel", name="novel", key=hash_values(novel.key, split.key))]
            for split, novel in zip(splits, novel_tests, strict=True)
        ]
    primary_splits = build_primary_splits(dataset.source, splits)
    return [
        FoldPlan(index, sites[index], split, (primary_splits[index], *novel_splits[index]))
        for index, split in enumerate(splits)
    ]


def compute_comparison_key(splits: Iterable[Split], protocol: Protocol) -> str:
    """Hash `splits` and `protocol`. Only results with equal keys are ranked together."""
    return hash_values(*(split.key for split in splits), protocol.model_dump())


def _create_splits(
    dataset: PreparedDataset, config: BenchmarkConfig
) -> tuple[Sequence[str], Sequence[Split]]:
    """Split `dataset` as `config` specifies, and return each fold's held-out site and split."""
    option_names = [
        name for name in ("test_fraction", "folds", "leave_out") if getattr(config, name)
    ]
    if config.leave_out and config.split_seed:
        option_names.append("split_seed")
    if len(option_names) > 1:
        options = " and ".join(f"--{name.replace('_', '-')}" for name in option_names)
        raise ConfigError(f"{options} are mutually exclusive split options. Pass only one.")
    sample_table, grouping = dataset.sample_table, dataset.grouping
    if config.leave_out:
        splits_by_site = create_site_folds(sample_table, grouping, config.leave_out)
        return list(splits_by_site), list(splits_by_site.values())
    if config.folds:
        splits = create_patient_folds(sample_table, grouping, config.folds, config.split_seed)
    else:
        splits = [create_split(sample_table, grouping, config.test_fraction, config.split_seed)]
    return [""] * len(splits), splits
