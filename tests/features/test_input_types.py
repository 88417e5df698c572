"""The table of input types, and the unlabeled images that adapters receive."""

from typing import get_args

import numpy as np

import vlbench
from tests import fakes
from vlbench import Spec
from vlbench.components.spec import InputType
from vlbench.features import input_provider
from vlbench.features.input_types import INPUT_TYPES
from vlbench.results.store import ResultStore


def test_input_types_table_covers_every_input_type():
    assert set(INPUT_TYPES) == set(get_args(InputType.__value__))


def run_with_unlabeled_spy(records, manifest_path):
    """Run on `records`, and return the adapter's unlabeled features and its method record."""
    unlabeled_inputs = []
    output_directory = manifest_path.with_suffix("")

    class SpyAdapter(fakes.ClassMeanAdapter):
        def fit(self, episode):
            unlabeled_inputs.append(episode.unlabelled)
            return super().fit(episode)

    vlbench.run(
        dataset=fakes.write_rows(manifest_path, records),
        backbones="pixels",
        adapters=Spec("spy", SpyAdapter(), needs=("pooled", "unlabelled")),
        shots=1,
        seeds=2,
        out=output_directory,
        plugins=[fakes.PLUGIN_PATH],
    )
    assert unlabeled_inputs[0] is unlabeled_inputs[1]
    assert not hasattr(unlabeled_inputs[0], "targets")
    results = ResultStore(output_directory / "results").read_all().results
    methods = (result.header.method for result in results)
    return unlabeled_inputs[0].pooled, next(method for method in methods if not method.baseline)


def test_unlabeled_images_are_sampled_from_the_training_set_by_content(tmp_path, monkeypatch):
    records = fakes.read_rows(fakes.write_scans(tmp_path))
    for index, record in enumerate(records):
        record["split"] = ("train", "train", "val", "test")[index // 2 % 4]
    manifest_path = tmp_path / "original.csv"
    unlabeled_features, method = run_with_unlabeled_spy(records, manifest_path)
    features = vlbench.encode(manifest_path, "pixels", plugins=[fakes.PLUGIN_PATH]).features
    train_features = features[[record["split"] == "train" for record in records]]
    assert sorted(unlabeled_features.tolist()) == sorted(train_features.tolist())
    assert method.inputs == ("image", "unlabelled")

    # The subset must depend on neither the labels nor the order of the records.
    monkeypatch.setattr(input_provider, "MAX_UNLABELED_COUNT", 10)
    label_permutation = dict(zip(fakes.CLASSES, np.roll(fakes.CLASSES, 1), strict=True))
    permuted_records = [
        record | {"label": label_permutation[record["label"]]} for record in reversed(records)
    ]
    subset_features, subset_method = run_with_unlabeled_spy(
        permuted_records, tmp_path / "permuted.csv"
    )
    np.testing.assert_array_equal(subset_features, unlabeled_features[:10])
    assert subset_method.input_keys["unlabelled"] != method.input_keys["unlabelled"]
