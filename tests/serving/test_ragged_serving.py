"""Serving an output of variable size, from lists and from padded arrays."""

import math
from fractions import Fraction

import numpy as np
import pytest

from mesh_tables import (
    COVERS,
    build_spec,
    certify_meshes,
    generate_meshes,
    get_coverage,
    pad_rows,
)
from pytest_conformal import InputError, certify

SCORES = ["absolute", "normalized", "learned"]


def serve_table(record, table, convert=list, **keywords):
    inputs = {"a": table["a"], "x": convert(table["x"])}
    predictions, std = convert(table["u_pred"]), convert(table["u_std"])
    return record.interval("u", predictions, std=std, inputs=inputs, **keywords)


def count_served(record, table, cover):
    """Return the covered units and all units, of the rows that are served."""
    rows = zip(table["u"], *serve_table(record, table), strict=True)
    masks = [(low <= u) & (u <= high) for u, low, high in rows if not np.isnan(low).all()]
    if cover == "cells":
        return sum(mask.sum() for mask in masks), sum(mask.size for mask in masks)
    fraction = Fraction(1 if cover == "whole" else str(cover))
    return sum(mask.sum() >= math.ceil(fraction * mask.size) for mask in masks), len(masks)


@pytest.mark.parametrize(
    ("score", "keys"),
    [
        *((score, {}) for score in SCORES),
        ("normalized", {"point_shape": (3,), "transform": "signed-log"}),
    ],
)
@pytest.mark.parametrize("cover", COVERS)
def test_served_bands_give_the_counts_of_the_gate(cover, score, keys):
    table, certificate = certify_meshes(cover=cover, score=score, **keys)
    metrics = get_coverage(certificate)
    assert count_served(certificate.record, table, cover) == (
        metrics.covered_count,
        metrics.total_count,
    )


@pytest.mark.parametrize("cover", COVERS)
def test_gate_and_record_exclude_the_same_rows_and_labels(cover):
    calibration, test = generate_meshes(1, 2_000), generate_meshes(2, 2_000)
    for name, rows in generate_meshes(3, 1, sizes=(900, 901)).items():
        test[name][5] = rows[0]
    test["x"][6][1], test["u_pred"][7][1], test["u"][8][1] = 50, 19, 21
    certificate = certify(
        build_spec(calibration, test, cover=cover, transform="log", bounds=[1, 20])
    )
    metrics = get_coverage(certificate)
    assert (metrics.row_count, metrics.out_of_bounds_count) == (1_997, 1)
    assert count_served(certificate.record, test, cover) == (
        metrics.covered_count,
        metrics.total_count,
    )


def test_untested_size_is_served_only_by_extrapolation():
    record, predictions = certify_meshes()[1].record, [np.full(30, 5.0), np.full(900, 5.0)]
    assert [np.isnan(row).mean() for row in record.interval("u", predictions)[0]] == [0, 1]
    assert record.is_supported(None, predictions={"u": predictions}).tolist() == [True, False]
    assert np.isfinite(record.interval("u", predictions, extrapolate=True)[0][1]).all()
    assert record.interval("u", []) == ([], [])


@pytest.mark.parametrize("point_shape", [(), (3,)])
@pytest.mark.parametrize("score", SCORES)
def test_padded_arrays_equal_lists(score, point_shape):
    table, certificate = certify_meshes(point_shape, score=score)
    padded = serve_table(certificate.record, table, lambda rows: pad_rows(rows, 70))
    for actual, rows in zip(padded, serve_table(certificate.record, table), strict=True):
        np.testing.assert_allclose(actual, pad_rows(rows, 70), rtol=1e-12)


@pytest.mark.parametrize("score", SCORES)
def test_padded_arrays_work_under_jit(score):
    jax = pytest.importorskip("jax")
    table, certificate = certify_meshes((3,), score=score)
    arrays = {name: rows[:9] if name == "a" else pad_rows(rows[:9]) for name, rows in table.items()}
    arrays["x"][0, 0] = 50

    def serve(arrays):
        return serve_table(certificate.record, arrays, lambda values: values)

    np.testing.assert_allclose(jax.jit(serve)(arrays), serve(arrays), rtol=1e-4)


def test_list_of_jax_arrays_gives_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    table, certificate = certify_meshes(score="learned")
    table = {name: rows[:2] for name, rows in table.items()}
    lower, _ = serve_table(certificate.record, table, lambda rows: list(map(jnp.asarray, rows)))
    expected = np.concatenate(serve_table(certificate.record, table)[0])
    assert isinstance(lower[0], jnp.ndarray)
    np.testing.assert_allclose(np.concatenate(lower), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"x": [np.full(9, 0.5)]}, "serving-shape-mismatch"),
        ({"u_pred": [np.full((8, 2), 5.0)]}, "serving-shape-mismatch"),
        ({"a": [1.5, 1.5]}, "serving-shape-mismatch"),
    ],
)
def test_mismatched_arguments_are_errors(changes, code):
    table = {"a": [1.5], "x": [np.full(8, 0.5)], "u_pred": [np.full(8, 5.0)], "u_std": []}
    with pytest.raises(InputError) as caught:
        serve_table(certify_meshes(score="learned")[1].record, table | changes)
    assert caught.value.code == code


@pytest.mark.parametrize("point_shape", [(), (3,)])
def test_list_with_padding_and_gaps_equals_padded_array(point_shape):
    table, certificate = certify_meshes(point_shape, score="learned")
    arrays = {name: rows[:6] if name == "a" else pad_rows(rows[:6]) for name, rows in table.items()}
    arrays["u_pred"][0, 1] = arrays["x"][1, 1] = arrays["x"][2] = arrays["u_pred"][3] = np.nan
    expected = serve_table(certificate.record, arrays, np.asarray)[0]
    assert np.isnan(expected).reshape(6, -1).all(axis=1).tolist() == [True] * 4 + [False] * 2
    np.testing.assert_array_equal(serve_table(certificate.record, arrays)[0], expected)


def test_numpy_samples_are_not_summarized_one_by_one(monkeypatch):
    (table, certificate), calls = certify_meshes(), []
    monkeypatch.setattr(np, "max", lambda *a, f=np.max, **k: calls.append(a) or f(*a, **k))
    serve_table(certificate.record, table)
    assert len(calls) < 10 < len(table["u"])
