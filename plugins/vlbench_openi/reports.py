"""Parsers for OpenI reports: the official XML files, Kaggle's table and BERTHop's table."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from vlbench import DatasetError, Table, read_table

from .labels import MESH_HEADINGS, extract_findings


@dataclass(frozen=True)
class RadiologyReport:
    """The text and the positive findings of one OpenI report."""

    number: int
    text: str
    findings: tuple[str, ...]
    split: str | None = None
    """Set only by BERTHop's table, which has no MeSH terms and therefore no Hernia labels."""


def read_xml_report(path: Path) -> RadiologyReport:
    """Parse the official XML report at `path`, whose file stem is the report number.

    Raises:
        DatasetError: If the file cannot be parsed, or contains no MeSH terms.
    """
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError, LookupError, ValueError) as error:
        raise DatasetError(
            f"Cannot parse the XML report {path}: {error}. Extract the report archive again."
        ) from error
    mesh_terms = [element.text or "" for element in root.iterfind("MeSH/major")]
    if not mesh_terms:
        raise DatasetError(
            f"The XML report {path} has no MeSH terms: expected at least one MeSH/major element. "
            "Extract the report archive again."
        )
    sections = {element.get("Label"): element.text or "" for element in root.iter("AbstractText")}
    text = _join_sections(sections.get("FINDINGS", ""), sections.get("IMPRESSION", ""))
    return RadiologyReport(int(path.stem), text, extract_findings(mesh_terms))


def read_csv_reports(path: Path) -> list[RadiologyReport]:
    """Parse Kaggle's `indiana_reports.csv` or BERTHop's `openIdf.csv` at `path`.

    Raises:
        DatasetError: If a column is missing, or a report number or label is invalid.
    """
    table = read_table(path, expect=("MeSH", "TXT"))
    return _parse_kaggle_table(table) if table.find("MeSH") else _parse_berthop_table(table)


def _parse_kaggle_table(table: Table) -> list[RadiologyReport]:
    return [
        RadiologyReport(
            number, _join_sections(findings, impression), extract_findings(mesh_terms.split(";"))
        )
        for number, findings, impression, mesh_terms in zip(
            _parse_report_numbers(table, "uid"),
            table["findings"],
            table["impression"],
            table["MeSH"],
            strict=True,
        )
    ]


def _parse_berthop_table(table: Table) -> list[RadiologyReport]:
    labels = table.findings(list(MESH_HEADINGS), blank="drop", uncertain="drop")
    if None in labels:
        raise DatasetError(
            f"{table.path}, line {table.lines[labels.index(None)]}: a label is empty or -1, "
            "expected 0 or 1. Correct the label, or use the official reports."
        )
    return [
        RadiologyReport(number, _join_sections(text), findings or (), split_name.casefold())
        for number, text, findings, split_name in zip(
            _parse_report_numbers(table, "id"), table["TXT"], labels, table["split"], strict=True
        )
    ]


def _join_sections(*sections: str) -> str:
    """Concatenate `sections`, collapsing each run of whitespace to one space."""
    return " ".join(" ".join(sections).split())


def _parse_report_numbers(table: Table, column_name: str) -> list[int]:
    cells = [cell.removesuffix(".0") for cell in table[column_name]]
    for line_number, cell in zip(table.lines, cells, strict=True):
        if not cell.isdecimal():
            raise DatasetError(
                f"{table.path}, line {line_number}: column '{column_name}' must contain an integer "
                f"report number, got '{cell}'."
            )
    return [int(cell) for cell in cells]
