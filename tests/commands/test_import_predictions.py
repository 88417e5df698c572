"""`vlbench import`: scoring predictions that were computed outside vlbench."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import vlbench
from tests import fakes
from tests.commands.helpers import add_label_noise, read_split_table
from vlbench import ConfigError, DatasetError, OutputError
from vlbench.io.tables.external_predictions import SampleNameResolver

CLASS_NAMES = list(fakes.CLASSES)
METHOD_NAME = "resnet"


@pytest.fixture
def predictions(scans):
    """A table of simulated probabilities for all images, including the training set."""
    manifest = pd.read_csv(scans)
    targets = manifest.label.to_numpy()[:, None] == np.array(CLASS_NAMES)
    logits = np.random.default_rng(0).normal(size=targets.shape) + targets
    manifest[CLASS_NAMES] = vlbench.to_probabilities(logits)
    return manifest[["path", "label", *CLASS_NAMES]]


def import_table(output_directory, table, name=METHOD_NAME, **options):
    """Import `table` as the method `name`, and return that method's summary rows."""
    csv_path = output_directory.parent / "external_predictions.csv"
    table.to_csv(csv_path, index=False)
    leaderboard = vlbench.import_predictions(
        output_directory, csv_path, name=name, progress=False, **options
    )
    return [row for row in leaderboard.rows if row["adapter"] == name]


def reverse_class_columns(table):
    return table.assign(edema=table.normal, normal=table.edema)


def test_import_matches_sklearn_auc(run_benchmark, predictions):
    output_directory = run_benchmark().folder
    shuffled_table = predictions.rename(columns=str.upper).sample(frac=1, random_state=0)
    windows_paths = "C:\\study\\" + shuffled_table.PATH.str.replace("/", "\\")
    (row,) = import_table(output_directory, shuffled_table.assign(PATH=windows_paths))

    test_predictions = predictions[read_split_table(output_directory).side == "test"]
    expected_auc = roc_auc_score(
        test_predictions.label, test_predictions[CLASS_NAMES], multi_class="ovr"
    )
    assert row["auc"] == pytest.approx(expected_auc, abs=1e-6)
    assert row["shots"] == 2
    assert row["marks"] == "imported"
    assert import_table(output_directory, test_predictions) == [row]


def test_imported_method_stays_ranked_after_later_run(run_benchmark, predictions):
    output_directory = run_benchmark().folder
    (imported_row,) = import_table(output_directory, predictions)
    rows = run_benchmark(backbones="centred").rows
    ranked_aucs = [row["auc"] for row in rows if row["adapter"] == METHOD_NAME and row["rank"]]
    assert ranked_aucs == [imported_row["auc"]]
    vlbench.leaderboard(output_directory, check=True)


def test_import_requires_replace_for_changed_predictions(run_benchmark, predictions):
    output_directory = run_benchmark().folder
    (original_row,) = import_table(output_directory, predictions)
    changed_predictions = reverse_class_columns(predictions)
    with pytest.raises(OutputError, match=f"'{METHOD_NAME}'.*--replace"):
        import_table(output_directory, changed_predictions)
    (new_row,) = import_table(output_directory, changed_predictions, replace=True, shots=1)
    assert new_row["auc"] < original_row["auc"]
    assert new_row["shots"] == 1
    assert len(list((output_directory / "local/replaced").iterdir())) == 1


def test_training_protocol_is_not_attributed_to_imported_method(run_benchmark, predictions):
    output_directory = run_benchmark().folder
    import_table(output_directory, predictions)
    vlbench.leaderboard(output_directory, formats=["paper"])
    methods_section = (output_directory / "paper/methods.txt").read_text(encoding="utf-8")
    assert "The adapter was means." in methods_section
    assert f"{METHOD_NAME} were computed outside vlbench" in methods_section
    notes = vlbench.compare(output_directory, METHOD_NAME, "means").notes
    assert any("label count" in note and METHOD_NAME in note for note in notes)


@pytest.mark.parametrize(("name", "replace"), [("pixels", False), ("means", True)])
def test_import_rejects_component_name(run_benchmark, predictions, name, replace):
    output_directory = run_benchmark().folder
    with pytest.raises(ConfigError, match=f"'{name}'.*--name"):
        import_table(output_directory, predictions, name=name, replace=replace)


def test_import_rejects_shots_missing_from_table(run_benchmark, predictions):
    output_directory = run_benchmark().folder
    with pytest.raises(DatasetError, match="shots=1"):
        import_table(output_directory, predictions.assign(shots=2), shots=1)


def test_exported_predictions_import_with_equal_scores(run_benchmark, scans, external_scans):
    add_label_noise(scans)
    leaderboard = run_benchmark(test_on=external_scans)
    exported_table = vlbench.find_errors(leaderboard.folder, progress=False).to_frame()
    imported_rows = import_table(leaderboard.folder, exported_table)
    for column in ("test_set", "shots", "seeds", "auc", "accuracy"):
        expected = [row[column] for row in leaderboard.rows]
        assert [row[column] for row in imported_rows] == pytest.approx(expected, abs=1e-5)


def test_import_accepts_one_column_for_binary_task(run_benchmark, scans, predictions):
    scans.write_text(scans.read_text().replace(",effusion,", ",normal,"))
    (row,) = import_table(run_benchmark(folds=2).folder, predictions[["path", "edema"]])
    expected_accuracy = ((predictions.edema > 0.5) == (predictions.label == "edema")).mean()
    assert row["accuracy"] == pytest.approx(expected_accuracy, abs=1e-6)


def test_import_rejects_invalid_table_and_stores_nothing(run_benchmark, predictions):
    output_directory = run_benchmark(folds=2).folder
    result_paths = sorted((output_directory / "results").iterdir())
    conflicting_table = pd.concat([predictions, reverse_class_columns(predictions)])
    for table, error_pattern in [
        (predictions[1:], r"1 of the 72 test images of scans:\n  edema/scan0\.png"),
        (predictions[:0], "72 of the 72"),
        (predictions.assign(edema=-2.5), r"line 2, edema: '-2\.5'"),
        (predictions.assign(edema=np.nan), "line 2, edema: ''"),
        (predictions.assign(edema=1), "sum to 1"),
        (predictions.drop(columns="normal"), "no column.*classes normal"),
        (conflicting_table, r"line 74.*edema/scan0\.png.*line 2\b"),
        (predictions.assign(shots=16), "line 2: .*shots=16"),
    ]:
        with pytest.raises(DatasetError, match=error_pattern):
            import_table(output_directory, table)
    assert sorted((output_directory / "results").iterdir()) == result_paths


def test_resolve_path_matches_every_sample_with_file_name():
    samples = [vlbench.Sample(name, ()) for name in ("a/1.png", "b/1.png", "b/2.png")]
    resolver = SampleNameResolver(samples)
    assert resolver.resolve_path("2.png") == {"b/2.png"}
    assert resolver.resolve_path("1.png") == {"a/1.png", "b/1.png"}
    assert not resolver.resolve_path("c/2.png")


@pytest.mark.parametrize("in_table", [False, True])
def test_import_accepts_zero_shots_without_a_zero_shot_method(run_benchmark, predictions, in_table):
    output_directory = run_benchmark().folder
    if in_table:
        (row,) = import_table(output_directory, predictions.assign(shots=0))
    else:
        (row,) = import_table(output_directory, predictions, shots=0)
    assert row["shots"] == 0
    assert row["auc"] > 0.6
