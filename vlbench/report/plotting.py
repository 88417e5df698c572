"""Draw charts as SVG, PDF or PNG. This is the only module that imports matplotlib.

Lengths are in inches. Margins are computed from the labels, because matplotlib's layout engines
draw every figure an extra time, and each run of a benchmark draws several figures.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from vlbench.report.charts import COLORS, Chart, HeatMap, ImageFormat, Line, LineChart
from vlbench.report.document import collapse_whitespace
from vlbench.report.text_formatting import round_deterministically

_POINTS_PER_INCH = 72
_PNG_DPI = 300
_TEXT_LINE_HEIGHT = 0.125
_PADDING = 0.1
_Y_AXIS_WIDTH = 0.45
_X_AXIS_HEIGHT = 0.4
_PANEL_GAP = 0.15
_PANEL_HEIGHT = 1.6
_MAX_PRINTED_PANELS_HEIGHT = 6.5
_LEGEND_HANDLE_WIDTH = 0.5
_MIN_MULTI_COLUMN_WIDTH = 4.0
_MAX_PANEL_COLUMNS = 3
_MIN_CELL_SIZE = 0.22
_MARKERS = "os^DvP>"
_RC_PARAMS = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.titlepad": 4,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,  # TrueType. Many publishers reject the default, Type 3.
    "svg.fonttype": "none",  # Text elements are smaller than glyph outlines, and searchable.
    "svg.hashsalt": "vlbench",  # Element ids are random without a salt.
    "text.parse_math": False,
}


def draw_chart(
    chart: Chart, image_format: ImageFormat, width: float, description: str = ""
) -> bytes:
    """Draw `chart`, ignoring the user's matplotlib settings.

    Args:
        chart: The data to draw.
        image_format: The output format.
        width: The figure width in inches, which determines the number of panel columns. An SVG
            heat map is widened if its labels need it.
        description: Text to store in the metadata of a PDF or PNG file.

    Returns:
        The content of the image file, which is reproducible with the same matplotlib version.
    """
    metadata: dict[ImageFormat, dict[str, str | None]] = {
        "svg": dict.fromkeys(["Creator", "Date", "Format", "Type"]),
        "pdf": {"Subject": description, "CreationDate": None},
        "png": {"Comment": description},
    }
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        # Only SVG labels keep characters that the font lacks, and the browser renders those.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from|Matplotlib currently does not")
        canvas = _Canvas(width, is_printed=image_format != "svg")
        if isinstance(chart, HeatMap):
            figure = _draw_heat_map(chart, canvas)
        else:
            figure = _draw_line_chart(chart, canvas)
        figure.savefig(buffer, format=image_format, dpi=_PNG_DPI, metadata=metadata[image_format])
    return buffer.getvalue()


@dataclass(frozen=True)
class _Canvas:
    """The constraints that the output medium puts on a figure."""

    width: float
    is_printed: bool
    """Whether the figure must fit a page and use only the glyphs of its embedded font."""

    def wrap_label(self, text: str, max_width: float, max_lines: int = 3) -> str:
        """Wrap `text` to `max_width`. In print, a missing glyph is replaced by its code point."""
        text = collapse_whitespace(text)
        if self.is_printed:
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
            text = "".join(
                character if font.get_char_index(ord(character)) else f"[U+{ord(character):04X}]"
                for character in text
            )
        text_width = _measure_width([text])
        if text_width <= max_width:
            return text
        characters_per_line = max(2, int(len(text) * max_width / text_width))
        return textwrap.fill(text, characters_per_line, max_lines=max_lines, placeholder="…")


def _measure_width(labels: Iterable[str]) -> float:
    """Return the width of the widest line in `labels`."""
    font = font_manager.FontProperties()
    widths = (
        text_to_path.get_text_width_height_descent(line, font, ismath=False)[0]
        for label in labels
        for line in label.splitlines()
    )
    return max(widths, default=0) / _POINTS_PER_INCH


def _measure_height(label: str) -> float:
    return len(label.splitlines()) * _TEXT_LINE_HEIGHT


def _add_axes(
    figure: Figure, left: float, top: float, width: float, height: float, sharey: Axes | None = None
) -> Axes:
    """Add axes at an offset of (`left`, `top`) from the top-left corner of `figure`."""
    figure_width, figure_height = figure.get_size_inches()
    bottom = figure_height - top - height
    return figure.add_axes(
        (left / figure_width, bottom / figure_height, width / figure_width, height / figure_height),
        sharey=sharey,
    )


def _draw_line_chart(chart: LineChart, canvas: _Canvas) -> Figure:
    y_label = canvas.wrap_label(chart.y_label, 1.7)
    left_margin = _Y_AXIS_WIDTH + _measure_height(y_label)
    grid_width = canvas.width - left_margin
    # A page limits the height, so in print panels shrink instead of stacking.
    fits_multiple_columns = canvas.is_printed or canvas.width >= _MIN_MULTI_COLUMN_WIDTH
    max_column_count = _MAX_PANEL_COLUMNS if fits_multiple_columns else 1
    row_count = math.ceil(len(chart.panels) / max_column_count)
    column_count = math.ceil(len(chart.panels) / row_count)
    panel_width = grid_width / column_count - _PANEL_GAP
    titles = [canvas.wrap_label(panel.title, panel_width) for panel in chart.panels]
    top_margin = _PADDING + max(map(_measure_height, titles))
    row_margins = top_margin + _X_AXIS_HEIGHT
    panel_height = panel_width if chart.is_unit_square else _PANEL_HEIGHT
    if canvas.is_printed:
        max_panel_height = _MAX_PRINTED_PANELS_HEIGHT / row_count - row_margins
        panel_height = min(panel_height, max(max_panel_height, _X_AXIS_HEIGHT))
    row_height = panel_height + row_margins

    legend_labels = [
        canvas.wrap_label(line.name, canvas.width - _LEGEND_HANDLE_WIDTH - _PADDING)
        for line in chart.legend_lines
    ]
    legend_column_count, legend_height = _compute_legend_shape(legend_labels, canvas.width)
    figure = Figure((canvas.width, row_count * row_height + legend_height))
    first_axes = None
    for index, (panel, title) in enumerate(zip(chart.panels, titles, strict=True)):
        row_index, column_index = divmod(index, column_count)
        axes = _add_axes(
            figure,
            left=left_margin + column_index * (panel_width + _PANEL_GAP),
            top=top_margin + row_index * row_height,
            width=panel_width,
            height=panel_height,
            sharey=first_axes,
        )
        first_axes = first_axes or axes
        # An explicit `y` skips the search for a title position that clears the tick labels.
        axes.set_title(title, y=1)
        axes.set_xlim(0, 1)
        axes.set_xticks(list(chart.x_ticks), list(chart.x_ticks.values()))
        axes.set_xlabel(chart.x_label)
        axes.set_ylabel(y_label if column_index == 0 else "")
        axes.tick_params(labelleft=column_index == 0)
        axes.locator_params(axis="y", nbins=6, steps=[1, 2, 5, 10])
        axes.grid(axis="y", color="0.9", linewidth=0.5)
        if chart.is_unit_square:
            axes.plot([0, 1], [0, 1], ":", color="0.6")
            axes.set_ylim(0, 1)
        for line in panel.lines:
            _plot_line(axes, line, chart.marker_stride)
        axes.autoscale_view()
    handles = [_create_line_artist(line) for line in chart.legend_lines]
    figure.legend(
        handles, legend_labels, loc="lower center", ncols=legend_column_count, frameon=False
    )
    return figure


def _compute_legend_shape(labels: list[str], max_width: float) -> tuple[int, float]:
    """Return the number of columns and the height of a legend that fits in `max_width`."""
    entry_width = _measure_width(labels) + _LEGEND_HANDLE_WIDTH
    max_column_count = max(1, int(max_width / entry_width))
    row_count = math.ceil(len(labels) / max_column_count)
    tallest_labels = sorted(map(_measure_height, labels))[-row_count:]
    height = sum(tallest_labels) + row_count * _TEXT_LINE_HEIGHT / 4 + _PADDING
    return math.ceil(len(labels) / row_count), height


def _create_line_artist(line: Line) -> Line2D:
    color = COLORS[line.color_index]
    if line.dashed:
        return Line2D(line.x, line.y, color=color, linestyle="--")
    return Line2D(line.x, line.y, color=color, marker=_MARKERS[line.color_index])


def _plot_line(axes: Axes, line: Line, marker_stride: int) -> None:
    color = COLORS[line.color_index]
    if len(line.y_low) == 1:
        axes.vlines(line.x, line.y_low, line.y_high, color=color, alpha=0.6)
    elif line.y_low:
        alpha = 0.06 if line.dashed else 0.13
        axes.fill_between(line.x, line.y_low, line.y_high, color=color, alpha=alpha, linewidth=0)
    # Staggering the first marker keeps the markers of overlapping curves apart.
    marker_offset = (2 + 2 * line.color_index) % marker_stride
    artist = _create_line_artist(line)
    artist.set(markevery=(marker_offset, marker_stride), clip_on=False)
    axes.add_line(artist)


def _draw_heat_map(chart: HeatMap, canvas: _Canvas) -> Figure:
    max_label_width = min(0.37 * canvas.width, 1.8) if canvas.is_printed else 2.4
    labels = [canvas.wrap_label(name, max_label_width, max_lines=2) for name in chart.class_names]
    label_width = _measure_width(labels)
    has_wrapped_labels = any("\n" in label for label in labels)
    axis_margin = _TEXT_LINE_HEIGHT + 2.5 * _PADDING
    left_margin = axis_margin + label_width
    bottom_margin = axis_margin + label_width * (1 if has_wrapped_labels else math.sqrt(0.5))
    matrix_size = canvas.width - left_margin - _PADDING
    if not canvas.is_printed:
        matrix_size = max(0.6 * canvas.width, len(labels) * _MIN_CELL_SIZE)
    figure = Figure((left_margin + matrix_size + _PADDING, _PADDING + matrix_size + bottom_margin))
    axes = _add_axes(figure, left_margin, _PADDING, matrix_size, matrix_size)
    positions = range(len(labels))
    axes.pcolormesh(
        positions, positions, chart.fractions, cmap="Blues", vmin=0, vmax=1, clip_on=False
    )
    axes.invert_yaxis()
    if has_wrapped_labels:
        axes.set_xticks(positions, labels, rotation=90)
    else:
        axes.set_xticks(positions, labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(positions, labels)
    axes.set(xlabel="Predicted class", ylabel="True class")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    for true_index, fractions in enumerate(chart.fractions):
        for predicted_index, fraction in enumerate(fractions):
            percentage = 100 * round_deterministically(fraction, 2)
            text = "n/a" if math.isnan(fraction) else f"{percentage:.0f}"
            color = "white" if fraction > 0.6 else "black"
            axes.text(predicted_index, true_index, text, ha="center", va="center", color=color)
    return figure
