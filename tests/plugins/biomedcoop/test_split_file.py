"""Parsing of split files in CoOp's format."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlbench import DatasetError
from vlbench_biomedcoop.split_file import read_split_file


def parse_records(directory, train_records, encoding="utf-8", **extra_splits):
    """Write a split file with `train_records` into `directory`, and read it."""
    content = json.dumps({"train": train_records, "val": [], "test": []} | extra_splits)
    (directory / "split.json").write_text(content, encoding)
    return read_split_file(directory / "split.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_split_file_normalizes_windows_files(tmp_path, encoding):
    expected = parse_records(tmp_path, [["a/1.png", 10, "lung opacity"], ["b/2.png", 9, "normal"]])
    windows_records = [[r".\a\1.png", "10", "lung_opacity "], ["b//2.png", 9.0, "normal"]]
    assert parse_records(tmp_path, windows_records, encoding) == expected
    assert expected.class_names == ["normal", "lung opacity"]


@pytest.mark.parametrize(
    ("train_records", "extra_splits", "pattern"),
    [
        ([["../1.png", 0, "a"]], {}, r"'\.\./1\.png'"),
        ([["/1.png", 0, "a"]], {}, r"'/1\.png'"),
        ([[r"C:\1.png", 0, "a"]], {}, r"'C:\\\\1\.png'"),
        ([["1.png", 0, "a"], ["2.png", 0, "b"]], {}, "label 0 .*'a' and 'b'"),
        ([["1.png", 0, "a"], ["2.png", 1, "a"]], {}, "class 'a'"),
        ([["1.png", 0]], {}, r"\['train'\]\[0\]\[2\]"),
        ([["1.png", 0, "a"]], {"valid": []}, r"\['valid'\]"),
        ([], {}, "no images"),
    ],
)
def test_read_split_file_rejects_invalid_content(tmp_path, train_records, extra_splits, pattern):
    with pytest.raises(DatasetError, match=pattern):
        parse_records(tmp_path, train_records, **extra_splits)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", " ", "C:"]), max_size=6))
def test_accepted_paths_stay_inside_image_directory(tmp_path_factory, path_fragments):
    directory = tmp_path_factory.getbasetemp().resolve()
    try:
        (entry,) = parse_records(directory, [["".join(path_fragments), 0, "a"]]).entries
    except DatasetError:
        return
    assert (directory / entry.relative_path).resolve().is_relative_to(directory)
