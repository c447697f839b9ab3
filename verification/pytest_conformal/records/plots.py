"""The data of a plot, which the report renders."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Series:
    name: str
    x: tuple[float, ...]
    y: tuple[float, ...]
    style: Literal["line", "marks", "band"] = "line"
    y_upper: tuple[float, ...] = ()  # the upper edge of a band


@dataclass(frozen=True)
class Heatmap:
    """A value for each cell of a two-dimensional grid."""

    label: str
    x: tuple[float, ...]  # cell centers
    y: tuple[float, ...]
    values: tuple[tuple[float, ...], ...]  # shape (len(y), len(x)); NaN for a masked cell
    target: float | None = None  # the midpoint of a diverging color scale; None for sequential


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str
    series: tuple[Series, ...] = ()
    caption: str = ""  # adjacent plots with an equal caption share it
    reference_line: float | None = None  # the y value of a dashed line
    y_axis_includes: tuple[float, ...] = ()  # widens the axis, so that noise is not magnified
    x_ticks: dict[str, float] = field(default_factory=dict)  # by label, if not evenly spaced
    y_ticks: dict[str, float] = field(default_factory=dict)
    heatmap: Heatmap | None = None


@dataclass(frozen=True)
class ExampleRow:
    """One output on one row of a split, in physical units."""

    split: str
    inputs: dict[str, str]  # the formatted value of each scalar input
    cell: str  # the location in an array, or "" for a scalar
    prediction: float
    lower: float
    upper: float
    label: float
