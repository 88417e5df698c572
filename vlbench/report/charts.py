"""The data of each chart type. `plotting` draws them; this module does not import matplotlib."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Literal

from vlbench.report.text_formatting import round_deterministically
from vlbench.utils.hashing import hash_values

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""The colorblind-safe palette of Okabe and Ito. Each color is paired with a distinct marker."""

_STYLE_VERSION = 2
"""Increment when a change to `plotting` alters the figures, so that existing files are redrawn."""
_DIGEST_DECIMALS = 4


@dataclass(frozen=True)
class Line:
    """One curve, with an optional confidence band from `y_low` to `y_high`."""

    name: str
    color_index: int
    """Index into `COLORS`."""
    x: Sequence[float]
    """Horizontal positions as fractions of the panel width."""
    y: Sequence[float]
    y_low: Sequence[float] = ()
    y_high: Sequence[float] = ()
    dashed: bool = False


@dataclass(frozen=True)
class Panel:
    """One subplot of a line chart."""

    title: str
    lines: Sequence[Line]


@dataclass(frozen=True)
class LineChart:
    """Panels that share a y-axis scale and one legend."""

    panels: Sequence[Panel]
    x_label: str
    y_label: str
    x_ticks: dict[float, str]
    """Tick labels by position."""
    marker_stride: int = 1
    """Number of data points from one marker to the next."""
    is_unit_square: bool = False
    """Whether both axes span [0, 1], with a diagonal reference line."""

    @property
    def legend_lines(self) -> list[Line]:
        """One line per distinct name, sorted by color index."""
        lines_by_name = {line.name: line for panel in self.panels for line in panel.lines}
        return sorted(lines_by_name.values(), key=lambda line: line.color_index)


@dataclass(frozen=True)
class HeatMap:
    """A row-normalized confusion matrix."""

    class_names: Sequence[str]
    fractions: Sequence[Sequence[float]]
    """Shape (true classes, predicted classes). The row of a class without test samples is NaN."""


type Chart = LineChart | HeatMap
type ImageFormat = Literal["svg", "pdf", "png"]


def hash_chart(chart: Chart, *render_options: object) -> str:
    """Return a digest of `chart` and `render_options` that is equal on every machine.

    The bytes of a drawn figure depend on the matplotlib version, so figure files store this digest
    and are compared by it.
    """
    return hash_values(_STYLE_VERSION, _round_floats(astuple(chart)), *render_options)


def _round_floats(value: object) -> object:
    """Return `value` with nested floats rounded, since their last digits vary across machines."""
    if isinstance(value, dict):
        return _round_floats(list(value.items()))
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    if isinstance(value, float):
        return round_deterministically(value, _DIGEST_DECIMALS)
    return value
