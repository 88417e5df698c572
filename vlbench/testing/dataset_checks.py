"""Conformance checks for datasets. vlbench sorts samples and classes, so order is not checked."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from unittest import SkipTest

from vlbench.components.dataset import Dataset, Task
from vlbench.components.runtime import Runtime
from vlbench.config.schema import load_config
from vlbench.data.grouping import group_samples
from vlbench.data.sample_table import SampleTable, build_sample_table, validate_task
from vlbench.errors import PluginError
from vlbench.planning.prompt_sets import load_prompt_sets
from vlbench.registry.discovery import Registry
from vlbench.registry.instantiation import ComponentInstance
from vlbench.splits.hold_out import Split, create_split
from vlbench.testing.base import ConformanceCheck


@dataclass
class DatasetUnderTest:
    """A dataset, with its reference samples and the modification times of its files."""

    instance: ComponentInstance[Dataset]
    registry: Registry
    data_root: Path | None

    def __post_init__(self) -> None:
        self.initial_modification_times = self.read_modification_times()

    @cached_property
    def reference_samples(self) -> SampleTable:
        """The samples from the first call of `load`."""
        return self.load_samples(self.data_root)

    def read_modification_times(self) -> dict[Path, int]:
        """Return the modification time of each file under `data_root`, in nanoseconds."""
        if self.data_root is None:
            return {}
        paths = self.data_root.rglob("*") if self.data_root.is_dir() else [self.data_root]
        return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}

    def load_samples(self, data_root: Path | None) -> SampleTable:
        """Load the dataset from `data_root`, and validate its labels and images."""
        task = self.instance.component.load(data_root)
        if not isinstance(task, Task):
            raise PluginError(f"load must return a vlbench.Task, got {type(task).__name__}.")
        validate_task(task)
        return build_sample_table(task, Runtime().threads)

    def has_reference_split(self, samples: SampleTable) -> bool:
        """Return whether `samples` have the same split key as `reference_samples`."""
        return _split_samples(samples).key == _split_samples(self.reference_samples).key


def _split_samples(samples: SampleTable) -> Split:
    return create_split(samples, group_samples(samples))


def check_valid_output(dataset: DatasetUnderTest) -> None:
    """Check that `dataset` can be loaded, validated and split."""
    _split_samples(dataset.reference_samples)


def check_determinism(dataset: DatasetUnderTest) -> None:
    """Check that loading `dataset` twice results in the same split key."""
    if not dataset.has_reference_split(dataset.load_samples(dataset.data_root)):
        raise PluginError(
            "A second call of Dataset.load returned different samples, labels, patient ids or "
            "splits, expected the same task as the first call."
        )


def check_location_invariance(dataset: DatasetUnderTest) -> None:
    """Check that the split key and task metadata of `dataset` do not depend on its data root."""
    data_root = dataset.data_root
    if data_root is None:
        raise SkipTest("requires --data")
    with tempfile.TemporaryDirectory() as temporary_directory:
        symlink = Path(temporary_directory, "relocated")
        symlink.symlink_to(data_root.parent, target_is_directory=True)
        relocated_samples = dataset.load_samples(symlink / data_root.name)
    task = dataset.reference_samples.task
    if str(data_root.parent) in " ".join([task.name, task.source, *task.notes]):
        raise PluginError(
            f"Task.name, Task.source or Task.notes contains the path {data_root.parent}, expected "
            "no path in these published fields."
        )
    if not dataset.has_reference_split(relocated_samples):
        raise PluginError(
            f"Dataset.load returned different samples for a link to {data_root} in another "
            "directory, expected the same task for the same files."
        )


def check_inputs_unchanged(dataset: DatasetUnderTest) -> None:
    """Check that loading `dataset` creates, modifies and deletes no file under its data root."""
    _ = dataset.reference_samples
    changes = dataset.read_modification_times().items() ^ dataset.initial_modification_times.items()
    if changes:
        changed_path = min(path for path, _ in changes)
        raise PluginError(
            f"Dataset.load created, modified or deleted {changed_path}, expected the data root to "
            "be unchanged."
        )


def check_declared_capabilities(dataset: DatasetUnderTest) -> None:
    """Check that the prompts and the benchmark files of `dataset` are valid."""
    load_prompt_sets(dataset.registry, (), dataset.reference_samples.task)
    for benchmark_path in dataset.instance.spec.benchmarks:
        load_config(dataset.registry, benchmark_path, {})


DATASET_CHECKS: Sequence[ConformanceCheck[DatasetUnderTest]] = (
    ConformanceCheck(
        "valid-output",
        check_valid_output,
        "Return a `vlbench.Task` whose labels are in its `classes`, whose images are readable, "
        "and in which no patient is in two splits.",
    ),
    ConformanceCheck(
        "repeatable",
        check_determinism,
        "Seed all random sampling, and sort a collection before sampling from it.",
    ),
    ConformanceCheck(
        "independent-of-location",
        check_location_invariance,
        "Use sample names relative to `root`, and include no paths in `name`, `source` and "
        "`notes`, which are published.",
    ),
    ConformanceCheck(
        "inputs-unchanged",
        check_inputs_unchanged,
        "Treat the data directory as read-only, and write to `vlbench.cache_folder(...)` instead.",
    ),
    ConformanceCheck(
        "declared-capabilities",
        check_declared_capabilities,
        "`Task.prompts` must have a list for every class, and the package must include a valid "
        "file for each of the Spec's `benchmarks`.",
    ),
)
