"""Detects predictions that fit the labels better when swapped or converted to other units."""

import math
from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from typing import Literal

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.conformal.transforms import TRANSFORMS
from pytest_conformal.errors import format_list
from pytest_conformal.scan.results import Calibration, ScanResults
from pytest_conformal.stats.paired_tests import (
    evaluate_candidate,
    find_closer_predictions,
    select_screening_rows,
)

type Conversions = list[Callable[[FloatArray], FloatArray]]
_MAX_SWAP_COUNT = 12


@dataclass(frozen=True)
class OutputMismatch:
    kind: Literal["outputs-swapped", "wrong-units", "std-wrong-units"]
    description: str
    hint: str
    mean_error: float | None = None  # after the correction; None for std-wrong-units
    matching_output: str | None = None  # for outputs-swapped: the one whose prediction fits


def find_output_mismatches(results: ScanResults) -> dict[str, OutputMismatch]:
    calibration = results.calibration
    with np.errstate(all="ignore"):
        mismatches = {
            output: mismatch
            for output, candidate_outputs in _screen_candidate_outputs(results).items()
            if (
                mismatch := _find_prediction_mismatch(calibration, output, candidate_outputs)
                or _find_std_mismatch(calibration, output)
            )
        }
    swaps = {name: other for name in mismatches if (other := mismatches[name].matching_output)}
    hint = _format_swap_hint(results, swaps)
    return mismatches | {name: replace(mismatches[name], hint=hint) for name in swaps}


def _format_swap_hint(results: ScanResults, swaps: dict[str, str]) -> str:
    """The order of `outputs` has no effect on predictions that are matched by name."""
    spec, assignments = results.spec, []
    for output, other in swaps.items():
        names = results.surrogate.mappings[other].component_names
        keys = ", ".join(
            f"{component}: {spec.outputs[other].component_names.get(component, names[component])}"
            for component in results.surrogate.methods[output].score.required_components
            if component in names
        )
        assignments.append(f"`{{{keys}}}` in `outputs.{output}`")
    hint = f"{format_list(assignments, _MAX_SWAP_COUNT)}."
    if spec.has_stored_predictions:
        return f"Set {hint}"
    if any(settings.prediction for settings in spec.outputs.values()):
        hint = f"Set {hint}"
    else:
        hint = f"List `outputs` in the model's order. If the model names its outputs, set {hint}"
    return f"{hint} A wrong order of `inputs` can have the same effect."


def _screen_candidate_outputs(results: ScanResults) -> dict[str, list[str]]:
    """For each output, list the others of equal size that fit a subsample of its labels better."""
    sample = results.calibration.table.sample
    # A derived output can resemble one of the model's outputs without being swapped with it.
    methods = {name: results.surrogate.methods[name] for name in results.spec.model_outputs}
    candidates: dict[str, list[str]] = {name: [] for name in methods}
    for cell_count in {method.grid.cell_count for method in methods.values()}:
        names = [name for name in methods if methods[name].grid.cell_count == cell_count]
        if len(names) == 1:
            continue
        rows = select_screening_rows(len(sample), cell_count)
        predictions = (sample.outputs[name].prediction.point_prediction[rows] for name in names)
        physical_predictions = np.array(
            [
                methods[name].to_physical(values.ravel())
                for name, values in zip(names, predictions, strict=True)
            ]
        )
        for transform in {methods[name].transform for name in names}:
            indices = np.flatnonzero([methods[name].transform == transform for name in names])
            labels = np.array(
                [sample.outputs[names[index]].labels[rows].ravel() for index in indices]
            )
            transformed = TRANSFORMS[transform].forward(physical_predictions)
            closer = find_closer_predictions(labels, transformed, indices)
            for index, closer_indices in zip(indices, closer, strict=True):
                candidates[names[index]] = [names[other] for other in closer_indices]
    return candidates


def _find_prediction_mismatch(
    calibration: Calibration, output: str, candidate_outputs: list[str]
) -> OutputMismatch | None:
    """Return the hypothesis with the lowest mean error among the significant improvements."""
    table, output_count = calibration.table, len(calibration.predictor.outputs)
    labels = table.sample.outputs[output].labels
    predictions = table.sample.outputs[output].prediction.point_prediction
    rows = select_screening_rows(*labels.shape)
    screening_error = abs(labels[rows] - predictions[rows]).sum()
    confirmed = []
    for mismatch, values, conversions in _iter_hypotheses(calibration, output, candidate_outputs):
        candidate_error = abs(_apply_conversions(conversions, values[rows]) - labels[rows]).sum()
        if candidate_error < screening_error:
            mean_error = evaluate_candidate(
                labels,
                predictions,
                _apply_conversions(conversions, values),
                table.sample.group_ids,
                output_count * (output_count + 1),
                table.duplication_factor,
            )
            if mean_error is not None:
                confirmed.append(replace(mismatch, mean_error=mean_error))
    return min(confirmed, key=lambda mismatch: mismatch.mean_error or 0, default=None)


def _iter_hypotheses(
    calibration: Calibration, output: str, candidate_outputs: list[str]
) -> Iterator[tuple[OutputMismatch, FloatArray, Conversions]]:
    """Yield each possible mismatch, with predictions and their conversions to `output`'s units."""
    intervals, sample = calibration.predictor.outputs, calibration.table.sample
    method = intervals[output].method
    transform = TRANSFORMS[method.transform]
    for other in candidate_outputs:
        other_transform = TRANSFORMS[intervals[other].method.transform]
        mismatch = OutputMismatch(
            "outputs-swapped",
            f"The outputs may be swapped: the prediction for {other} fits {output} better",
            hint="",  # it depends on the other outputs: see `_format_swap_hint`
            matching_output=other,
        )
        conversions = (
            [] if other_transform is transform else [other_transform.inverse, transform.forward]
        )
        yield mismatch, sample.outputs[other].prediction.point_prediction, conversions

    def build_hypothesis(
        units: str, hint: str, conversion: Callable[[FloatArray], FloatArray]
    ) -> tuple[OutputMismatch, FloatArray, Conversions]:
        description = f"The model appears to return {output} {units}"
        predictions = sample.outputs[output].prediction.point_prediction
        return OutputMismatch("wrong-units", description, hint), predictions, [conversion]

    if method.transform == "identity":
        for name in ("log", "signed-log"):
            hint = f"Set `transform: {name}` and `returns: transformed`."
            yield build_hypothesis(f"in {name} units", hint, TRANSFORMS[name].inverse)
    elif method.returns == "transformed":
        hint = "Remove `returns: transformed`."
        yield build_hypothesis("in physical units", hint, transform.forward)
        if method.transform == "log":
            hint = "`log` is the natural logarithm: make the model return that."
            yield build_hypothesis("in base 10", hint, lambda values: values * math.log(10))
    else:
        units = f"with its {method.transform} transform applied"
        yield build_hypothesis(units, "Set `returns: transformed`.", transform.inverse)


def _find_std_mismatch(calibration: Calibration, output: str) -> OutputMismatch | None:
    """Test whether the std is in physical units although the output has a transform.

    The converted std must be closer to the errors, and give a significantly lower interval score.
    """
    method, table = calibration.get_interval(output).method, calibration.table
    if "std" not in method.score.required_components or method.transform == "identity":
        return None
    labels, prediction = (
        table.sample.outputs[output].labels,
        table.sample.outputs[output].prediction,
    )
    confidence = float(calibration.guarantee.confidence_level)
    errors, raw_std = np.abs(labels - prediction.point_prediction), prediction.scale
    assert raw_std is not None
    magnitudes = np.abs(method.to_physical(prediction.point_prediction))
    converted_std = method.to_transformed(magnitudes + raw_std) - method.to_transformed(magnitudes)

    def evaluate_std(std: FloatArray) -> tuple[float, FloatArray]:
        """Return the median of |log(error / std)|, and each cell's Winkler interval score."""
        ratios = np.where(errors > 0, errors / std, 0)
        half_widths = std * np.quantile(ratios, confidence, method="higher")
        interval_scores = half_widths + np.maximum(errors - half_widths, 0) / (1 - confidence)
        return float(np.median(np.abs(np.log(ratios)))), interval_scores

    raw_deviation, raw_scores = evaluate_std(raw_std)
    converted_deviation, converted_scores = evaluate_std(converted_std)
    group_ids = table.sample.group_ids
    converted_mean_score = evaluate_candidate(
        0 * errors,
        raw_scores,
        converted_scores,
        # One group per row, so that a few extreme widths do not dominate the test.
        np.arange(len(errors)) if group_ids is None else group_ids,
        len(calibration.predictor.outputs),
        table.duplication_factor,
    )
    if converted_mean_score is None or not converted_deviation < raw_deviation:
        return None
    divisor = "the prediction" if method.transform == "log" else "1 + |prediction|"
    return OutputMismatch(
        "std-wrong-units",
        f"The std of {output} appears to be in physical units, but is interpreted in "
        f"{method.transform} units, which makes the interval score "
        f"{raw_scores.mean() / converted_mean_score:.2g} times worse",
        f"Divide the std by {divisor}, or remove the transform.",
    )


def _apply_conversions(conversions: Conversions, values: FloatArray) -> FloatArray:
    for convert in conversions:
        values = convert(values)
    return values
