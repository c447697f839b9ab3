"""Renders a Plot as SVG. All styling is in presentation attributes, so it needs no CSS."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Self

from pytest_conformal.records.plots import Heatmap, Plot, Series
from pytest_conformal.report.formatting import format_number
from pytest_conformal.report.markup import Content, Html, render_tag

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 58, 326, 26, 186
_LEGEND_TOP, _LEGEND_LINE_HEIGHT = _BOTTOM + 46, 14
_MAX_LABEL_LENGTH = 52
_DIGIT_WIDTH = 6.2  # at the font size of `render_svg`
TITLE_COLOUR, AXIS_COLOUR, _BAND_COLOUR = "#1c2430", "#566172", "#c9ddf0"
# Series differ in marker and dash pattern as well as in colour, and markers are unfilled,
# so that no series occludes another.
_SERIES_COLOURS = ("#0b62a4", "#c75300", "#00795c", "#a2428b", "#6b5b00")
_DASH_PATTERNS = (None, "5 2", "1.5 2", "6 2 1.5 2")
_MARKERS = (
    "m-2 0a2 2 0 1 0 4 0a2 2 0 1 0-4 0",
    "m-2-2l4 4m0-4l-4 4",
    "m0-3l3 5h-6z",
    "m-2-2h4v4h-4z",
)
_SEQUENTIAL_PALETTE = ("#eef4fa", "#cfe1f2", "#a6c8e4", "#74a9d2", "#4689bf", "#2167a5", "#0b4377")
_DIVERGING_PALETTE = ("#8f1d14", "#d6604d", "#f7c0a8", "#eeeeee", "#c2dcec", "#6bacd1", "#2166ac")


@dataclass(frozen=True)
class LinearScale:
    """Maps the data range [min_value, max_value] to the coordinates [start, end]."""

    min_value: float
    max_value: float
    start: float
    end: float

    @classmethod
    def from_values(
        cls, values: Iterable[float], start: float, end: float, margin: float = 0.04
    ) -> Self:
        finite_values = [value for value in values if math.isfinite(value)] or [0.0]
        min_value, max_value = min(finite_values), max(finite_values)
        padding = max_value * margin - min_value * margin
        if not math.isfinite(min_value - padding) or not math.isfinite(max_value + padding):
            padding = 0
        return cls(min_value - padding, max_value + padding, start, end)

    def __call__(self, value: float) -> float:
        """Return the coordinate of `value`, clipped to [start, end]."""
        # The operands are halved, because the difference of two finite floats can overflow.
        half_range = self.max_value / 2 - self.min_value / 2
        fraction = (value / 2 - self.min_value / 2) / half_range if half_range else 0.5
        return round(self.start + min(max(fraction, 0.0), 1.0) * (self.end - self.start), 1)

    def compute_ticks(self, max_step_count: int = 4) -> list[float]:
        min_step = self.max_value / max_step_count - self.min_value / max_step_count
        if min_step <= max(1e-300, 1e-12 * abs(self.min_value)):
            return [self.min_value]
        power = 10.0 ** math.floor(math.log10(min_step))
        factor = next((factor for factor in (1, 2, 5) if factor * power >= min_step * 0.999), 10)
        step = factor * power
        first_index = math.ceil(self.min_value / step - 1e-9)
        last_index = math.floor(self.max_value / step + 1e-9)
        ticks = [index * step for index in range(first_index, last_index + 1)]
        return ticks if len(ticks) > 2 else self.compute_ticks(max_step_count + 1)


def render_plot(plot: Plot) -> Html:
    title = f"{plot.title}: {plot.y_label}, against {plot.x_label}"
    if plot.heatmap:
        return render_svg(title, _LEGEND_TOP + 26, _render_heatmap(plot, plot.heatmap))
    reference_lines = () if plot.reference_line is None else (plot.reference_line,)
    x_values = [value for series in plot.series for value in series.x]
    y_values = [value for series in plot.series for value in series.y + series.y_upper]
    y_scale = LinearScale.from_values(
        [*reference_lines, *plot.y_axis_includes, *y_values], _BOTTOM, _TOP
    )
    x_scale = LinearScale.from_values(x_values, _compute_left_edge(plot, y_scale), _RIGHT)
    paths: list[Content] = []
    legend: list[Content] = []
    style_index = 0
    for index, series in enumerate(sorted(plot.series, key=lambda series: series.style != "band")):
        paths.append(_render_series(series, style_index, x_scale, y_scale))
        if series.name:
            legend.append(_render_legend_entry(series, style_index, index))
        style_index += series.style != "band"
    for value in reference_lines:
        commands = f"M{x_scale.start} {y_scale(value)}H{_RIGHT}"
        paths.append(render_path(commands, stroke=AXIS_COLOUR, stroke_dasharray="3 3"))
    height = _LEGEND_TOP + _LEGEND_LINE_HEIGHT * (math.ceil(len(legend) / 2) - 0.5)
    return render_svg(title, height, paths, _render_axes(plot, x_scale, y_scale), legend)


def _render_series(
    series: Series, style_index: int, x_scale: LinearScale, y_scale: LinearScale
) -> Html:
    def format_points(y_values: Sequence[float]) -> list[str]:
        return [
            f"{x_scale(x)} {y_scale(y)}"
            for x, y in zip(series.x, y_values, strict=True)
            if not (math.isnan(x) or math.isnan(y))
        ]

    if not (points := format_points(series.y)):
        return Html()
    if series.style == "band":
        outline = " ".join(points + format_points(series.y_upper)[::-1])
        return render_path(f"M{outline}z", _BAND_COLOUR, stroke=_BAND_COLOUR)
    colour = _SERIES_COLOURS[style_index % len(_SERIES_COLOURS)]
    if series.style == "marks" or len(points) == 1:
        marker = _MARKERS[style_index % len(_MARKERS)]
        return render_path("".join(f"M{point}{marker}" for point in points), stroke=colour)
    dash_pattern = _DASH_PATTERNS[style_index % len(_DASH_PATTERNS)]
    return render_path(
        f"M{' '.join(points)}", stroke=colour, stroke_width=1.5, stroke_dasharray=dash_pattern
    )


def _render_legend_entry(series: Series, style_index: int, entry_index: int) -> Content:
    row, column = divmod(entry_index, 2)
    left, baseline = 30 + 155 * column, _LEGEND_TOP + _LEGEND_LINE_HEIGHT * row
    x = (0.5,) if series.style == "marks" else (0.0, 1.0)
    y = 0.0 if series.style == "band" else 0.5
    swatch = _render_series(
        Series("", x, (y,) * len(x), series.style, (1.0,) * len(x)),
        style_index,
        LinearScale(0, 1, left, left + 18),
        LinearScale(0, 1, baseline, baseline - 8),
    )
    return [swatch, render_text(left + 22, baseline, series.name, 23, text_anchor="start")]


def _render_heatmap(plot: Plot, heatmap: Heatmap) -> Content:
    x_edges, y_edges = _compute_cell_edges(heatmap.x), _compute_cell_edges(heatmap.y)
    y_scale = LinearScale.from_values(y_edges, _BOTTOM, _TOP, margin=0)
    x_scale = LinearScale.from_values(x_edges, _compute_left_edge(plot, y_scale), _RIGHT, margin=0)
    values = (value for row in heatmap.values for value in row)
    value_range = LinearScale.from_values(values, 0, 1, margin=0)
    if heatmap.target is None:
        palette, low, high = _SEQUENTIAL_PALETTE, value_range.min_value, value_range.max_value
    else:
        # The range is symmetric about the target, so sampling variability maps to pale colours.
        palette, low, high = _DIVERGING_PALETTE, 2 * heatmap.target - 1, 1.0
    colour_scale = LinearScale(low, high, 0, len(palette) - 0.1)

    def get_colour(value: float) -> str | None:
        return None if math.isnan(value) else palette[int(colour_scale(value))]

    commands_by_colour: dict[str, str] = {}
    for (bottom, top), row in zip(pairwise(map(y_scale, y_edges)), heatmap.values, strict=True):
        start = 0
        for colour, cells in groupby(row, get_colour):
            end = start + len(list(cells))
            if colour is not None:
                left, right = x_scale(x_edges[start]), x_scale(x_edges[end])
                rectangle = f"M{left} {bottom}H{right}V{top}H{left}z"
                commands_by_colour[colour] = commands_by_colour.get(colour, "") + rectangle
            start = end
    low_label = f"≤ {format_number(low)}" if value_range.min_value < low else format_number(low)
    return [
        [
            render_path(commands, colour, shape_rendering="crispEdges")
            for colour, commands in commands_by_colour.items()
        ],
        _render_axes(plot, x_scale, y_scale),
        [
            render_path(f"M{122 + 20 * index} {_LEGEND_TOP - 8}h20v9h-20z", colour)
            for index, colour in enumerate(palette)
        ],
        render_text(118, _LEGEND_TOP, low_label, text_anchor="end"),
        render_text(266, _LEGEND_TOP, format_number(high), text_anchor="start"),
        render_text((_LEFT + _RIGHT) / 2, _LEGEND_TOP + 15, heatmap.label),
    ]


def _compute_cell_edges(centres: Sequence[float]) -> list[float]:
    midpoints = [(left + right) / 2 for left, right in pairwise(centres)] or [centres[0] + 0.5]
    edges = [2 * centres[0] - midpoints[0], *midpoints, 2 * centres[-1] - midpoints[-1]]
    return edges[: len(centres) + 1]


def _select_ticks(ticks: dict[str, float], scale: LinearScale) -> dict[str, float]:
    """Return those of `ticks` that are in range, or evenly spaced ticks if it is empty."""
    if not ticks:
        values = scale.compute_ticks(5)
        magnitude_ratio = max(map(abs, values)) / (values[-1] - values[0] or math.inf)
        digit_count = max(6, 2 + math.ceil(math.log10(max(magnitude_ratio, 1))))
        return {f"{tick:.{digit_count}g}": tick for tick in values}
    return {
        label: tick for label, tick in ticks.items() if scale.min_value <= tick <= scale.max_value
    }


def _compute_left_edge(plot: Plot, y_scale: LinearScale) -> int:
    """The margin must fit the title of the y axis and its longest tick label."""
    label_length = max(map(len, _select_ticks(plot.y_ticks, y_scale)), default=0)
    return max(_LEFT, round(20 + _DIGIT_WIDTH * label_length))


def _render_x_tick_labels(ticks: dict[str, float], scale: LinearScale) -> Iterator[Html]:
    """Omit a label that would overlap the previous one, or extend past the image."""
    min_left = 0.0
    for label, tick in sorted(ticks.items(), key=lambda item: item[1]):
        x, half_width = scale(tick), _DIGIT_WIDTH * len(label) / 2
        if min_left <= x - half_width and x + half_width <= _WIDTH:
            yield render_text(x, _BOTTOM + 15, label)
            min_left = x + half_width + _DIGIT_WIDTH


def _render_axes(plot: Plot, x_scale: LinearScale, y_scale: LinearScale) -> Content:
    x_ticks, y_ticks = _select_ticks(plot.x_ticks, x_scale), _select_ticks(plot.y_ticks, y_scale)
    left = x_scale.start
    commands = f"M{left} {_TOP}V{_BOTTOM}H{_RIGHT}"
    commands += "".join(f"M{x_scale(tick)} {_BOTTOM}v3" for tick in x_ticks.values())
    commands += "".join(f"M{left} {y_scale(tick)}h-3" for tick in y_ticks.values())
    y_labels = (render_text(left - 5, y_scale(tick) + 4, label) for label, tick in y_ticks.items())
    return [
        render_path(commands, stroke=AXIS_COLOUR),
        _render_x_tick_labels(x_ticks, x_scale),
        render_tag("g", y_labels, text_anchor="end"),
        render_text((_LEFT + _RIGHT) / 2, _BOTTOM + 30, plot.x_label),
        render_text(-(_TOP + _BOTTOM) / 2, 11, plot.y_label, 38, transform="rotate(-90)"),
        render_text(_WIDTH / 2, 14, plot.title, 48, fill=TITLE_COLOUR, font_weight="bold"),
    ]


def render_path(commands: str, fill: str = "none", **attributes: object) -> Html:
    return render_tag("path", d=commands, fill=fill, **attributes)


def render_text(
    x: float, y: float, text: str, max_length: int = _MAX_LABEL_LENGTH, **attributes: object
) -> Html:
    if len(text) > max_length:
        half_length = max_length // 2
        text = f"{text[:half_length]}…{text[1 - half_length :]}"
    return render_tag("text", text, x=round(x, 1), y=round(y, 1), **attributes)


def render_svg(title: str, height: float, *body: Content) -> Html:
    return render_tag(
        "svg",
        render_tag("title", title),
        body,
        width=_WIDTH,
        height=height,
        viewBox=f"0 0 {_WIDTH} {height}",
        role="img",
        font_family="sans-serif",
        font_size=11,
        text_anchor="middle",
        fill=AXIS_COLOUR,
    )
