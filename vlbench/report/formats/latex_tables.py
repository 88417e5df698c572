"""Render tables as booktabs floats that fit a given page layout.

Widths are upper estimates in em at `\\footnotesize`. The first column gets the remaining width and
wraps. A table that is too wide or too long for a page continues in further floats.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from vlbench.report.document import Number, Table, TableCell, collapse_whitespace
from vlbench.report.formats.latex_text import (
    count_lines,
    escape_breakable,
    estimate_width,
    split_segments,
)

_COLUMN_GAP = 0.8
_PREFERRED_NAME_WIDTH = 17.0
"""The width reserved for the first column, unless its cells are narrower."""
_PREFERRED_TEXT_WIDTH = 10.0
"""The width reserved for each other text column, unless its cells are narrower."""
_MAX_WORD_WIDTH = 7.0
"""The width above which a header word is broken. Also the minimum width of the first column."""


@dataclass(frozen=True)
class FloatStyle:
    """A float environment and the space that is available to it."""

    environment: str
    placement: str
    width: float
    """The line width with a 10-point font."""
    min_width: float
    """The smallest line width that the table must also fit, such as with a 12-point font."""
    max_line_count: int


TWO_COLUMN_ARTICLE_STYLES = (
    FloatStyle("table", "tp", width=26.0, min_width=22.0, max_line_count=42),
    FloatStyle("table*", "tp", width=53.0, min_width=45.0, max_line_count=42),
)


def render_table_floats(table: Table, styles: Sequence[FloatStyle], label: str = "") -> str:
    """Return `table` as one or more floats with the same table number.

    Args:
        table: A table with at least one row and no `IntervalBar` cells.
        styles: The candidate styles, from narrowest to widest. The first that needs the fewest
            floats is used.
        label: The argument of `\\label` in the first float, or "" for none.
    """
    layouts = [_Layout(table, style, stacked) for style in styles for stacked in (False, True)]
    candidates = [layout for layout in layouts if len(layout.column_groups) == 1] or layouts[-1:]
    layout = min(candidates, key=lambda candidate: len(candidate.tabulars))
    caption = rf"\caption{{{escape_breakable(table.title)}}}"
    if label:
        caption += rf"\label{{{label}}}"
    lines = []
    for tabular in layout.tabulars:
        lines += [
            rf"\begin{{{layout.style.environment}}}[{layout.style.placement}]",
            rf"\sloppy{caption}",
            r"\smallskip\footnotesize",
            tabular,
        ]
        if table.note:
            lines.append(rf"\par\smallskip\raggedright {escape_breakable(table.note)}")
        lines.append(rf"\end{{{layout.style.environment}}}")
        caption = r"\addtocounter{table}{-1}\caption[]{(continued)}"
    return "\n".join(lines) + "\n"


@dataclass(frozen=True)
class _Layout:
    """The arrangement of a table in one float style."""

    table: Table
    style: FloatStyle
    stacked: bool
    """Whether each interval is set below its value instead of beside it."""

    @cached_property
    def numeric_mask(self) -> list[bool]:
        return self.table.numeric_column_mask

    @cached_property
    def unwrapped_widths(self) -> list[float]:
        """The width of each column's widest cell, without line wrapping."""
        return [
            max(self._estimate_cell_width(row[index]) for row in self.table.rows)
            for index in range(len(self.table.columns))
        ]

    @cached_property
    def name_width(self) -> float:
        """The width of the first column without wrapping."""
        return max(estimate_width(self.table.columns[0]), self.unwrapped_widths[0])

    @cached_property
    def min_widths(self) -> dict[int, float]:
        """The minimum width of each column after the first, by index."""
        widths = {}
        for index, header in enumerate(self.table.columns[1:], 1):
            cell_width = self.unwrapped_widths[index]
            if not self.numeric_mask[index]:
                cell_width = min(cell_width, _PREFERRED_TEXT_WIDTH)
            words = split_segments(header, _MAX_WORD_WIDTH)
            word_width = max(estimate_width(word.rstrip()) for word in words)
            three_line_header_width = min(estimate_width(header) / 3, _MAX_WORD_WIDTH)
            widths[index] = round(max(cell_width, word_width, three_line_header_width) + 0.1, 1)
        return widths

    @cached_property
    def column_groups(self) -> list[list[int]]:
        """The indices of the columns after the first, in the fewest equal groups that fit.

        Text columns that precede the first numeric column identify the row, so every group
        repeats them.
        """
        name_width = 0.6 * self.name_width if self.stacked else self.name_width
        available_width = min(
            self.style.width - min(name_width, _PREFERRED_NAME_WIDTH),
            self.style.min_width - _MAX_WORD_WIDTH,
        )
        indices = list(self.min_widths)
        key_count = next((index - 1 for index in indices if self.numeric_mask[index]), 0)
        key_indices = indices[:key_count]
        value_indices = indices[key_count:]
        groups = [indices]
        for group_count in range(1, len(value_indices) + 1):
            group_size = math.ceil(len(value_indices) / group_count)
            groups = [
                key_indices + value_indices[start : start + group_size]
                for start in range(0, len(value_indices), group_size)
            ]
            if all(self._compute_group_width(group) <= available_width for group in groups):
                break
        return groups

    @cached_property
    def tabulars(self) -> list[str]:
        """One `tabular*` environment per float."""
        return [tabular for group in self.column_groups for tabular in self._render_group(group)]

    def _estimate_cell_width(self, cell: TableCell) -> float:
        if not isinstance(cell, Number):
            return estimate_width(collapse_whitespace(str(cell)))
        # A minus sign is as wide as a plus sign, bold type is wider, and intervals are smaller.
        value_width = 1.1 * estimate_width(cell.text.replace("-", "+"))
        uncertainty_width = 0.92 * estimate_width(cell.uncertainty_text.replace("-", "+"))
        if " to " in cell.uncertainty_text:
            uncertainty_width -= 0.7  # The word is typeset as a dash or a comma.
        if self.stacked or not uncertainty_width:
            return max(value_width, uncertainty_width)
        return value_width + uncertainty_width + 1.1

    def _compute_group_width(self, indices: Sequence[int]) -> float:
        return sum(self.min_widths[index] + _COLUMN_GAP for index in indices)

    def _allocate_widths(self, indices: Sequence[int]) -> dict[int, float]:
        """Return the widths of column 0 and of `indices`, with spare width given to long text."""
        widths = {index: self.min_widths[index] for index in indices}
        remaining_width = self.style.min_width - self._compute_group_width(indices)
        spare_width = max(remaining_width - min(self.name_width + 0.1, _PREFERRED_NAME_WIDTH), 0)
        wrapped_indices = [
            index for index in indices if self.unwrapped_widths[index] > widths[index]
        ]
        wrapped_indices.sort(key=self.unwrapped_widths.__getitem__, reverse=True)
        while wrapped_indices:
            equal_portion = spare_width / len(wrapped_indices)
            index = wrapped_indices.pop()
            missing_width = self.unwrapped_widths[index] + 0.2 - widths[index]
            extra_width = math.floor(10 * min(equal_portion, missing_width)) / 10
            widths[index] += extra_width
            spare_width -= extra_width
            remaining_width -= extra_width
        return {0: remaining_width} | widths

    def _render_group(self, indices: Sequence[int]) -> Iterator[str]:
        """Yield a `tabular*` of column 0 and `indices` for each page of rows."""
        widths = self._allocate_widths(indices)
        name_column_width = f"{self.name_width:.1f}em"
        if self.name_width >= widths[0]:
            occupied_width = self.style.min_width - widths[0] + 0.1
            name_column_width = rf"\dimexpr\linewidth-{occupied_width:.1f}em\relax"
        column_types = f"p{{{name_column_width}}}" + "".join(
            "r" if self.numeric_mask[index] else f"p{{{widths[index]:.1f}em}}" for index in indices
        )
        headers = [self._render_header(index, width) for index, width in widths.items()]
        row_end = r" \tabularnewline\addlinespace[2pt]" if self.stacked else r" \tabularnewline"
        for rows in self._split_pages(widths):
            lines = [
                rf"\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2}em}}",
                rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{column_types}@{{}}}}",
                r"\toprule",
                " & ".join(headers) + r" \tabularnewline",
                r"\midrule",
            ]
            for row in rows:
                cells = (self._render_cell(row[index], width) for index, width in widths.items())
                lines.append(" & ".join(cells) + row_end)
            yield "\n".join([*lines, r"\bottomrule", r"\end{tabular*}"])

    def _split_pages(self, widths: dict[int, float]) -> list[list[Sequence[TableCell]]]:
        """Split the table's rows, wrapped to the column `widths`, into pages of similar height."""
        table = self.table
        available_height = (
            self.style.max_line_count
            - self._count_row_lines(table.columns, widths)
            - count_lines(table.title + table.note, self.style.width)
        )
        row_spacing = 0.2 if self.stacked else 0
        heights = [self._count_row_lines(row, widths) + row_spacing for row in table.rows]
        # A page may exceed its target height by one row.
        page_count = math.ceil(sum(heights) / max(available_height - max(heights), 1))
        target_height = sum(heights) / page_count
        pages: list[list[Sequence[TableCell]]] = [[]]
        page_height = 0.0
        for row, height in zip(table.rows, heights, strict=True):
            if page_height > target_height - 0.01:
                pages.append([])
                page_height = 0
            pages[-1].append(row)
            page_height += height
        return pages

    def _count_row_lines(self, row: Sequence[TableCell], widths: dict[int, float]) -> int:
        text_line_counts = [
            count_lines(str(row[index]), width)
            for index, width in widths.items()
            if not isinstance(row[index], Number)
        ]
        return max([2 if self.stacked else 1, *text_line_counts])

    def _render_header(self, index: int, width: float) -> str:
        header = self.table.columns[index]
        text = escape_breakable(header, width)
        if index == 0:
            return rf"\raggedright {text}"
        # Prefer a line break after a comma, as in "4 shots, 40 labels".
        if estimate_width(header) > width:
            text = text.replace(", ", r",\linebreak ")
        alignment = r"\raggedleft" if self.numeric_mask[index] else r"\raggedright"
        return rf"\parbox[b]{{{width:.1f}em}}{{{alignment}\strut {text}\strut}}"

    def _render_cell(self, cell: TableCell, width: float) -> str:
        if not isinstance(cell, Number):
            return rf"\raggedright {escape_breakable(str(cell), width)}" if cell else ""
        value = _escape_number(cell.text)
        if cell.bold:
            value = rf"\textbf{{{value}}}"
        if not cell.uncertainty_text:
            return value
        # An en dash between signed bounds would be misread as a minus sign.
        separator = ", " if re.search("[-+]", cell.uncertainty_text) else "--"
        uncertainty = _escape_number(cell.uncertainty_text).replace(" to ", separator)
        if self.stacked:
            rows = rf"{value}\\[-1pt]\scriptsize {uncertainty}"
            return rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{rows}\end{{tabular}}"
        return rf"{value} {{\scriptsize({uncertainty})}}"


def _escape_number(text: str) -> str:
    return text.replace("-", "$-$").replace("±", r"$\pm$")
