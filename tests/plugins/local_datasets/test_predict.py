"""`find_images`, through which `vlbench.predict` reads unlabeled inputs."""

import shutil

import numpy as np

import vlbench
from tests import fakes
from tests.io.image_factories import create_texture, save_image
from vlbench_local_datasets.directory_dataset import DirectoryDataset
from vlbench_local_datasets.manifest_dataset import ManifestDataset


def test_directory_find_images_requires_no_classes(tmp_path):
    for file_name in ("b.IMA", "a/1.png", "notes.txt", ".hidden.png"):
        (tmp_path / file_name).parent.mkdir(exist_ok=True)
        (tmp_path / file_name).touch()
    samples = DirectoryDataset().find_images(tmp_path)
    assert [sample.name for sample in samples] == ["a/1.png", "b.IMA"]


def test_manifest_find_images_preserves_paths_as_written(tmp_path):
    image_file = save_image(tmp_path / "scans/a.png", create_texture(0))
    (tmp_path / "m.csv").write_text("File,Text\nC:\\old\\scans\\A.PNG,Clear.")
    (sample,) = ManifestDataset().find_images(tmp_path / "m.csv")
    assert sample.name == "C:\\old\\scans\\A.PNG"
    assert sample.image == image_file
    assert sample.report == "Clear."


def test_predict_accepts_manifest_file_and_directory(scans, tmp_path, monkeypatch):
    options = {"plugins": [fakes.PLUGIN_PATH], "progress": False}
    classifier_path = vlbench.fit(scans, tmp_path / "model", backbone="pixels", **options)
    monkeypatch.chdir(tmp_path)
    shutil.copy(save_image(tmp_path / "a.png", create_texture(0)), tmp_path / "scans/edema/b.IMA")
    (tmp_path / "m.csv").write_text("Scan\nA.PNG")
    inputs = ["m.csv:image=Scan", "a.png", "scans/edema"]
    predictions = vlbench.predict(classifier_path, inputs, **options)
    assert predictions.paths[:3] == ["A.PNG", "a.png", "scans/edema/b.IMA"]
    probabilities = predictions.probabilities
    np.testing.assert_allclose(probabilities[1:3], probabilities[:2], atol=1e-6)
