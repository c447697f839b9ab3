"""Axis labels and value rounding that all plots share."""

import numpy as np
from numpy.typing import ArrayLike

COVERAGE_LABEL = "coverage (fraction of rows)"


def round_values(values: ArrayLike) -> tuple[float, ...]:
    """Return Python floats with 7 significant digits."""
    return tuple(float(f"{value:.7g}") for value in np.asarray(values).tolist())


def format_axis_label(name: str, unit: str | None) -> str:
    return f"{name} ({unit})" if unit else name
