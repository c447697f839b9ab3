"""Comparison of nested JSON values, with a tolerance for floats."""

import math


def find_differences(actual, expected, relative_tolerance, path=""):
    """Yield the path and both values of each leaf that differs."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        for key in actual.keys() | expected.keys():
            values = actual.get(key, "absent"), expected.get(key, "absent")
            yield from find_differences(*values, relative_tolerance, f"{path}/{key}")
    elif isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        for index, values in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(*values, relative_tolerance, f"{path}/{index}")
    elif isinstance(actual, float) and isinstance(expected, float):
        if not math.isclose(
            actual, expected, rel_tol=relative_tolerance, abs_tol=1e-3 * relative_tolerance
        ):
            yield path, actual, expected
    elif actual != expected:
        yield path, actual, expected
