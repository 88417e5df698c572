"""DataFrames, arrays and torch modules as datasets and backbones."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import vlbench
from tests import fakes
from vlbench import ConfigError, DatasetError, ModelError, ResultsError

COMMON_OPTIONS = {"plugins": [fakes.PLUGIN_PATH], "progress": False}


def get_scores(leaderboard):
    return [(row["auc"], row["brier"]) for row in leaderboard.rows]


def preprocess_image(image):
    """Return the features of the `pixels` backbone, as a tensor of shape (1, 6, 6)."""
    return torch.tensor(np.array(image.convert("L").resize((6, 6)))).float()[None] / 255


def test_dataframe_gives_the_results_of_its_csv_file(
    run_benchmark, scans, tmp_path, monkeypatch, cli
):
    expected_scores = get_scores(run_benchmark(out=tmp_path / "file"))
    monkeypatch.chdir(scans.parent)
    frame = pd.read_csv(scans)
    leaderboard = run_benchmark(dataset=frame.set_index("path"))
    assert get_scores(leaderboard) == expected_scores
    assert vlbench.inspect(frame, progress=False).total == vlbench.inspect(scans).total

    monkeypatch.chdir(tmp_path)
    assert '"local/inputs/' in (leaderboard.folder / "benchmark.toml").read_text()
    assert cli("errors", leaderboard.folder).code == 0
    dataset = {"name": frame.rename(columns={"label": "x"}), "label": "x", "images": scans.parent}
    assert get_scores(run_benchmark(dataset=dataset)) == expected_scores


def test_feature_array_gives_the_results_of_its_backbone(
    run_benchmark, scans, tmp_path, pop_events
):
    expected_scores = get_scores(run_benchmark(out=tmp_path / "model"))
    encoded = vlbench.encode(scans, "pixels", **COMMON_OPTIONS)
    assert get_scores(run_benchmark(backbones=encoded.features)) == expected_scores
    pop_events()
    for backbone in (encoded, (pd.Series(encoded.paths), torch.tensor(encoded.features))):
        assert get_scores(run_benchmark(backbones=backbone)) == expected_scores
    assert pop_events() == []

    with pytest.raises(ResultsError, match=r"features\.npz"):
        run_benchmark(backbones=encoded.features + 1)
    with pytest.raises(DatasetError, match=r"\(72, D\).*\(71, 36\)"):
        run_benchmark(backbones=encoded.features[1:])
    backbones = [encoded.features, vlbench.Spec("half", encoded.features[:, :18])]
    backbone_labels = {row["backbone"] for row in run_benchmark(backbones=backbones).rows}
    assert backbone_labels == {"precomputed:file=features.npz", "precomputed:file=half.npz"}


def test_torch_module_is_copied_and_keyed_by_content(run_benchmark, scans, pop_events, cli):
    torch.manual_seed(0)
    linear_layer = nn.Linear(36, 8)
    module = nn.Sequential(nn.Flatten(), nn.Dropout(), linear_layer).double()
    pixels = vlbench.encode(scans, "pixels", **COMMON_OPTIONS).features
    backbone = vlbench.TorchModule(module, preprocess_image)

    def assert_features_match_module():
        expected_features = linear_layer(torch.tensor(pixels).double()).detach()
        features = vlbench.encode(scans, backbone, **COMMON_OPTIONS).features
        np.testing.assert_allclose(features, expected_features, atol=1e-5)

    assert_features_match_module()
    output_directory = run_benchmark(backbones=(module, preprocess_image)).folder
    readme_lines = (output_directory / "README.md").read_text().splitlines()
    assert any("Python" in line and ": sequential." in line for line in readme_lines)
    assert module.training
    assert linear_layer.weight.requires_grad
    assert linear_layer.weight.dtype == torch.float64

    pop_events()
    run_benchmark(backbones=(module, lambda image: preprocess_image(image)))
    assert pop_events() == []
    with pytest.raises(ResultsError, match="backbone sequential"):
        run_benchmark(backbones=(module, lambda image: 1 - preprocess_image(image)))
    with pytest.raises(ModelError, match="random"):
        run_benchmark(backbones=(module, lambda image: preprocess_image(image) + torch.rand(1)))
    linear_layer.weight.data *= 2
    assert_features_match_module()

    rerun = cli("run", output_directory, "--out", output_directory, "--plugin", fakes.PLUGIN_PATH)
    assert rerun.code == 2
    assert "in-memory" in rerun.err


def test_modules_of_the_same_class_are_distinct_backbones(run_benchmark):
    backbones = [
        (nn.Sequential(nn.Flatten(), activation), preprocess_image)
        for activation in (nn.Tanh(), nn.Sigmoid())
    ]
    assert len({row["backbone"] for row in run_benchmark(backbones=backbones).rows}) == 2


def test_predict_requires_the_in_memory_backbone_of_fit(scans, tmp_path, monkeypatch):
    monkeypatch.chdir(scans.parent)
    frame = pd.read_csv(scans)
    backbone = vlbench.TorchModule(nn.Flatten(), preprocess_image)
    classifier_path = vlbench.fit(
        frame, tmp_path / "model", backbone=backbone, adapter="means", **COMMON_OPTIONS
    )
    with pytest.raises(ModelError, match="in-memory"):
        vlbench.predict(classifier_path, scans, **COMMON_OPTIONS)
    predictions = vlbench.predict(classifier_path, scans, backbone=backbone, **COMMON_OPTIONS)
    assert (predictions.to_frame().idxmax(axis=1).to_numpy() == frame.label).mean() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbones": nn.Flatten()}, "Flatten"),
        ({"dataset": pd.DataFrame({"path": ["a.png"]}), "data": "images"}, "data="),
        ({"backbones": np.zeros((72, 4)), "test_on": "digits"}, "one dataset, got 2"),
    ],
)
def test_run_rejects_incomplete_or_conflicting_objects(run_benchmark, options, message):
    with pytest.raises(ConfigError, match=message):
        run_benchmark(**options)


def test_fit_accepts_the_directory_of_a_dataframe_run(run_benchmark, scans, tmp_path, monkeypatch):
    monkeypatch.chdir(scans.parent)
    run_benchmark(dataset=pd.read_csv(scans))
    directory = vlbench.fit(tmp_path / "out", **COMMON_OPTIONS)
    assert directory == tmp_path / "out" / "local" / "classifier"


def test_module_without_text_encoder_runs_adapters_that_can_use_text(run_benchmark):
    leaderboard = run_benchmark(
        backbones=[(nn.Flatten(), preprocess_image)], adapters=None, shots=2
    )
    assert leaderboard.failures == {}
    assert {"auto", "linear-probe"} <= {row["adapter"] for row in leaderboard.rows}
