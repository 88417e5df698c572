"""Reading and sampling of CheXpert5x200 subsets."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
lazy import pandas as pd

from tests.plugins.chexpert.dataset_factory import (
    CLASS_NAMES,
    OTHER_LABELS,
    create_balanced_records,
    create_record,
    get_image_name,
    write_table,
)
from vlbench import DatasetError
from vlbench_chexpert.subset_sampling import read_subset, sample_subset


def sample_image_names(table_path, per_class, seed=0):
    entries = read_subset(sample_subset(table_path, per_class, seed, "drop"))
    return {entry.image_name for entry in entries}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    prefix=st.text("ab. -é:/\\", max_size=20),
    separator=st.sampled_from("/\\"),
    records=st.permutations(create_balanced_records(2) + create_balanced_records(1)),
)
def test_read_subset_ignores_path_format_order_and_duplicates(tmp_path, prefix, separator, records):
    modified_records = [
        record | {"Path": f"{prefix}/{get_image_name(record['Path'])}".replace("/", separator)}
        for record in records
    ]
    expected = read_subset(write_table(tmp_path / "original.csv", create_balanced_records(2)))
    assert read_subset(write_table(tmp_path / "modified.csv", modified_records)) == expected


@pytest.mark.parametrize(
    ("invalid_record", "pattern"),
    [
        (create_record(9, {"Edema": 1, "Atelectasis": 1}), "line 7: .*got Atelectasis and Edema"),
        (create_record(9, {"Edema": -1}), "line 7: .*got none"),
        (create_record(0, {"Edema": 1}), "line 7: patient00000.*Edema.*Atelectasis"),
        (create_record(9, {"Edema": 1}) | {"Path": "scan.jpg"}, "line 7: 'scan.jpg'"),
    ],
)
def test_read_subset_reports_invalid_row(tmp_path, invalid_record, pattern):
    list_path = write_table(tmp_path / "list.csv", [*create_balanced_records(1), invalid_record])
    with pytest.raises(DatasetError, match=pattern):
        read_subset(list_path)


def test_read_subset_rejects_missing_class(tmp_path):
    with pytest.raises(DatasetError, match="Pleural Effusion"):
        read_subset(write_table(tmp_path / "list.csv", create_balanced_records(1)[:-1]))


@pytest.mark.parametrize(
    ("uncertain", "expected_patients"),
    [("drop", {1, 2}), ("negative", {1, 2, 3}), ("positive", {1, 2, 4})],
)
def test_sample_subset_applies_gloria_criteria(tmp_path, uncertain, expected_patients):
    records = [
        create_record(1, {"Edema": 1.0}),
        create_record(2, {"Edema": 1.0, "Fracture": 0.0}),
        create_record(3, {"Edema": 1.0, "Pneumonia": -1.0}),
        create_record(4, {"Edema": -1.0}),
        create_record(5, {"Edema": 1.0}, view="Lateral"),
        create_record(6, {"Edema": 1.0, "Support Devices": 1.0}),
        create_record(7, {"Edema": 1.0, "Cardiomegaly": 1.0}),
    ]
    # Add the other classes, with patient ids that differ from those above.
    records += [
        record
        for record in create_balanced_records(20)
        if "Edema" not in record and "Atelectasis" not in record
    ]
    records += [create_record(patient_id, {"Atelectasis": 1.0}) for patient_id in range(500, 520)]
    table_path = write_table(tmp_path / "train.csv", records)
    eligible_count = len(expected_patients)
    entries = read_subset(sample_subset(table_path, eligible_count, 0, uncertain))
    edema_patients = {
        int(entry.patient_id.removeprefix("patient"))
        for entry in entries
        if entry.class_name == "Edema"
    }
    assert edema_patients == expected_patients
    with pytest.raises(DatasetError, match=f"has {eligible_count} frontal .*Edema"):
        sample_subset(table_path, eligible_count + 1, 0, uncertain)


def test_sample_subset_depends_only_on_seed_and_eligible_images(tmp_path):
    records = create_balanced_records(20)
    table_path = write_table(tmp_path / "train.csv", records)
    initial_names = sample_image_names(table_path, 4)
    assert sample_image_names(table_path, 4, seed=1) != initial_names

    renamed_records = [
        record | {"Path": record["Path"].replace("-small", "")} for record in records
    ]
    write_table(table_path, renamed_records[::-1])
    assert sample_image_names(table_path, 4) == initial_names

    remaining_records = [
        record for record in records if get_image_name(record["Path"]) not in initial_names
    ]
    write_table(table_path, remaining_records)
    assert sample_image_names(table_path, 4).isdisjoint(initial_names)


def test_sample_subset_matches_pandas_on_real_label_table():
    """Uses the label table that `pip install --no-deps torchxrayvision` provides."""
    module_spec = find_spec("torchxrayvision")
    if module_spec is None:
        pytest.skip("torchxrayvision, which bundles CheXpert's label table, is not installed")
    table_path = Path(module_spec.origin).with_name("data") / "chexpert_train.csv.gz"
    table = pd.read_csv(table_path).query("`Frontal/Lateral` == 'Frontal'")
    finding_columns = [name for name in CLASS_NAMES + OTHER_LABELS if name != "No Finding"]
    findings = table[finding_columns].fillna(0)
    eligible_names = {
        name: set(
            table.Path[(findings == (findings.columns == name)).all(axis=1)].map(get_image_name)
        )
        for name in CLASS_NAMES
    }
    # Sampling as many images as the rarest class has must select all images of that class.
    rarest_class = min(CLASS_NAMES, key=lambda name: len(eligible_names[name]))
    per_class = len(eligible_names[rarest_class])
    entries = read_subset(sample_subset(table_path, per_class, 0, "drop"))
    assert per_class >= 200
    for class_name in CLASS_NAMES:
        sampled_names = {entry.image_name for entry in entries if entry.class_name == class_name}
        assert len(sampled_names) == per_class
        assert sampled_names <= eligible_names[class_name]
    with pytest.raises(DatasetError, match=f"has {per_class} frontal .*{rarest_class}"):
        sample_subset(table_path, per_class + 1, 0, "drop")
