"""Literal keys and random draws of release 0.2.0.

Salts, parameter names and record fields are hashed into keys, so renaming one changes no type and
fails no other test. Update a literal only together with the version that covers it.
"""

import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import vlbench

# The hash of a one-file plugin's source is part of its components' keys. Do not reformat this.
PLUGIN_SOURCE = """
import numpy as np
import vlbench

class Pixels(vlbench.Backbone):
    def prepare(self, image):
        return np.asarray(image.convert("L"), np.float32).ravel()[:8]

    def encode_images(self, images, tokens=False):
        return {"pooled": np.stack(images)}

class Recorder(vlbench.Adapter):
    def fit(self, episode):
        parts = {"train": episode.train, "val": episode.val}
        settings = {name: part.pooled[:, 0].astype(int).tolist() for name, part in parts.items()}
        settings["random"] = int(episode.rng("pinned").integers(1 << 30))
        weights = episode.train.targets.T @ episode.train.pooled
        return vlbench.LinearPredictor(weights, settings=settings)

@vlbench.hookimpl
def vlbench_backbones():
    yield vlbench.Spec("pixels", Pixels)

@vlbench.hookimpl
def vlbench_adapters():
    yield vlbench.Spec("recorder", Recorder, needs=("pooled", "validation"))
"""


@pytest.fixture
def options(tmp_path):
    """Write 60 images whose first pixel is their index, and return the options that read them."""
    lines = ["path,label,patient_id"]
    for index in range(60):
        pixels = np.random.RandomState(index).randint(0, 256, (16, 16)).astype(np.uint8)
        pixels[0, 0] = index
        # BMP is uncompressed, so the bytes do not depend on the zlib version.
        Image.fromarray(pixels).save(tmp_path / f"{index}.bmp")
        lines.append(f"{index}.bmp,{('edema', 'normal')[index // 2 % 2]},p{index // 2}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    (tmp_path / "pinned.py").write_text(PLUGIN_SOURCE)
    return {
        "dataset": tmp_path / "manifest.csv",
        "out": tmp_path / "out",
        "plugins": [tmp_path / "pinned.py"],
        "progress": False,
    }


def run_and_read_headers(options, adapter, shots, **overrides):
    """Run one seed, and return the JSON header of each result file, sorted by split key."""
    vlbench.run(backbones="pixels", adapters=adapter, shots=shots, seeds=1, **options, **overrides)
    headers = []
    for path in (options["out"] / "results").glob("pixels*.zip"):
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith(".json"))
            headers.append(json.loads(archive.read(name))["group"])
    return sorted(headers, key=lambda header: header["split"])


def test_split_method_and_feature_keys_are_pinned(options, cache):
    (header,) = run_and_read_headers(options, "prototype", 2)
    (feature_directory,) = (cache / "features").iterdir()
    assert header["split"] == "b1b49307c368b2242d436f2cc13fdd8fd16acfa7aa7b5c866963f4476d78d7fe"
    assert header["setting"] == "6585dac30c197dd3dc7c86c7f369e9d134bf53792e08ade1f8171849fc4e2653"
    assert (
        header["method"]["key"]
        == "687d1f8e9a3efc468862e0d9a8ddd012b0a788017490cee6c4a42060a6248e08"
    )
    assert (
        feature_directory.name == "bfb425e7dff724aff5690c90a2aec02d1c763d7fe8653f6a06ef3e2fef94aec3"
    )


def test_fold_keys_are_pinned(options):
    headers = run_and_read_headers(options, "prototype", 2, folds=3, split_seed=1)
    assert [header["split"][:16] for header in headers] == [
        "854fb5cf617fef41",
        "a6e1f7904dfb8c08",
        "cab2e730cbc501ee",
    ]
    assert headers[0]["method"]["key"][:16] == "8b3d8cc214ca62e5"


@pytest.mark.parametrize(
    ("shots", "train_indices", "validation_indices"),
    [(2, [36, 19, 48, 43], [17, 47, 45, 7]), ("25%", [49, 15, 16, 45, 10], [50, 51, 41])],
)
def test_episode_indices_are_pinned(options, shots, train_indices, validation_indices):
    (header,) = run_and_read_headers(options, "recorder", shots)
    (episode,) = header["episodes"]
    assert episode["settings"]["train"] == train_indices
    assert episode["settings"]["val"] == validation_indices
    assert episode["settings"]["random"] == 941945234


def test_classifier_folds_and_array_names_are_pinned(options):
    directory = vlbench.fit(backbone="pixels", adapter="prototype", **options)
    arrays = safetensors.numpy.load_file(directory / "classifier.safetensors")
    assert sorted(arrays) == [
        "familiarity/centres",
        "familiarity/limits",
        "familiarity/whitening",
        "held_out/logits",
        "held_out/positive",
        "predictor/bias",
        "predictor/weights",
        "scaling/bias",
        "scaling/scale",
        "standardiser/centre",
        "standardiser/limit",
        "standardiser/spread",
        "test_pattern/features",
    ]
    assert (
        "".join(map(str, arrays["held_out/positive"].argmax(axis=1)))
        == "100101011001001010101011110000111100111100100001100111010100"
    )
