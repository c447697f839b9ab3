"""The grid of each derived output, which only a call of its function can show."""

import numpy as np

from pytest_conformal.conformal.grid import Grid
from pytest_conformal.resources import CALIBRATION
from pytest_conformal.scan.batch import iter_accepted_rows
from pytest_conformal.scan.columns import get_labelled_columns
from pytest_conformal.scan.reader import open_reader
from pytest_conformal.surrogate import Surrogate


def infer_derived_grids(surrogate: Surrogate) -> dict[str, Grid]:
    """Use the first batch of accepted labels. A cell that is NaN in all of its rows is masked."""
    spec, grids = surrogate.spec, {}
    reader = open_reader(surrogate, CALIBRATION, get_labelled_columns(spec))
    rows = next(iter_accepted_rows(reader, surrogate))
    values = {**rows.get_inputs(spec), **{name: rows.numbers[name] for name in spec.model_outputs}}
    for name in spec.derived_outputs:
        with np.errstate(all="ignore"):
            values |= surrogate.loader.load_derived(name, None).predict(values)
        if values[name].ndim > 1:
            grids[name] = Grid.from_empty_mask(np.isnan(values[name]).all(axis=0))
    return grids
