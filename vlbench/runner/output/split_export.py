"""Exports a plan's splits: publishable test set records, and a private table of all samples."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from vlbench.data.attributes import get_publishable_values
from vlbench.planning.dataset_plan import DatasetPlan
from vlbench.report.formats.summary_csv import CsvValue, format_csv
from vlbench.results.records import SplitRecord

SPLIT_COLUMNS = ("path", "label", "group", "side")


def build_split_records(plan: DatasetPlan, columns: Iterable[str]) -> Iterator[SplitRecord]:
    """Yield a `SplitRecord` for each evaluation split of each fold of `plan`.

    Records of the training dataset include the values of the attribute `columns`.
    """
    dataset = plan.dataset
    attributes = {
        column: get_publishable_values(dataset.sample_table, dataset.grouping, column)
        for column in columns
    }
    for fold in plan.folds:
        for split in fold.evaluation_splits:
            task, is_external = split.sample_table.task, split.kind == "external"
            output_classes = (dataset.sample_table if is_external else split.sample_table).classes
            yield SplitRecord(
                name=task.name,
                source=task.source,
                origins=task.origins,
                notes=split.notes,
                fingerprint=split.sample_table.fingerprint,
                key=split.key,
                test_set=split.name,
                fold=fold.index,
                folds=len(plan.folds),
                held_out=fold.held_out_site,
                classes=tuple(output_classes[output] for output in split.class_columns),
                multilabel=task.multilabel,
                sizes={
                    "train": len(fold.split.train),
                    "val": len(fold.split.val),
                    "test": len(split.indices),
                },
                labels=tuple(
                    tuple(np.flatnonzero(labels).tolist()) for labels in split.ground_truth.y_true.T
                ),
                groups=tuple(split.group_ids.tolist()),
                attributes={
                    column: tuple(values[index] for index in split.indices)
                    for column, values in attributes.items()
                    if not is_external
                },
            )


def format_split_csv(plan: DatasetPlan) -> str:
    """Return the content of `local/split.csv` for `plan`.

    If `plan` has several folds, the `fold` column contains the test fold of each sample.
    """
    sample_table = plan.dataset.sample_table
    split_names, test_folds = np.full((2, len(sample_table)), "", object)
    for fold in plan.folds:
        test_indices = np.concatenate(
            [split.indices for split in fold.evaluation_splits if split.kind != "external"]
        )
        for name, indices in (fold.split.indices_by_name | {"test": test_indices}).items():
            split_names[indices[split_names[indices] != "test"]] = name
        test_folds[test_indices] = fold.held_out_site or fold.index
    group_numbers = np.unique(plan.dataset.grouping.group_ids, return_inverse=True)[1].tolist()
    rows: list[Sequence[CsvValue]] = [[*SPLIT_COLUMNS, "fold"]]
    for index in sample_table.get_original_order().tolist():
        sample = sample_table.samples[index]
        label = "|".join(sorted(sample.labels))
        rows.append(
            [sample.name, label, group_numbers[index], split_names[index], test_folds[index]]
        )
    return format_csv(rows if len(plan.folds) > 1 else (row[:-1] for row in rows))
