"""For `score: learned`: select calibration rows, and fit a scale model to their errors."""

from copy import replace
from fractions import Fraction

import numpy as np
from msgspec import UNSET

from pytest_conformal.arrays import (
    BoolArray,
    FloatArray,
    InputArrays,
    concatenate_rows,
)
from pytest_conformal.conformal.features import compute_feature_matrix, derive_features
from pytest_conformal.conformal.location_model_fit import fit_location_model
from pytest_conformal.conformal.scale_model import ScaleModel
from pytest_conformal.conformal.scale_model_fit import (
    compute_fit_fraction,
    compute_max_fit_rows,
    fit_scale_model,
)
from pytest_conformal.conformal.simultaneous import select_fit_rows
from pytest_conformal.ragged_arrays import format_size_column
from pytest_conformal.resources import CALIBRATION
from pytest_conformal.scan.batch import (
    ScoredBatch,
    iter_accepted_rows,
)
from pytest_conformal.scan.columns import get_content_columns, get_labelled_columns
from pytest_conformal.scan.executors import ScanExecutor
from pytest_conformal.scan.fit_rows import FitRows, limit_blas_threads
from pytest_conformal.scan.hashing import compute_row_hashes
from pytest_conformal.scan.point_scale_model import fit_point_scale_model
from pytest_conformal.scan.reader import open_reader
from pytest_conformal.scan.table_scan import TableScan
from pytest_conformal.surrogate import Surrogate


def fit_scale_models(
    surrogate: Surrogate, outputs: list[str], executor: ScanExecutor
) -> tuple[dict[str, ScaleModel], BoolArray]:
    """Return the models, and a mask of the accepted rows that can no longer set a threshold."""
    reader = open_reader(surrogate, CALIBRATION, get_labelled_columns(surrogate.spec))
    columns = get_content_columns(surrogate.spec)
    row_ids, row_hashes, group_ids = concatenate_rows(
        [
            (rows.compute_row_ids(), compute_row_hashes(rows, columns), rows.group_ids)
            for rows in iter_accepted_rows(reader, surrogate)
        ]
    )
    max_row_count = compute_max_fit_rows(surrogate.row_cell_count)
    fit_fraction = compute_fit_fraction(len(row_hashes), surrogate.spec.confidence)
    if group_ids is None:
        fraction = min(fit_fraction, Fraction(max_row_count, len(row_hashes)))
        reserved_mask = fit_mask = select_fit_rows(row_hashes, None, fraction)
    else:  # whole groups are reserved, even if only some of their rows are fitted
        reserved_mask = select_fit_rows(row_hashes, group_ids, fit_fraction)
        fraction = min(Fraction(1), Fraction(max_row_count, int(reserved_mask.sum())))
        fit_mask = reserved_mask.copy()
        fit_mask[reserved_mask] = select_fit_rows(row_hashes[reserved_mask], None, fraction)

    fit_rows = FitRows(TableScan(reader, surrogate, executor), row_ids[fit_mask])
    scale_models = {
        name: fit_point_scale_model(surrogate, name, fit_rows)
        for name in outputs
        if surrogate.methods[name].grid.is_variable
    }
    if not (outputs := [name for name in outputs if name not in scale_models]):
        return scale_models, reserved_mask

    output_sizes = set(map(format_size_column, surrogate.spec.variable_size_outputs))

    def extract_errors(
        batch: ScoredBatch,
    ) -> tuple[InputArrays, dict[str, tuple[FloatArray, FloatArray]]]:
        centers = {name: batch.outputs[name].prediction.point_prediction for name in outputs}
        errors = {
            name: (center, batch.outputs[name].labels - center) for name, center in centers.items()
        }
        return {n: values for n, values in batch.inputs.items() if n not in output_sizes}, errors

    inputs, errors = fit_rows.collect_columns(surrogate, extract_errors)
    features = tuple(derive_features(inputs))
    fit_group_ids = None if group_ids is None else group_ids[fit_mask]
    with limit_blas_threads():
        for name, (point_prediction, residuals) in errors.items():
            method = surrogate.methods[name]
            feature_matrix = compute_feature_matrix(features, inputs, point_prediction)
            location_model, remaining_residuals = None, residuals
            # For an array, the thresholds of each cell correct its mean bias.
            if method.score.tails != "symmetric" and not method.grid.shape:
                location_model, remaining_residuals = fit_location_model(
                    feature_matrix, point_prediction, residuals, fit_group_ids
                )
            scale_model = fit_scale_model(
                feature_matrix,
                point_prediction,
                np.abs(remaining_residuals),
                float(surrogate.spec.confidence),
                method.grid,
                fit_group_ids,
            )
            scale_models[name] = replace(
                scale_model, features=features, location_model=location_model or UNSET
            )
    return scale_models, reserved_mask
