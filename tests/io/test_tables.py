"""Table reading, finding columns, missing values and path matching."""

import csv
import gzip
import io
import tempfile
from pathlib import Path

import hypothesis
import openpyxl
import pyarrow as pa
import pytest
from hypothesis import strategies as st
from pyarrow import parquet

from vlbench import DatasetError, PathSuffixIndex, Sample, is_missing, read_table
from vlbench.io.tables import readers
from vlbench.io.tables.external_predictions import SampleNameResolver

EXPECTED_CELLS = {"path": ["a.png", "b.png"], "label": ["Œdème, mild", "normal"], "id": ["7", ""]}


@pytest.fixture
def parse_table(tmp_path):
    """Return a function that writes text or bytes to a file, and reads it with `read_table`."""

    def write_and_read(content, file_name="t.csv"):
        path = tmp_path / file_name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, expect=["path"])

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        'path,label,id\na.png,"Œdème, mild",7\nb.png,normal,',
        "\ufeffpath;label;id\r\na.png;Œdème, mild;7\r\nb.png;normal;\r\n",
        "path\tlabel\tid\ra.png\tŒdème, mild\t7\rb.png\tnormal\r",
        "sep=;\nStudy, 4\n\n path ; label;id;;\n;;\na.png\xa0;Œdème, mild; 7;;\nb.png;normal",
        'path, label, id\na.png, "Œde\u0300me, mild", 7\npath,label,id\nb.png, normal,\n,,\n',
    ],
)
def test_read_table_accepts_csv_dialects(parse_table, text):
    assert parse_table(text).cells == EXPECTED_CELLS
    assert parse_table(gzip.compress(text.encode()), "t.csv.gz").cells == EXPECTED_CELLS


@hypothesis.given(
    st.lists(st.lists(st.text("ab é,;|\t\"'\n"), min_size=2, max_size=2), max_size=5),
    st.sampled_from(",;\t"),
)
def test_read_table_round_trips_csv_writer_output(records, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([["path", "note"], *records])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "t.csv")
        path.write_bytes(buffer.getvalue().encode())
        table = read_table(path, expect=["path"])
    stripped_records = [tuple(cell.strip() for cell in record) for record in records]
    expected_records = list(filter(any, stripped_records))
    assert list(zip(table["path"], table["note"], strict=True)) == expected_records


def test_read_table_records_file_line_numbers(parse_table):
    assert parse_table('Title\npath,report\na,"two\nlines"\n\nb,x\n').lines == [3, 6]


def test_read_table_selects_worksheet_by_header(tmp_path):
    path = tmp_path / "t.xlsx"
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes", "about the study"])
    worksheet = workbook.create_sheet("rows")
    header = list(EXPECTED_CELLS)
    for cells in (["Study"], [], header, ["a.png", "Œdème, mild", 7.0], ["b.png", "normal"]):
        worksheet.append([None, *cells])
    workbook.save(path)
    table = read_table(path, expect=["path"])
    assert table.cells == EXPECTED_CELLS
    assert table.lines == [4, 5]

    workbook.copy_worksheet(worksheet).title = "more"
    workbook.save(path)
    with pytest.raises(DatasetError, match="rows, more"):
        read_table(path, expect=["path"])


def test_read_table_converts_parquet_numbers_nulls_and_lists(tmp_path):
    columns = {**EXPECTED_CELLS, "id": [7.0, float("nan")], "findings": [["a", "b"], None]}
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert read_table(tmp_path / "t.parquet").cells == {**EXPECTED_CELLS, "findings": ["a|b", ""]}


@pytest.mark.parametrize(
    ("content", "error_pattern"),
    [
        ("", "empty"),
        ("a.png,cat\nb.png,dog", r"header.*a\.png, cat"),
        ("path,label\na.png,edema, mild", "line 2.*expected 2, got 3"),
        ('path,label\na.png,"cat\nb.png,dog\n', "line 2.*quot"),
        ("path,label,label\na,b,c", "'label' and 'label'"),
        ("path,label\na,é".encode("cp1252"), "UTF-8"),
        ("path,label\na,b".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_read_table_rejects_malformed_text(parse_table, content, error_pattern):
    with pytest.raises(DatasetError, match=error_pattern):
        parse_table(content)


@pytest.mark.parametrize("file_name", ["t.xlsx", "t.parquet", "t.xls", "t.csv.gz"])
def test_read_table_rejects_content_that_contradicts_suffix(parse_table, file_name):
    with pytest.raises(DatasetError, match=f"Cannot read .*{file_name}"):
        parse_table("path\na", file_name)


def test_size_limits_ignore_separators_inside_quoted_cells(parse_table, monkeypatch):
    monkeypatch.setattr(readers, "MAX_ROWS", 40)
    monkeypatch.setattr(readers, "MAX_CELLS", 100)
    text = "path;report\n" + 'a;"1;2\n3"\n' * 40
    assert parse_table(text)["report"] == ["1;2\n3"] * 40
    with pytest.raises(DatasetError, match="40 rows, 100 cells"):
        parse_table(f"{text}b;\n")


def test_workbook_reader_repeats_merged_cells(tmp_path):
    workbook = openpyxl.Workbook()
    records = [["a.png", "p1", "edema"], ["b.png"], ["c.png", "p2"], ["d.png", None, "mass"]]
    for cells in [["path", "patient", "findings"], [], *records]:
        workbook.active.append(cells)
    for cell_range in ("A1:A2", "B1:B2", "C1:C2", "B3:B4", "C3:C4", "B5:B6"):
        workbook.active.merge_cells(cell_range)
    workbook.save(tmp_path / "merged.xlsx")
    with readers.open_table_sources(tmp_path / "merged.xlsx") as (source,):
        assert [cells for _, cells in source.iter_rows()][1:] == [
            ["a.png", "p1", "edema"],
            ["b.png", "p1", "edema"],
            ["c.png", "p2"],
            ["d.png", "p2", "mass"],
        ]


def test_find_ignores_case_and_spacing(parse_table):
    table = parse_table("Path,Patient ID\na,1")
    assert table.find("subject", "patient_id") == "Patient ID"
    assert table.find("label") is None
    with pytest.raises(DatasetError, match=r"'patient'.*'Patient ID'"):
        table.require("patient")


def test_findings_apply_blank_and_uncertain_policies(parse_table):
    table = parse_table("path;A;B;age\na;1,0;NA;30\nb;-1.0;yes;41\nc;0;FALSE;1")
    columns = table.finding_columns()
    assert columns == ["A", "B"]
    assert table.doubts(columns) == {"blank": 1, "uncertain": 1}
    expected_findings = [("A",), ("A", "B"), ()]
    assert table.findings(columns, blank="negative", uncertain="positive") == expected_findings
    assert table.findings(columns, blank="drop", uncertain="negative") == [None, ("B",), ()]
    with pytest.raises(DatasetError, match=r"(?s)line 3, A: '-1.0'.*uncertain=negative"):
        table.findings(columns, blank="negative")


def test_findings_report_mistyped_cell(parse_table):
    table = parse_table("path,A\na,1\nb,O\nc,0")
    with pytest.raises(DatasetError, match="line 3, A: 'O'"):
        table.findings(table.finding_columns())


@pytest.mark.parametrize("cell", ["", " NA ", "n/a", "#N/A", "<NA>", "NaN", "NULL"])
def test_is_missing_accepts_standard_markers(cell):
    assert is_missing(cell)


def test_is_missing_accepts_extra_values_only_on_request():
    assert not is_missing("None")
    assert is_missing("None", extra_values={"none"})


def test_path_suffix_index_matches_complete_components():
    index = PathSuffixIndex()
    for path in ("train/1.png", "test/1.png", "1.png"):
        index.add_path(path.split("/"), path)
    assert list(index.find_exact(["1.png"])) == ["1.png"]
    assert list(index.find_by_suffix(["1.png"])) == ["train/1.png", "test/1.png", "1.png"]
    assert not index.find_by_suffix(["rain", "1.png"])
    assert list(index.find_longest_suffix(["home", "test", "1.png"])) == ["test/1.png"]
    assert list(index.find_longest_suffix(["home", "val", "1.png"])) == ["1.png"]
    assert not index.find_longest_suffix(["home", "val", "1.png"], min_part_count=2)


@pytest.mark.parametrize(
    ("path", "expected_names"),
    [
        ("a/1.png", {"a/1.png"}),
        ("1.png", {"a/1.png", "b/a/1.png"}),
        ("data/a/1.png", {"a/1.png"}),
        ("C:\\old\\b\\a\\1.png", {"b/a/1.png"}),
        ("c/1.png", set()),
    ],
)
def test_sample_name_resolver_prefers_exact_then_suffix_matches(path, expected_names):
    samples = [Sample(name, (), Path("/data", name)) for name in ("a/1.png", "b/a/1.png")]
    assert SampleNameResolver(samples).resolve_path(path) == expected_names
