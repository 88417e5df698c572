"""End-to-end runs of the bundled CheXpert5x200 benchmarks, with a fake backbone."""

import zlib

import numpy as np
import pytest

import vlbench
from tests.plugins.chexpert.dataset_factory import (
    create_balanced_records,
    write_dataset,
    write_images,
    write_table,
)
from vlbench.results.store import ResultStore

SHAP_SELECTORS = ["shap", "shap:k=12", "shap:shots=16", "shap:k=12,shots=16"]
RANDOM_SELECTORS = ["random", *(f"random:k={k}" for k in (1, 2, 4, 8, 15))]


class FakeDualEncoder(vlbench.Backbone):
    def encode_images(self, images, tokens=False):
        return {"pooled": np.stack([np.asarray(image, float)[0, :8] for image in images])}

    def encode_texts(self, texts):
        seeds = [zlib.crc32(text.encode()) for text in texts]
        return np.stack([np.random.default_rng(seed).random(8) for seed in seeds])


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("chexpert"), create_balanced_records(200))


def run_zero_shot(data_root, output_directory, dataset, adapter="zero-shot"):
    return vlbench.run(
        "chexpert5x200",
        dataset=dataset,
        data=data_root,
        backbones=FakeDualEncoder(),
        adapters=adapter,
        out=output_directory,
        progress=False,
    )


@pytest.mark.parametrize(
    ("benchmark_name", "expected_selectors", "published_score"),
    [
        ("chexpert5x200", ["random", "shap"], "0.61163"),
        ("chexpert5x200-prompts", RANDOM_SELECTORS, "0.8726"),
        ("chexpert5x200-shap", ["random", *SHAP_SELECTORS], "0.64988"),
    ],
)
def test_benchmark_runs_selectors_and_reports_published_scores(
    data_root, tmp_path, benchmark_name, expected_selectors, published_score
):
    leaderboard = vlbench.run(
        benchmark_name,
        data=data_root,
        backbones=FakeDualEncoder(),
        adapters="cross-modal:steps=100",
        shots=1,
        seeds=1,
        out=tmp_path,
        progress=False,
    )
    assert not leaderboard.failures
    assert sorted(row["selector"] for row in leaderboard.rows) == sorted(expected_selectors)
    assert published_score in (tmp_path / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("split_level", ["patient", "image"])
def test_split_has_200_training_and_800_test_images(data_root, tmp_path, split_level):
    run_zero_shot(data_root, tmp_path, f"chexpert5x200:split={split_level}")
    (split_record,) = ResultStore(tmp_path / "results").read_all().splits.values()
    assert split_record.sizes == {"train": 200, "val": 0, "test": 800}
    assert np.bincount(np.ravel(split_record.labels)).tolist() == [160] * 5
    # Every patient has two images, so the test set has 400 patients only if none is in both splits.
    assert (len(set(split_record.groups)) == 400) == (split_level == "patient")
    assert split_record.name.endswith("split by image") == (split_level == "image")


def test_different_subsets_are_not_ranked_together(data_root, tmp_path):
    def run_on_subset(records, adapter):
        dataset = f"chexpert5x200:list={write_table(tmp_path / 'list.csv', records)}"
        leaderboard = run_zero_shot(data_root, tmp_path / "out", dataset, adapter)
        return {row["adapter"] for row in leaderboard.rows}

    records = create_balanced_records(10)
    max_ensemble = "zero-shot:ensemble=max"
    assert run_on_subset(records, "zero-shot") == {"zero-shot"}
    assert run_on_subset(records[::-1], max_ensemble) == {"zero-shot", max_ensemble}
    with pytest.raises(vlbench.VlbenchError, match="images, labels"):
        run_on_subset(records[1:], max_ensemble)


def test_chexpert_prompts_apply_to_other_datasets(tmp_path):
    for finding in ("Edema", "Effusion"):
        filenames = [f"{finding}{index}.png" for index in range(4)]
        write_images(tmp_path / "scans" / finding, filenames)
    pool_sizes = []

    class RecordingDualEncoder(FakeDualEncoder):
        def encode_texts(self, texts):
            pool_sizes.append(len(texts))
            return super().encode_texts(texts)

    vlbench.run(
        dataset=tmp_path / "scans",
        backbones=RecordingDualEncoder(),
        adapters="zero-shot",
        prompts="chexpert",
        out=tmp_path / "out",
        progress=False,
    )
    assert sorted(pool_sizes) == [18, 54]
