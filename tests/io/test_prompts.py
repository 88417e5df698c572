"""Reading of prompt files, and construction of prompt pools."""

import json

import pytest

from vlbench import DatasetError
from vlbench.io.prompts import build_pools_from_class_names, build_pools_from_mapping, read_prompts

CLASS_NAMES = ["normal", "viral_pneumonia"]


def read_positive_pool(path):
    return build_pools_from_mapping(read_prompts(path), CLASS_NAMES, str(path)).positive


def test_read_prompts_tolerates_case_whitespace_and_encoding_variants(tmp_path):
    path = tmp_path / "prompts.json"
    prompts = {
        "Viral Pneumonia ": [" hazy ", "", "hazy"],
        "NORMAL": "no\u00a0e\u0301dema",
        "unused": [],
    }
    path.write_text(json.dumps(prompts, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert read_positive_pool(path) == (("no \u00e9dema",), ("hazy", "hazy"))


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        (b'{"normal": ["a"], "viral_pnemonia": ["b"]}', "'viral_pneumonia'.*'viral_pnemonia'"),
        (b'{"normal": ["a"], "normal": ["b"]}', "duplicate key 'normal'"),
        (b'{"Normal": ["a"], "NORMAL": ["b"]}', "'Normal' and 'NORMAL'"),
        (b'{"normal": [1]}', r"'normal'.*\[1\]"),
        (b'{"normal": [" "]}', "'normal'.*non-empty"),
        (b'{"normal": ["a"],}', "JSON.*line 1"),
        (b'["a"]', "type list"),
        ('{"normal": ["a"]}'.encode("utf-16"), "UTF-8"),
    ],
)
def test_read_prompts_rejects_invalid_file(tmp_path, content, error_pattern):
    path = tmp_path / "prompts.json"
    path.write_bytes(content)
    with pytest.raises(DatasetError, match=error_pattern):
        read_positive_pool(path)


def test_pools_from_class_names_apply_templates():
    assert "an image of viral pneumonia" in build_pools_from_class_names(CLASS_NAMES).positive[1]


@pytest.mark.parametrize(
    ("class_name", "expected_prompt"),
    [
        ("ER+", "er positive"),
        ("ER-/PR+ tumour", "er negative/pr positive tumour"),
        ("COVID-19", "covid-19"),
        ("non-small_cell", "non-small cell"),
        ("pre- and post-operative", "pre- and post-operative"),
        ("mass - benign", "mass - benign"),
    ],
)
def test_pools_from_class_names_convert_signs_to_words(class_name, expected_prompt):
    assert build_pools_from_class_names([class_name]).positive[0][0] == expected_prompt
