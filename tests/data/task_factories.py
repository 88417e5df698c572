"""Factories of tasks with known patients, and shortcuts that group and split a task."""

import csv
import random
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from tests.data.image_perturbations import create_scan
from vlbench import Sample, Task
from vlbench.data.grouping import group_samples
from vlbench.data.sample_table import build_sample_table, validate_task
from vlbench.splits.hold_out import create_split
from vlbench.utils.hashing import hash_values

NON_ID_COLUMNS = {
    "site": "site {site}",
    "Alter": "{age}",
    "date": "2020-03-{day:02}",
    "visit": "{visit}",
}
"""Column templates whose values repeat, but do not identify a patient."""


def group_task(task, threads=1):
    """Validate `task`, and return its sample table and grouping."""
    validate_task(task)
    sample_table = build_sample_table(task, threads)
    return sample_table, group_samples(sample_table)


def split_task(task, test_fraction=None):
    sample_table, grouping = group_task(task)
    return create_split(sample_table, grouping, test_fraction)


def create_noise_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (4, 4), dtype=np.uint8)


def create_task(class_sizes, patient_count=None, seed=0, duplicate_count=0):
    """Return a single-label task with declared patient ids and no predefined split.

    Args:
        class_sizes: The number of samples in each class.
        patient_count: The number of ids to draw from, or None for one patient per sample.
        seed: The seed of the patient ids and duplicates.
        duplicate_count: The number of leading samples that reuse a random sample's image.
    """
    rng = random.Random(seed)
    labels = [f"class{index}" for index, size in enumerate(class_sizes) for _ in range(size)]
    samples = []
    for index, label in enumerate(labels):
        image_seed = rng.randrange(len(labels)) if index < duplicate_count else index
        patient_id = f"p{rng.randrange(patient_count) if patient_count else index}"
        samples.append(Sample(f"row{index}", (label,), create_noise_image(image_seed), patient_id))
    return Task("synthetic", sorted(set(labels)), samples)


TASK_STRATEGY = st.builds(
    create_task,
    class_sizes=st.lists(st.integers(30, 60), min_size=2, max_size=4),
    patient_count=st.integers(100, 300),
    seed=st.integers(0, 99),
    duplicate_count=st.integers(0, 8),
)


def assign_splits(task, split_names):
    """Return `task` with its samples assigned to `split_names` in round-robin order."""
    samples = [
        replace(sample, split=split_names[index % len(split_names)])
        for index, sample in enumerate(task.samples)
    ]
    return replace(task, samples=samples)


def collect_patients_and_images(sample_table, indices):
    """Return one set with the patient ids and the image bytes of the samples at `indices`."""
    samples = [sample_table.samples[index] for index in indices]
    return {sample.patient for sample in samples} | {sample.image.tobytes() for sample in samples}


def create_cohort_task(
    name_template,
    column_templates=None,
    *,
    patient_count=24,
    visit_count=3,
    similar_images=True,
    mixed_labels=False,
    choose_split=None,
    patient_offset=0,
):
    """Return a two-class task whose patients must be inferred.

    The ground-truth patient of each sample is stored in its report, which grouping never reads.

    Args:
        name_template: The format string of the sample names.
        column_templates: The format string of each attribute column.
        patient_count: The number of patients.
        visit_count: The number of images of each patient.
        similar_images: Whether the images of one patient are correlated.
        mixed_labels: Whether each image's label is random, instead of constant for a patient.
        choose_split: Returns the split name for a patient index and a visit index.
        patient_offset: Changes the images, `patient_id`, `serial` and `hash`, for another cohort.
    """
    rng = random.Random(0)
    samples = []
    for patient_index in range(patient_count):
        global_index = patient_offset + patient_index
        digits = hash_values(patient_index)[:7]
        for visit_index in range(visit_count):
            label = rng.choice("ab") if mixed_labels else "ab"[patient_index % 2]
            sample_hash = hash_values(patient_offset, patient_index, visit_index)
            fields = {
                "patient_id": int(hash_values(global_index)[:6], 16),
                "patient_name": "".join(chr(ord("a") + int(digit, 16)) for digit in digits),
                "number": patient_index + 1,
                "number_in_class": patient_index // 2,
                "number_in_split": patient_index % 14 + 1,
                "visit": visit_index + 1,
                "label": label,
                "hash": sample_hash[:16],
                "serial": int(sample_hash[:8], 16),
                "site": patient_index // 2 % 4,
                "eye": "LR"[visit_index % 2],
                "age": 20 + patient_index * 7 % 19 * 3,
                "day": rng.randrange(28) + 1,
            }
            if similar_images:
                image = create_scan(global_index, visit_index)
            else:
                sample_index = patient_index * visit_count + visit_index
                image = create_scan(patient_offset + 1000 + sample_index)
            sample = Sample(
                name_template.format_map(fields),
                (label,),
                image,
                report=str(global_index),
                split=choose_split(patient_index, visit_index) if choose_split else None,
                attributes={
                    column: template.format_map(fields)
                    for column, template in (column_templates or {}).items()
                },
            )
            samples.append(sample)
    return Task("synthetic", "ab", samples, find_patients=True)


def load_real_task(directory, *, ids_in_column):
    """Return the task of `directory/manifest.csv`, with the ground-truth patients in the reports.

    If `ids_in_column` is true, the patient ids are in the column "qq", and the sample names are
    hashes. Otherwise the names are the image paths, and there are no columns.
    """
    with (directory / "manifest.csv").open() as file:
        rows = list(csv.DictReader(file))
    samples = []
    for row in rows:
        path = row.pop("path")
        label = row.pop("label")
        patient_id = row.pop("patient_id", None)
        sample = Sample(path, (label,), directory / path, report=patient_id or path)
        if ids_in_column:
            sample = replace(sample, name=hash_values(path), attributes=row | {"qq": patient_id})
        samples.append(sample)
    classes = sorted({sample.labels[0] for sample in samples})
    return Task("real", classes, samples, find_patients=True)
