"""Tables and specs whose rows differ in size."""

from functools import cache

import numpy as np

from pytest_conformal import certify

COVERS = ["cells", "whole", 0.9]


def generate_meshes(seed, row_count=300, sizes=(5, 60), noise=1.0, point_shape=()):
    """The error of `u` grows with the per-point input `x`, and `u_std` is its true scale."""
    rng = np.random.default_rng(seed)
    table = {"a": rng.uniform(1, 2, row_count), "x": [], "u": [], "u_pred": [], "u_std": []}
    for size in rng.integers(*sizes, row_count):
        x, center = rng.uniform(size=size), rng.uniform(3, 9, (size, *point_shape))
        std = 0.1 * (0.2 + x.reshape(-1, *[1] * len(point_shape))) + 0 * center
        row = x, center + noise * std * rng.normal(size=center.shape), center, std
        for name, values in zip(("x", "u", "u_pred", "u_std"), row, strict=True):
            table[name].append(values)
    return table


def pad_rows(rows, width=None):
    padded = np.full((len(rows), width or max(map(len, rows)), *rows[0].shape[1:]), np.nan)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def build_spec(calibration, test, **output_keys):
    return {
        "model": {"sha256": "ab" * 32},
        "inputs": {"a": {}, "x": {"variable_size": True}},
        "outputs": {"u": {"variable_size": True} | output_keys},
        "calibration": {"data": calibration},
        "splits": {"test": {"data": test, "coverage": "exchangeable"}},
    }


def certify_meshes(point_shape=(), cover="cells", score="absolute", transform="identity"):
    """Return the test table and the certificate, which are cached."""
    return _certify_meshes(point_shape, cover=cover, score=score, transform=transform)


@cache
def _certify_meshes(point_shape, **output_keys):
    calibration, test = (generate_meshes(seed, 500, point_shape=point_shape) for seed in (1, 2))
    return test, certify(build_spec(calibration, test, **output_keys))


def get_coverage(certificate, output="u"):
    messages = [case.message for case in certificate.cases if case.verdict == "error"]
    assert not messages, messages
    return next(metrics for case, metrics in certificate.coverage_cases if case.output == output)
