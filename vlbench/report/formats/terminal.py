"""Render document blocks in a terminal with Rich."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from vlbench.report.document import (
    Block,
    BulletList,
    IntervalBar,
    Number,
    Paragraph,
    Table,
    TableCell,
    collapse_whitespace,
)

_NAME_COLUMN_WIDTH = 24
"""The width reserved for the first column, unless its cells are narrower."""
_MAX_UNBROKEN_WORD_WIDTH = 12
_COLUMN_PADDING = 2


@dataclass(frozen=True)
class TerminalView:
    """A Rich renderable for paragraphs, bullet lists and tables. No text is parsed as markup."""

    blocks: Sequence[Block]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for block in self.blocks:
            match block:
                case Paragraph(text, lead_in):
                    separator = " " if lead_in else ""
                    yield Text.assemble(
                        (collapse_whitespace(lead_in), "bold"), separator, collapse_whitespace(text)
                    )
                case BulletList(items):
                    yield from (Text(f"- {collapse_whitespace(item)}") for item in items)
                case Table():
                    yield from _render_table(block, options.max_width)


def _render_table(table: Table, max_width: int) -> Iterator[RenderableType]:
    """Yield `table` within `max_width` characters, without truncating a number.

    If the table is too wide, its intervals are omitted. If it is still too wide, its remaining
    columns continue in another table below.
    """
    value_indices = range(1, len(table.columns))
    name_width = max(len(str(row[0])) for row in table.rows)
    full_width = sum(_measure_column(table, index, True) for index in value_indices)
    show_uncertainty = full_width <= max_width - name_width
    widths = {index: _measure_column(table, index, show_uncertainty) for index in value_indices}
    available_width = max_width - min(max(name_width, len(table.columns[0])), _NAME_COLUMN_WIDTH)
    column_groups: list[list[int]] = [[]]
    for index in value_indices:
        group_width = sum(widths[column_index] for column_index in column_groups[-1])
        if column_groups[-1] and group_width + widths[index] > available_width:
            column_groups.append([])
        column_groups[-1].append(index)

    yield Text(f"\n{collapse_whitespace(table.title)}", style="bold")
    for group_index, indices in enumerate(column_groups):
        if group_index > 0:
            yield Text()
        rich_table = RichTable(
            box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1)
        )
        rich_table.add_column(_render_cell(table.columns[0]), overflow="fold")
        for index in indices:
            header = _render_cell(table.columns[index])
            if _is_fixed_width(table, index):
                rich_table.add_column(header, width=widths[index] - _COLUMN_PADDING)
            else:
                rich_table.add_column(header, overflow="fold")
        for row in table.rows:
            cells = [_render_cell(row[index], show_uncertainty) for index in [0, *indices]]
            if group_index == 0 or any(cell.plain.strip() for cell in cells[1:]):
                rich_table.add_row(*cells)
        yield rich_table
    # Logs and pipes cannot display bold text, so bold cells also get an asterisk.
    note = collapse_whitespace(table.note).replace("Bold:", "*:")
    if not show_uncertainty:
        note = note.removeprefix("With 95% confidence intervals.").lstrip()
    yield Text(f"{note}\n" if note else "", style="dim")


def _is_fixed_width(table: Table, index: int) -> bool:
    """Return whether column `index` has cells that must not wrap."""
    return any(isinstance(row[index], Number | IntervalBar) for row in table.rows)


def _measure_column(table: Table, index: int, show_uncertainty: bool) -> int:
    """Return the minimum width of column `index`, including padding."""
    if _is_fixed_width(table, index):
        widths = [_render_cell(row[index], show_uncertainty).cell_len for row in table.rows]
    else:
        words = (word for row in table.rows for word in str(row[index]).split())
        widths = [min(len(word), _MAX_UNBROKEN_WORD_WIDTH) for word in words]
    widths += [len(word) for word in table.columns[index].split()]
    return _COLUMN_PADDING + max(widths, default=0)


def _render_cell(cell: TableCell, show_uncertainty: bool = False) -> Text:
    if not isinstance(cell, Number):
        return Text(collapse_whitespace(str(cell)))
    if cell.uncertainty_text and not show_uncertainty and cell.style == "count":
        # The row order already conveys the rank, so its interval is more informative.
        return Text(cell.uncertainty_text)
    text = Text.assemble((f"{cell.text}*", "bold") if cell.bold else f"{cell.text} ")
    if cell.uncertainty_text and show_uncertainty:
        text.append(f" ({cell.uncertainty_text})", "dim")
    return text
