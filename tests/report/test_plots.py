"""Plots reproduce known patterns in synthetic data, and have labelled axes."""

import math
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from pytest_conformal import certify
from pytest_conformal.records.plots import Heatmap, Plot, Series
from pytest_conformal.report.svg import render_plot
from report.parsing import get_text
from report.scenarios import build_array_scenario, make_splits, run_pipeline
from support import MODEL_SHA256, generate_stored_columns


def find_plots(certificate, title_prefix):
    return [plot for plot in certificate.plots if plot.title.startswith(title_prefix)]


def test_positive_residual_is_label_above_prediction(project, rng):
    for name, bias in (("cal.csv", 0), ("test.csv", 0.2)):
        predictions = np.exp(rng.uniform(0, 9, 600))
        labels = predictions * np.exp(bias + 0.1 * rng.normal(size=600))
        project.write_table(name, {"y": labels, "y_pred": predictions})
    project.write_spec(outputs={"y": {"transform": "log", "unit": "MW"}})
    parity, *_, residuals, coverage = run_pipeline(project).plots
    points = [
        point for series in parity.series[:2] for point in zip(series.x, series.y, strict=True)
    ]
    assert np.mean(np.diff(points)) == pytest.approx(0.2, abs=0.03)
    assert parity.y_ticks == parity.x_ticks != {}
    _, covered, missed = residuals.series
    assert max(map(abs, covered.y)) <= 1 < min(missed.y)
    assert "higher" in residuals.caption
    assert "MW" in residuals.x_label
    assert "MW" in coverage.x_label
    assert len(residuals.x_ticks) > 2
    assert all(
        math.log(float(label)) == pytest.approx(tick) for label, tick in residuals.x_ticks.items()
    )


def test_residual_plot_shows_the_measured_split_that_falls_short(project, rng):
    project.write_valid_tables()
    project.write_table("hard.csv", generate_stored_columns(rng, 200, scale=2))
    project.write_spec(
        splits=make_splits() | {"hard": {"data": "hard.csv", "coverage": "measured"}}
    )
    certificate = run_pipeline(project)
    (plot,) = find_plots(certificate, "Residuals of y on hard")
    assert len(plot.series[1].x) / 200 == certificate.metrics["hard/y/coverage"]


def test_every_plot_has_labelled_axes(scenarios):
    plots = [plot for certificate in scenarios.values() for plot in certificate.plots]
    assert plots
    for plot in plots:
        text = get_text(ElementTree.fromstring(render_plot(plot)))
        assert all(label and label in text for label in (plot.x_label, plot.y_label))
        assert plot.caption


def test_profile_plots_locate_undercoverage(project):
    certificate = build_array_scenario(project, {"radius": np.linspace(2, 4, 50)})
    (median,), (worst,) = (
        find_plots(certificate, "The median"),
        find_plots(certificate, "The worst"),
    )

    def count_misses(plot):
        band, _, labels = plot.series
        return np.sum((np.array(labels.y) < band.y) | (np.array(labels.y) > band.y_upper))

    assert count_misses(worst) > count_misses(median) > 0
    assert [count_misses(plot) for plot in find_plots(certificate, "Residuals of")] == [
        count_misses(median),
        count_misses(worst),
    ]
    assert (median.x_label, median.y_label) == ("radius (m)", "T (keV)")
    (series,) = find_plots(certificate, "Coverage")[0].series
    x, y = np.array(series.x), np.array(series.y)
    assert y[x > 3.6].max() < 0.6 < 0.8 < y[x < 3.6].min()


def test_field_heatmaps_match_generating_distribution(project):
    certificate = build_array_scenario(
        project, {"z": np.linspace(-1, 1, 20), "r": np.linspace(4, 8, 100)}
    )
    half_width, coverage = (plot for plot in certificate.plots if plot.heatmap)
    assert (coverage.x_label, coverage.y_label) == ("r (m)", "z (m)")
    z, cell_coverages = np.array(coverage.heatmap.y), np.array(coverage.heatmap.values)
    assert cell_coverages[z > 0.6].max() < 0.6 < 0.8 < cell_coverages[z < 0.6].min()
    expected_half_widths = 1.645 * (0.1 + 0.5 * (z + 1) / 2)
    assert np.mean(half_width.heatmap.values, axis=1) == pytest.approx(
        expected_half_widths, rel=0.05
    )


def test_rollout_half_width_increases_with_time(project):
    axes = {"time": np.arange(8.0), "z": np.arange(5.0), "r": np.arange(6.0)}
    spatial_plot, time_plot = find_plots(
        build_array_scenario(project, axes, cover="whole"), "Mean half-width"
    )
    assert np.shape(spatial_plot.heatmap.values) == (5, 6)
    assert time_plot.x_label == "time (s)"
    assert (np.diff(time_plot.series[0].y) > 0).all()


def test_heatmap_y_axis_points_up_and_masked_cell_is_blank():
    heatmap = Heatmap("v", (0, 1), (0, 1), ((0.0, math.nan), (math.nan, 1.0)))
    svg = ElementTree.fromstring(render_plot(Plot("t", "x", "y", heatmap=heatmap)))
    pale, dark = (
        [float(number) for number in re.findall(r"[\d.]+", path.get("d"))]
        for path in svg.findall("path[@shape-rendering]")
    )
    assert len(pale) == len(dark) == 5  # one rectangle each
    assert pale[0] < dark[0]
    assert pale[1] > dark[1]


def test_equal_series_have_distinct_dash_patterns():
    series = tuple(Series(name, (0, 1), (1, 1)) for name in "abcd")
    lines = ElementTree.fromstring(render_plot(Plot("t", "x", "y", series))).findall(
        "path[@stroke-width]"
    )
    assert len({line.get("stroke-dasharray") for line in lines}) == 4


@pytest.mark.parametrize("tails", ["symmetric", "equal", "upper", "lower"])
@pytest.mark.parametrize("score", ["absolute", "quantile"])
def test_residual_band_contains_exactly_the_covered_rows(project, rng, score, tails):
    for name in ("cal.csv", "test.csv"):
        columns = generate_stored_columns(rng, 300)
        below, above = rng.uniform(0, 3, (2, 300))
        quantiles = {"y_lower": columns["y_pred"] - below, "y_upper": columns["y_pred"] + above}
        project.write_table(name, columns | quantiles)
    project.write_spec(outputs={"y": {"score": score, "tails": tails}})
    (plot,) = find_plots(run_pipeline(project), "Residuals")
    band, covered, missed = plot.series
    assert all(band.y[0] <= value <= band.y_upper[0] for value in covered.y)
    assert missed.y
    assert not any(band.y[0] <= value <= band.y_upper[0] for value in missed.y)


def test_coverage_plot_includes_the_lowest_of_many_splits(project, rng):
    project.write_valid_tables(row_count=300)
    project.write_table("hard.csv", generate_stored_columns(rng, 200, scale=2))
    splits = {name: {"data": "test.csv", "coverage": "measured"} for name in "abcd"}
    splits["hard"] = {"data": "hard.csv", "coverage": "measured"}
    project.write_spec(splits=make_splits() | splits)
    (plot,) = find_plots(run_pipeline(project), "Coverage")
    assert "hard" in [series.name for series in plot.series]


def test_coverage_plot_of_variable_size_output_counts_whole_rows(rng):
    def make_table():
        predictions = [rng.normal(scale=20, size=size) for size in rng.integers(20, 40, 500)]
        labels = [row + rng.normal(size=len(row)) for row in predictions]
        return {"y": labels, "y_pred": predictions}

    certificate = certify(
        {
            "model": {"sha256": MODEL_SHA256},
            "outputs": {"y": {"variable_size": True, "cover": "whole"}},
            "calibration": {"data": make_table()},
            "splits": make_splits(data=make_table()),
        }
    )
    ((series,),) = (plot.series for plot in find_plots(certificate, "Coverage"))
    assert np.mean(series.y) == pytest.approx(certificate.metrics["test/y/coverage"], abs=0.01)


def test_own_quantiles_have_no_calibration_curve(project, rng):
    columns = generate_stored_columns(rng, 300)
    quantiles = {"y_lower": columns["y_pred"] - 1.7, "y_upper": columns["y_pred"] + 1.7}
    project.write_table("test.csv", columns | quantiles)
    project.write_spec(outputs={"y": {"score": "quantile"}}, calibration="none")
    certificate = run_pipeline(project)
    assert certificate.plots
    assert not find_plots(certificate, "Calibration")


def test_log_axis_has_ticks_at_powers_of_ten(project, rng):
    for name in ("cal.csv", "test.csv"):
        predictions = 10 ** rng.uniform(17.5, 21.5, 300)
        labels = predictions * np.exp(0.1 * rng.normal(size=300))
        project.write_table(name, {"y": labels, "y_pred": predictions})
    project.write_spec(outputs={"y": {"transform": "log"}})
    assert sorted(map(float, run_pipeline(project).plots[0].x_ticks)) == [1e18, 1e19, 1e20, 1e21]


@pytest.mark.parametrize("limits", [(-2.5e-5, -1.5e-5), (1e6, 1e6 + 1), (1.01e19, 1.02e19)])
def test_tick_labels_are_distinct_and_do_not_overlap(limits):
    svg = ElementTree.fromstring(render_plot(Plot("t", "x", "y", (Series("", limits, limits),))))
    digit_width = 0.556 * float(svg.get("font-size"))  # Arial
    y_labels = svg.findall("g/text")
    assert len({label.text for label in y_labels}) >= 3
    assert all(float(label.get("x")) - digit_width * len(label.text) > 13 for label in y_labels)
    edges = [
        float(label.get("x")) + sign * digit_width * len(label.text) / 2
        for label in svg.findall("text")
        if label.text not in "txy"
        for sign in (-1, 1)
    ]
    assert len(edges) >= 4
    assert [0, *edges, 340] == sorted([0, *edges, float(svg.get("width"))])
