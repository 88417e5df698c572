"""Export the tables of a document as JSON and as a long-format CSV."""

import json
from collections.abc import Iterator, Sequence

from vlbench.report.document import GENERATED_FILE_MARKER, Document, Number, TableCell
from vlbench.report.formats.summary_csv import CsvValue, SummaryRow, format_csv, round_or_none

_NUMBER_FIELDS = ("value", "low", "high", "sd", "bold")
CELL_CSV_COLUMNS = ("table", "row", "name", "column", "text", *_NUMBER_FIELDS)


def render_tables_csv(document: Document) -> str:
    """Return CSV with one record per non-empty table cell of `document`.

    The `name` column contains the first cell of the same table row.
    """
    return format_csv([CELL_CSV_COLUMNS, *_iter_cell_records(document)])


def render_json(
    document: Document, summary_rows: Sequence[SummaryRow], integrity_errors: Sequence[str]
) -> str:
    """Return JSON with `summary_rows`, `integrity_errors` and every table of `document`."""
    tables = [
        {
            "title": table.title,
            "note": table.note,
            "columns": table.columns,
            "rows": [[_serialize_cell(cell) for cell in row] for row in table.rows],
        }
        for table in document.tables
    ]
    content = {
        "about": GENERATED_FILE_MARKER,
        "name": document.title,
        "problems": integrity_errors,
        "summary": summary_rows,
        "tables": tables,
    }
    return json.dumps(content, ensure_ascii=False, allow_nan=False) + "\n"


def _iter_cell_records(document: Document) -> Iterator[list[CsvValue]]:
    for table in document.tables:
        for row_number, (row_name, *cells) in enumerate(table.rows, 1):
            for header, cell in zip(table.columns[1:], cells, strict=True):
                location: list[CsvValue] = [table.title, row_number, str(row_name), header]
                if isinstance(cell, Number):
                    yield [*location, "", *_serialize_number(cell).values()]
                elif cell:
                    yield [*location, str(cell), *(None for _ in _NUMBER_FIELDS)]


def _serialize_cell(cell: TableCell) -> str | dict[str, CsvValue]:
    return _serialize_number(cell) if isinstance(cell, Number) else str(cell)


def _serialize_number(number: Number) -> dict[str, CsvValue]:
    return {
        "value": round_or_none(number.value),
        "low": round_or_none(number.low, 4),
        "high": round_or_none(number.high, 4),
        "sd": round_or_none(number.sd),
        "bold": number.bold,
    }
