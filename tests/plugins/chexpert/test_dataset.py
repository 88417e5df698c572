"""`CheXpert5x200`: image discovery, notes and parameter validation."""

import csv
import shutil
from collections import Counter

import pytest

from tests.plugins.chexpert.dataset_factory import (
    CLASS_NAMES,
    create_balanced_records,
    get_image_name,
    write_dataset,
    write_images,
    write_table,
)
from vlbench import ConfigError, DatasetError
from vlbench.testing import assert_conforms
from vlbench_chexpert.dataset import CheXpert5x200

PUBLISHED_LIST_NAMES = (
    "gloria_chexpert_8x200",
    "benchx_chexpert_5x200",
    "medclip_chexpert-5x200-meta",
    "medclip_chexpert-5x200-val-meta",
)


def get_labels(task):
    return {sample.name: sample.labels[0] for sample in task.samples}


def get_subset_hash(task):
    return task.notes[0].split()[1]


@pytest.mark.parametrize("release_name", ["CheXpert-v1.0", "CheXpert-v1.0-small"])
@pytest.mark.parametrize("list_name", PUBLISHED_LIST_NAMES)
def test_load_reads_published_list_formats(real_data, tmp_path, list_name, release_name):
    list_path = real_data / f"formats/chexpert5x200/{list_name}.csv"
    with list_path.open(newline="") as file:
        expected_labels = {
            get_image_name(record.get("Path") or record["imgpath"]): finding
            for record in csv.DictReader(file)
            for finding in CLASS_NAMES
            if record[finding] == "1.0"
        }
    image_directory = tmp_path / release_name / "train"
    write_images(image_directory, expected_labels)
    task = CheXpert5x200(list=list_path).load(tmp_path)
    assert get_labels(task) == expected_labels
    assert len(expected_labels) == 15
    assert len({sample.patient for sample in task.samples}) == 13
    assert all(sample.image == image_directory / sample.name for sample in task.samples)


def test_load_records_subset_hash_and_label_policy(tmp_path):
    root = write_dataset(tmp_path, create_balanced_records(4))
    task = CheXpert5x200(per_class=3, uncertain="negative").load(root)
    assert Counter(get_labels(task).values()) == dict.fromkeys(CLASS_NAMES, 3)
    assert "Blank labels are treated as negative" in task.notes[0]
    assert "uncertain (-1) labels are treated as negative" in task.notes[0]
    assert get_subset_hash(task) != get_subset_hash(CheXpert5x200(per_class=3, seed=1).load(root))
    assert task.samples[0].attributes == {"sex": "Female", "age": "50", "view": ""}


def test_load_finds_images_across_download_batches(tmp_path):
    records = create_balanced_records(2)
    image_paths = [record["Path"] for record in records]
    write_table(tmp_path / "CheXpert-v1.0 batch 1 (validate & csv)/train.csv", records)
    write_images(tmp_path / "CheXpert-v1.0 batch 2 (train 1)", image_paths[:6])
    with pytest.raises(DatasetError, match="4 of 10 images"):
        CheXpert5x200(per_class=2).load(tmp_path)
    write_images(tmp_path / "CheXpert-v1.0 batch 3 (train 2)", image_paths[6:])
    task = CheXpert5x200(per_class=2).load(tmp_path)
    assert set(get_labels(task)) == set(map(get_image_name, image_paths))


def test_load_accepts_symlink_but_rejects_second_release(tmp_path):
    release_directory = write_dataset(tmp_path / "CheXpert-v1.0-small", create_balanced_records(1))
    (tmp_path / "link").symlink_to(release_directory)
    assert len(CheXpert5x200(per_class=1).load(tmp_path).samples) == 5
    shutil.copytree(release_directory, tmp_path / "CheXpert-v1.0")
    with pytest.raises(DatasetError, match=r"ambiguous.*train\.csv"):
        CheXpert5x200(per_class=1).load(tmp_path)
    with pytest.raises(DatasetError, match=r"ambiguous.*view1_frontal\.jpg"):
        CheXpert5x200(list=release_directory / "train.csv").load(tmp_path)


def test_load_rejects_invalid_data_root(tmp_path):
    with pytest.raises(DatasetError, match="--data DIR"):
        CheXpert5x200().load(None)
    with pytest.raises(DatasetError, match="no CheXpert images"):
        CheXpert5x200().load(tmp_path)
    write_dataset(tmp_path, create_balanced_records(1))
    with pytest.raises(DatasetError, match=r"no train\.csv"):
        CheXpert5x200().load(tmp_path / "train")


def test_list_conflicts_with_sampling_parameters(tmp_path):
    with pytest.raises(ConfigError, match="seed=1"):
        CheXpert5x200(list=tmp_path / "list.csv", seed=1)


def test_chexpert5x200_passes_conformance_checks(tmp_path):
    root = write_dataset(tmp_path, create_balanced_records(12))
    assert_conforms("chexpert5x200:per_class=10", data=root)
