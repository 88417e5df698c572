"""Render a document as GitHub Flavored Markdown."""

import html
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from vlbench.report.document import (
    GENERATED_FILE_MARKER,
    Block,
    BulletList,
    Command,
    Details,
    Document,
    Figure,
    Heading,
    IntervalBar,
    Link,
    Number,
    Paragraph,
    Table,
    TableCell,
    collapse_whitespace,
)
from vlbench.report.file_writer import PLOTS_DIRECTORY, README_FILENAME

# An underscore between two alphanumeric characters is never emphasis, and is common in names.
_MARKUP_CHARACTER = re.compile(r"[\\`*\[\]|$~#]|(?<![^\W_])_|_(?![^\W_])|^[-+]")
_ORDERED_LIST_MARKER = re.compile(r"^(\d+)([.)])(?= |$)")


def render_markdown(document: Document) -> str:
    """Return `document` as Markdown that links to its figures in `plots/`."""
    body = _render_blocks([Heading(document.title, 1), *document.blocks])
    return f"<!-- {GENERATED_FILE_MARKER} -->\n\n{body}\n"


@lru_cache(maxsize=1024)
def _escape_markdown(text: str) -> str:
    escaped = _MARKUP_CHARACTER.sub(r"\\\g<0>", collapse_whitespace(text))
    escaped = _ORDERED_LIST_MARKER.sub(r"\1\\\2", escaped)
    return html.escape(escaped, quote=False)


def _render_blocks(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_render_block, blocks))


def _render_block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_escape_markdown(text)}"
        case Paragraph(text, lead_in):
            if not lead_in:
                return _escape_markdown(text)
            return f"**{_escape_markdown(lead_in)}** {_escape_markdown(text)}".rstrip()
        case BulletList(items):
            return "\n".join(f"- {_escape_markdown(item)}" for item in items)
        case Command(text):
            return f"```sh\n{text}\n```"
        case Figure(name, caption):
            escaped_caption = _escape_markdown(caption)
            return f"![{escaped_caption}]({PLOTS_DIRECTORY}/{name}.svg)\n\n{escaped_caption}"
        case Details(title, blocks):
            return _render_details(title, _render_blocks(blocks))
        case Table():
            return _render_table(block)


def _render_table(table: Table) -> str:
    lines = [
        _render_row(map(_escape_markdown, table.columns)),
        _render_row("--:" if is_numeric else ":--" for is_numeric in table.numeric_column_mask),
        *(_render_row(map(_render_cell, row)) for row in table.rows),
    ]
    body = "\n".join(lines)
    if table.note:
        body += f"\n\n{_escape_markdown(table.note)}"
    if table.collapsed:
        return _render_details(table.title, body)
    return f"**{_escape_markdown(table.title)}**\n\n{body}"


def _render_details(title: str, body: str) -> str:
    summary = html.escape(collapse_whitespace(title), quote=False)
    return f"<details><summary>{summary}</summary>\n\n{body}\n\n</details>"


def _render_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _render_cell(cell: TableCell) -> str:
    match cell:
        case Link(text, directory_name):
            return f"[{_escape_markdown(text)}]({quote(directory_name)}/{README_FILENAME})"
        case IntervalBar():
            return f"`{cell}`"
        case Number():
            text = f"**{cell.text}**" if cell.bold else cell.text
            uncertainty = cell.uncertainty_text
            return f"{text}<br><sub>{uncertainty}</sub>" if uncertainty else text
        case str():
            return _escape_markdown(cell)
