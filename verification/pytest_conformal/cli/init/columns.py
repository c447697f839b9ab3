"""Infer which columns are the model's inputs, and which are its labels."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pytest_conformal.cli.init.model_source import ModelSource
from pytest_conformal.cli.init.tables import ColumnArrays, compute_missing_mask
from pytest_conformal.errors import InputError, format_list
from pytest_conformal.io.names import match_names, strip_unit
from pytest_conformal.models.outputs import OutputLayout
from pytest_conformal.models.predictor import Predictor

_MAX_ERROR_RATIO = 0.7  # of the model's error to that of a constant prediction
_COMPONENTS = ("std", "lower", "upper")


@dataclass(frozen=True)
class ColumnRoles:
    inputs: list[str]
    outputs: list[str]


def split_column_names(arguments: list[str], column_names: list[str]) -> list[str]:
    """Split each argument at its commas, unless it is the name of a column."""
    name_lists = ([text] if text in column_names else text.split(",") for text in arguments)
    return [name.strip() for names in name_lists for name in names if name.strip()]


def match_declared_columns(model: ModelSource, column_names: list[str]) -> ColumnRoles:
    """Each list is empty unless the model, or its stored predictions, name all of its columns."""
    if model.is_stored:
        names = dict.fromkeys(map(strip_unit, column_names))
        outputs = [name for name in names if f"{name}_pred" in names or f"{name}_lower" in names]
        return ColumnRoles([], outputs)
    signature = model.signature
    stems = dict.fromkeys(
        name if name in column_names else _strip_component(name) for name in signature.output_names
    )
    output_count = signature.output_count if len(stems) == len(signature.output_names) else None
    return ColumnRoles(
        _match_tensors(signature.input_names, signature.input_count, column_names),
        _match_tensors([stem for stem in stems if stem], output_count, column_names),
    )


def match_components(
    output: str, outputs: list[str], result_names: Sequence[str], *, is_stored: bool
) -> dict[str, str]:
    """Return the result names of `output`'s quantiles, or else its std, and of its prediction."""
    matched_indices = match_names(outputs, result_names, "the model", "output").values()
    unmatched = [name for index, name in enumerate(result_names) if index not in matched_indices]
    matches = {}
    for component in _COMPONENTS:
        suffixed = [name for name in unmatched if name.lower().endswith(component)]
        if f"{output}_{component}" in unmatched:
            matches[component] = f"{output}_{component}"
        elif not is_stored and len(suffixed) == 1 and _strip_component(suffixed[0]) not in outputs:
            matches[component] = suffixed[0]
    selected = ("lower", "upper") if {"lower", "upper"} <= set(matches) else ("std",)
    components = {component: name for component, name in matches.items() if component in selected}
    remaining = [name for name in unmatched if not name.lower().endswith(_COMPONENTS)]
    if components and len(remaining) == 1 and not (is_stored or matched_indices):
        return {"prediction": remaining[0]} | components
    return components


def build_predictor(model: ModelSource, roles: ColumnRoles, sample: ColumnArrays) -> Predictor:
    assert model.build_predictor
    result_names = model.get_result_names(select_complete_rows(roles, sample)[0])
    component_names = {
        output: match_components(output, roles.outputs, result_names, is_stored=False)
        for output in roles.outputs
    }
    required_components = {
        output: [*components] if "lower" in components else ["prediction", *components]
        for output, components in component_names.items()
    }
    shapes = {output: sample[output].shape[1:] for output in roles.outputs}
    layout = OutputLayout.from_components(required_components, shapes, component_names)
    return model.build_predictor(roles.inputs, layout)


def select_complete_rows(
    roles: ColumnRoles, sample: ColumnArrays
) -> tuple[ColumnArrays, ColumnArrays]:
    """Return the inputs and labels of the rows with no missing input, or else of all rows."""
    complete_mask = ~np.any([compute_missing_mask(sample[name]) for name in roles.inputs], axis=0)
    row_mask = complete_mask if complete_mask.any() else ~complete_mask
    inputs = {name: sample[name][row_mask] for name in roles.inputs}
    return inputs, {name: sample[name][row_mask] for name in roles.outputs}


def infer_column_roles(
    model: ModelSource, known: ColumnRoles, unassigned_names: list[str], sample: ColumnArrays
) -> ColumnRoles:
    """Return the only assignment for which the model predicts the labels.

    Matching column counts alone would accept permuted columns.
    """
    if known.inputs and len(unassigned_names) == 1 and sample[unassigned_names[0]].dtype != object:
        return ColumnRoles(known.inputs, unassigned_names)
    matches, errors = [], []
    candidates = _list_candidate_roles(known, unassigned_names, sample)
    for roles in candidates:
        inputs, labels = select_complete_rows(roles, sample)
        try:
            if _has_predictive_skill(build_predictor(model, roles, sample).predict(inputs), labels):
                matches.append(roles)
        except InputError as error:
            errors.append(error)
    # A model with named outputs also matches a candidate that has some of its labels as inputs.
    matches = [
        roles
        for roles in matches
        if not any(set(roles.outputs) < set(other.outputs) for other in matches)
    ]
    if len(matches) == 1:
        return matches[0]
    signature, code = model.signature, "init-incompatible-columns"
    if matches:
        reason, code = f"{len(matches)} assignments match the model.", "init-ambiguous-columns"
    elif len(errors) < len(candidates):
        reason = "In the table's order, the model is not clearly more accurate than a constant."
        code = "init-no-skill"
    elif signature.input_count and signature.output_count and not known.inputs:
        reason = (
            f"The model has {signature.input_count} input(s) and "
            f"{signature.output_count} output(s)."
        )
    else:
        reason = f"In the table's order, {errors[-1]}" if errors else "There are too few columns."
    flags = [f"--{role}" for role, names in vars(known).items() if not names]
    raise InputError(
        "cannot infer the roles of these columns: "
        f"{format_list(map(shlex.quote, unassigned_names), 50) or 'none'}. "
        f"{reason} Pass {' and '.join(flags)}, in the model's order.",
        code=code,
    )


def _strip_component(name: str) -> str:
    stem, _, suffix = name.rpartition("_")
    return stem if suffix in _COMPONENTS else name


def _match_tensors(
    tensor_names: Sequence[str], value_count: int | None, column_names: list[str]
) -> list[str]:
    """Return the matching columns if every tensor is a scalar with the name of a column."""
    indices = match_names(tensor_names, column_names, "the tables", "column")
    is_complete = len(indices) == len(tensor_names) == (value_count or len(tensor_names))
    return [column_names[index] for index in indices.values()] if is_complete else []


def _list_candidate_roles(
    known: ColumnRoles, unassigned_names: list[str], sample: ColumnArrays
) -> list[ColumnRoles]:
    """Partition the columns in order, with or without string columns: labels last, or first."""
    numeric = [name for name in unassigned_names if sample[name].dtype != object]
    if known.inputs:
        output_lists = ([numeric] if len(numeric) > 1 else []) + [[name] for name in numeric]
        return [ColumnRoles(known.inputs, outputs) for outputs in output_lists]
    candidates = []
    for names in [numeric] if numeric == unassigned_names else [unassigned_names, numeric]:
        if known.outputs:
            candidates.append(ColumnRoles(names, known.outputs))
            continue
        for index in range(1, len(names)):
            head, tail = names[:index], names[index:]
            candidates += [ColumnRoles(head, tail), ColumnRoles(tail, head)]
    valid_outputs = {*numeric, *known.outputs}
    return [roles for roles in candidates if roles.inputs and set(roles.outputs) <= valid_outputs]


def _has_predictive_skill(predictions: ColumnArrays, labels: ColumnArrays) -> bool:
    for output, actual in labels.items():
        predicted = predictions.get(output)
        if predicted is None:
            predicted = (predictions[f"{output}_lower"] + predictions[f"{output}_upper"]) / 2
        finite_mask = np.isfinite(actual) & np.isfinite(predicted)
        if not finite_mask.any():
            return False
        actual = actual[finite_mask]
        errors = np.abs(actual - predicted[finite_mask])
        baseline_errors = np.abs(actual - np.median(actual))
        # The mean handles saturated labels, and the median handles heavy tails.
        if not any(
            average(errors) < _MAX_ERROR_RATIO * average(baseline_errors)
            for average in (np.mean, np.median)
        ):
            return False
    return True
