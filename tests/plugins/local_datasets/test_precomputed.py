"""The `precomputed` backbone."""

import csv
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from vlbench import DatasetError, Spec
from vlbench_local_datasets.precomputed import PrecomputedBackbone

PATHS = ["x\\a.png", "./b.png", "c.png"]
FEATURES = np.arange(6.0).reshape(3, 2)


@pytest.fixture
def create_backbone(tmp_path):
    """Return a function that saves arrays to `f.npz`, and returns a backbone for that file."""

    def save_and_open(save_arrays=np.savez, **arrays):
        save_arrays(tmp_path / "f.npz", **{"paths": PATHS, **arrays})
        return PrecomputedBackbone(tmp_path / "f.npz")

    return save_and_open


def test_look_up_matches_normalized_paths(create_backbone):
    features = create_backbone(features=FEATURES).look_up(["c.png", "x/a.png", "b.png"], "pooled")
    assert features.shape == (3, 2)
    assert features[:].dtype == np.float32
    assert features[np.array([1, 0])].tolist() == [[0, 1], [4, 5]]


def test_look_up_falls_back_to_unique_file_name(create_backbone):
    backbone = create_backbone(features=FEATURES)
    assert backbone.look_up(["batch1/c.png"], "pooled")[:].tolist() == [[4, 5]]
    with pytest.raises(DatasetError, match="2 images to 1 rows"):
        backbone.look_up(["train/c.png", "test/c.png"], "pooled")


@pytest.mark.parametrize(
    ("array_names", "expected_capabilities"),
    [
        (["features"], ("pooled",)),
        (["tokens"], ("tokens",)),
        (["tokens", "features"], ("pooled", "tokens")),
    ],
)
def test_describe_derives_capabilities_from_arrays(
    create_backbone, array_names, expected_capabilities
):
    backbone = create_backbone(**dict.fromkeys(array_names, FEATURES))
    assert backbone.describe(Spec("precomputed", backbone)).provides == expected_capabilities


@pytest.mark.parametrize("save_arrays", [np.savez, np.savez_compressed])
def test_look_up_memory_maps_tokens(create_backbone, save_arrays):
    tokens = np.zeros((400, 36, 1024), np.float32)
    tokens[:, 0, 0] = range(400)
    sample_names = list(map(str, range(400)))
    backbone = create_backbone(save_arrays, paths=sample_names, tokens=tokens)
    tracemalloc.start()
    batch = backbone.look_up(sample_names[::-1], "tokens")[:2]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch[:, 0, 0].tolist() == [399, 398]
    assert peak_bytes < tokens.nbytes / 3


@pytest.mark.parametrize(
    ("arrays", "error_pattern"),
    [
        ({"features": FEATURES[:2]}, "3 paths but 2 rows"),
        ({"features": FEATURES[:, 0]}, r"\(3,\).*\(images, width\)"),
        ({"features": FEATURES * [[1], [np.nan], [1]]}, r"NaN.*b\.png"),
        ({"features": FEATURES, "paths": ["b.png", "b.png", "c.png"]}, r"duplicate path b\.png"),
        ({"features": FEATURES, "paths": list("xyz")}, r"b\.png, c\.png"),
    ],
)
def test_look_up_rejects_invalid_arrays(create_backbone, arrays, error_pattern):
    with pytest.raises(DatasetError, match=error_pattern):
        create_backbone(**arrays).look_up(["b.png", "c.png"], "pooled")


def test_look_up_never_unpickles(create_backbone, tmp_path):
    marker_path = tmp_path / "unpickled"

    class UnpickleDetector:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    backbone = create_backbone(paths=np.array([UnpickleDetector()] * 3), features=FEATURES)
    with pytest.raises(DatasetError, match="dtype=str"):
        backbone.look_up(["a"], "pooled")
    assert not marker_path.exists()


def test_run_requires_neither_images_nor_model(create_backbone, cli, tmp_path):
    labels = np.arange(40) % 2
    sample_names = [f"{index}.png" for index in range(40)]
    features = np.eye(4)[labels] + np.random.default_rng(0).normal(0, 0.05, (40, 4))
    backbone = create_backbone(paths=sample_names[::-1], features=features[::-1])
    lines = [f"{name},{'ab'[label]}" for name, label in zip(sample_names, labels, strict=True)]
    (tmp_path / "m.csv").write_text("\n".join(["path,label", *lines]))
    result = cli(
        "run",
        f"--dataset={tmp_path / 'm.csv'}",
        f"--backbone=precomputed:file={backbone.file}",
        "--adapter=prototype",
        "--shots=2",
        "--seeds=1",
        f"--out={tmp_path / 'output'}",
    )
    assert result.code == 0, result.err
    (summary,) = csv.DictReader((tmp_path / "output/summary.csv").read_text().splitlines())
    assert float(summary["auc"]) == 1
