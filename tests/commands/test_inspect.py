"""`vlbench inspect`: dataset statistics, data-quality problems and the contact sheet."""

from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

import vlbench
from tests.io.image_factories import create_texture, save_image
from vlbench.report.formats.contact_sheet import convert_to_images


@dataclass
class HalfRedBackbone(vlbench.Backbone):
    """A backbone whose preprocessing returns an image with a red left half."""

    def prepare(self, image):
        pixels = np.full((3, 20, 20), -1, np.float32)
        pixels[0, :, :10] = 2
        return pixels

    def encode_images(self, images, tokens=False):
        raise AssertionError("inspect must not call encode_images")


@pytest.fixture
def dataset_directory(tmp_path):
    """A valid dataset of four patients, each with one image of class a and one of class b."""
    directory = tmp_path / "scans"
    for index in range(8):
        class_name = "ab"[index % 2]
        save_image(
            directory / f"{class_name}/patient{index // 2}_{index}.png", create_texture(index)
        )
    return directory


def test_inspect_counts_images_patients_and_splits(dataset_directory, cli):
    inspection = vlbench.inspect(dataset_directory)
    assert inspection.total.images == 8
    assert inspection.total.patients == 4
    assert inspection.classes["a"].sides == {"train": 2, "val": 0, "test": 2}
    assert inspection.identical == inspection.near_identical == ()
    result = cli("inspect", dataset_directory)
    assert result.code == 0
    assert ["all", "8", "4", "4", "4"] in [line.split() for line in result.out.splitlines()]


def test_inspect_lists_duplicates_conflicts_and_invalid_images(dataset_directory, cli):
    save_image(dataset_directory / "b/duplicate.bmp", np.dstack([create_texture(0)] * 3))
    resized_image = Image.fromarray(create_texture(1)).resize((70, 70))
    resized_image.save(dataset_directory / "b/resized.jpg", quality=60)
    save_image(dataset_directory / "a/white.png", np.full((9, 9), 255, np.uint8))
    (dataset_directory / "a/[red]empty.png").touch()

    inspection = vlbench.inspect(dataset_directory)
    (duplicate_group,) = inspection.identical
    (near_duplicate_group,) = inspection.near_identical
    assert duplicate_group.names == ("a/patient0_0.png", "b/duplicate.bmp")
    assert near_duplicate_group.names == ("b/patient0_1.png", "b/resized.jpg")
    assert inspection.conflicts == (duplicate_group,)
    assert list(inspection.unusable) == ["a/[red]empty.png", "a/white.png"]

    result = cli("inspect", dataset_directory)
    assert result.code == 2
    assert "a/[red]empty.png: the file is empty" in result.out
    assert "a/white.png: blank" in result.out


def test_inspect_reports_near_duplicate_across_predefined_split(tmp_path, cli):
    for seed, relative_path in enumerate(["train/a/1.png", "train/b/2.png", "test/b/3.png"]):
        save_image(tmp_path / relative_path, create_texture(seed))
    save_image(tmp_path / "test/a/4.jpg", create_texture(0))
    result = cli("inspect", tmp_path)
    assert result.code == 2
    assert "leaks" in result.out
    assert "test/a/4.jpg (test) and train/a/1.png (train)" in result.out


def test_inspect_counts_manifest_without_image_files(tmp_path, cli):
    manifest_path = tmp_path / "manifest.csv"
    manifest_path.write_text("path,label\n1,a\n2,a\n3,b\n4,b")
    inspection = vlbench.inspect(manifest_path)
    assert inspection.total.images == 4
    assert inspection.sheet is None
    assert "None of the files" in inspection.notes[-1]
    assert cli("inspect", manifest_path).code == 2


def test_sheet_option_overwrites_only_previous_sheet(dataset_directory, tmp_path, cli):
    image_path = dataset_directory / "a/patient0_0.png"
    original_content = image_path.read_bytes()
    assert cli("inspect", dataset_directory, "--sheet", image_path).code == 2
    assert image_path.read_bytes() == original_content
    for _ in range(2):
        assert cli("inspect", dataset_directory, "--sheet", tmp_path / "sheet.png").code == 0


def test_sheet_applies_backbone_preprocessing(dataset_directory, tmp_path):
    def count_red_pixels(**options):
        sheet_path = tmp_path / "sheet.png"
        vlbench.inspect(dataset_directory, sheet=sheet_path, **options)
        return (np.asarray(Image.open(sheet_path)) == (255, 0, 0)).all(axis=2).sum()

    assert count_red_pixels() == 0
    assert count_red_pixels(backbone=HalfRedBackbone()) == pytest.approx(8 * 160 * 80, rel=0.15)


def test_convert_to_images_preserves_relative_contrast():
    full_contrast = np.linspace(0, 1, 48).reshape(6, 8) * np.ones((3, 1, 1))
    low_contrast = 0.8 + full_contrast / 5
    channel_means = np.array([0.4, 0.5, 0.6])[:, None, None]
    preprocessed_images = [
        {"pixel_values": (pixels - channel_means) / 0.25}
        for pixels in (full_contrast, low_contrast)
    ]
    extrema = [image.getextrema() for image in convert_to_images(preprocessed_images)]
    assert extrema == [((0, 255),) * 3, ((204, 255),) * 3]
