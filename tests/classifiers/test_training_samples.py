"""`predict` never gives a new image the precomputed features of a training image."""

import shutil

import numpy as np
import pytest
from PIL import Image

import vlbench
from tests import fakes
from vlbench import DatasetError

FILE_NAMES = [f"{index:03}.png" for index in range(20)]


def write_site(directory, seed, has_images):
    """Write a manifest of `FILE_NAMES`, and optionally the images, and return its path."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for file_name in FILE_NAMES if has_images else ():
        Image.fromarray(rng.integers(0, 256, (12, 12), np.uint8)).save(directory / file_name)
    rows = [
        {"path": file_name, "label": "ab"[index % 2], "patient_id": f"p{index}"}
        for index, file_name in enumerate(FILE_NAMES)
    ]
    return fakes.write_rows(directory / "manifest.csv", rows)


def fit_classifier(directory, has_images, extra_paths=()):
    paths = [*FILE_NAMES, *extra_paths]
    features = np.random.default_rng(0).normal(size=(len(paths), 4))
    if extra_paths:
        features[-1] = features[2]
    np.savez(directory / "features.npz", paths=paths, features=features)
    return vlbench.fit(
        write_site(directory / "train", 0, has_images),
        directory / "model",
        backbone=f"precomputed:file={directory / 'features.npz'}",
        adapter="prototype",
        progress=False,
    )


@pytest.mark.parametrize(
    ("has_training_images", "has_new_images", "input_path"),
    [
        (True, True, "new"),
        (True, True, "new/001.png"),
        (True, True, "new/manifest.csv"),
        (True, False, "new/manifest.csv"),
        (False, True, "new/001.png"),
        (False, False, "new/manifest.csv"),
    ],
)
def test_new_image_with_a_training_name_is_rejected(
    tmp_path, has_training_images, has_new_images, input_path
):
    classifier_path = fit_classifier(tmp_path, has_training_images)
    write_site(tmp_path / "new", 1, has_new_images)
    with pytest.raises(DatasetError, match=r"(?s)training image.*\n.*001\.png"):
        vlbench.predict(classifier_path, tmp_path / input_path, progress=False)


def test_training_image_is_identified_by_content_instead_of_path(tmp_path):
    classifier_path = fit_classifier(tmp_path, has_images=True)
    expected = vlbench.predict(classifier_path, tmp_path / "train", progress=False)
    copy_directory = shutil.copytree(tmp_path / "train", tmp_path / "copy")
    actual = vlbench.predict(classifier_path, copy_directory, progress=False)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
    write_site(tmp_path / "train", 1, has_images=True)
    with pytest.raises(DatasetError, match=r"\b20 images"):
        vlbench.predict(classifier_path, tmp_path / "train", progress=False)


def test_new_image_with_a_distinct_path_gets_its_own_features(tmp_path, monkeypatch):
    """The row of new/001.png equals that of training's 002.png."""
    classifier_path = fit_classifier(tmp_path, has_images=True, extra_paths=["new/001.png"])
    write_site(tmp_path / "new", 1, has_images=True)
    monkeypatch.chdir(tmp_path)
    actual = vlbench.predict(classifier_path, "new/001.png", progress=False)
    expected = vlbench.predict(classifier_path, "train/002.png", progress=False)
    np.testing.assert_array_equal(actual.probabilities, expected.probabilities)
