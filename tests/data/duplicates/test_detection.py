"""Duplicate detection groups an image with its perturbed versions, and with no other image."""

import numpy as np
import pytest
from PIL import Image

from tests.data.image_perturbations import (
    PERTURBATIONS,
    compress_as_jpeg,
    create_scan,
    create_smooth_noise,
)
from tests.data.task_factories import create_noise_image, group_task
from vlbench import Sample, Task, read_image
from vlbench.data.duplicates.detection import find_near_duplicates
from vlbench.data.duplicates.similarity import Thumbnails, create_thumbnail


def group_images(images):
    thumbnails = Thumbnails.from_bytes([create_thumbnail(image) for image in images])
    return find_near_duplicates(thumbnails.grayscale)


@pytest.mark.parametrize("image_count", [1, 3, 40])
@pytest.mark.parametrize("perturbation", PERTURBATIONS)
def test_near_duplicate_is_grouped_with_its_source_only(perturbation, image_count):
    rng = np.random.default_rng(0)
    images = [Image.fromarray(create_scan(index // 2, index)) for index in range(image_count)]
    duplicates = [PERTURBATIONS[perturbation](image, rng) for image in images]
    assert group_images(images + duplicates).tolist() == list(range(image_count)) * 2


def test_many_near_duplicates_of_one_image_form_one_group():
    rng = np.random.default_rng(0)
    images = [Image.fromarray(create_scan(index)) for index in range(20)]
    duplicates = [perturb(images[0], rng) for perturb in PERTURBATIONS.values() for _ in range(6)]
    assert group_images(images + duplicates).tolist() == list(range(20)) + [0] * len(duplicates)


def test_images_with_a_dominant_common_background_are_not_grouped():
    background = 120 + 80 * np.sign(create_smooth_noise(0))
    images = [
        Image.fromarray((background + 9 * create_smooth_noise(seed)).astype(np.uint8))
        for seed in range(1, 61)
    ]
    duplicate = compress_as_jpeg(images[0], 85)
    assert group_images([*images, duplicate]).tolist() == [*range(60), 0]


def test_low_resolution_images_are_grouped_only_if_identical():
    image = create_scan(0)[:28, :28]
    samples = [
        Sample(str(index), ("a",), pixels) for index, pixels in enumerate([image, image, image.T])
    ]
    _, grouping = group_task(Task("synthetic", "a", samples))
    assert len(set(grouping.group_ids)) == 2


def test_identical_pixels_in_different_file_formats_are_grouped(tmp_path):
    image = Image.fromarray(create_noise_image(0))
    image.save(tmp_path / "a.png")
    image.convert("RGB").save(tmp_path / "b.bmp")
    samples = [Sample(name, ("x",), tmp_path / name) for name in ("a.png", "b.bmp")]
    _, grouping = group_task(Task("synthetic", ["x"], samples))
    assert grouping.group_ids.tolist() == [0, 0]


@pytest.mark.parametrize("dataset_name", ["nih5_128", "kermany3", "ham7", "blood8", "knee5"])
def test_detection_has_high_recall_and_few_false_positives_on_real_data(real_data, dataset_name):
    rng = np.random.default_rng(0)
    images = [read_image(path) for path in sorted(real_data.glob(f"{dataset_name}/images/*/*"))]
    source_indices = rng.permutation(len(images))[: 60 * len(PERTURBATIONS)]
    source_indices = source_indices.reshape(len(PERTURBATIONS), -1)
    duplicates = [
        perturb(images[index], rng)
        for perturb, indices in zip(PERTURBATIONS.values(), source_indices, strict=True)
        for index in indices
    ]
    original_ids, duplicate_ids = np.split(group_images(images + duplicates), [len(images)])
    is_detected = duplicate_ids.reshape(source_indices.shape) == original_ids[source_indices]
    assert is_detected.mean(axis=1).min() >= 0.95
    false_positive_rate = (np.bincount(original_ids)[original_ids] > 1).mean()
    assert false_positive_rate < 0.005
