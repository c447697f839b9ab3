"""Validation rules that involve more than one section of a spec."""

from collections.abc import Iterable

from pytest_conformal.conformal.scores import get_score
from pytest_conformal.errors import format_list, suggest_name
from pytest_conformal.spec.derived import validate_derived_outputs
from pytest_conformal.spec.schema import JOINT, Spec
from pytest_conformal.spec.values import SpecValueError, describe_value
from pytest_conformal.spec.variable_size import validate_variable_size
from pytest_conformal.stats.rank import compute_default_required_coverage

_INTERVAL_KEYS = ("calibration", "splits", "training", "joint", "robustness", "closed_loop")
_MAX_NAME_BYTES = 200


def validate_consistency(spec: Spec) -> None:
    _validate_name(spec.name)
    validate_derived_outputs(spec)
    validate_variable_size(spec)
    if spec.no_interval:
        _validate_no_interval(spec, spec.no_interval)
    else:
        _validate_claims(spec)
    if not spec.has_held_out_data:
        _validate_single_table(spec)
    if spec.is_uncalibrated:
        _validate_uncalibrated(spec)
    _validate_model(spec)
    _validate_serving_columns(spec)
    _validate_column_types(spec)
    _validate_searches(spec)


def _validate_name(name: str) -> None:
    is_unsafe = name.startswith(".") or any(c in "/\\:" or not c.isprintable() for c in name)
    if is_unsafe or len(name.encode(errors="replace")) > _MAX_NAME_BYTES:
        problem = (
            f"is used as a directory name, so it must be printable and at most {_MAX_NAME_BYTES} "
            f"bytes, with no / \\ or : and no leading dot; got {describe_value(name)}."
        )
        raise SpecValueError(problem, "name", code="spec-invalid-name")


def _validate_no_interval(spec: Spec, reason: str) -> None:
    if reason.lower() in ("true", "false", "yes", "no"):
        problem = (
            f"expected a reason, not a boolean; got '{reason}'. "
            "Remove the key if the model has a prediction interval."
        )
        raise SpecValueError(problem, "no_interval", code="spec-wrong-type")
    if keys := [key for key in _INTERVAL_KEYS if getattr(spec, key)]:
        problem = (
            "cannot be combined with `no_interval`. "
            f"Remove {', '.join(f'`{key}`' for key in keys)}, or remove `no_interval`."
        )
        raise SpecValueError(problem, keys[0], code="spec-conflicting-keys")


def _validate_claims(spec: Spec) -> None:
    for required_key in ("outputs", "calibration", "splits"):
        if not getattr(spec, required_key):
            problem = (
                "is missing or empty, so nothing would be checked. Add it. For a model without "
                "labels, set `no_interval: <reason>`, and omit `calibration` and `splits`."
            )
            raise SpecValueError(problem, required_key, code="spec-missing-key")
    for level in spec.extra_levels:
        if not compute_default_required_coverage(level):
            problem = (
                f"an extra level must exceed 0.1 for a claim to be tested; got {float(level)}."
            )
            raise SpecValueError(problem, "confidence", code="spec-out-of-range")
    if spec.joint and JOINT in spec.outputs:
        problem = f"the name '{JOINT}' is reserved when `joint` is true. Rename the output."
        raise SpecValueError(problem, "outputs", JOINT, code="spec-reserved-name")
    for name, split in spec.splits.items():
        if not isinstance(split.coverage, dict):
            continue
        key = ("splits", name, "coverage")
        _validate_references(split.coverage, [*spec.outputs, *spec.targets], "an output", *key)
        if missing := [target for target in spec.targets if target not in split.coverage]:
            problem = f"has no entry for {format_list(missing)}. Add a claim or `measured`."
            raise SpecValueError(problem, *key, code="spec-missing-claim")
        for output, claim in split.coverage.items():
            if claim.is_statistical and output not in spec.targets:
                problem = (
                    f"with `joint`, only the '{JOINT}' coverage can be {claim}. "
                    "Use [low, high] or `measured` for a single output."
                )
                raise SpecValueError(problem, *key, output, code="spec-conflicting-keys")
    if not any(map(spec.has_required_coverage, spec.splits)):
        problem = (
            "every `coverage` is `measured` or has a lower bound of 0, so nothing would be "
            "certified. Set `exchangeable` or [low, high] on at least one split."
        )
        raise SpecValueError(problem, "splits", code="spec-nothing-claimed")


def _validate_single_table(spec: Spec) -> None:
    """The bound is valid only if one threshold is all that is chosen from the table's rows."""
    assert spec.calibration
    if "training" not in spec.model_fields_set:
        problem = (
            "`none` requires `training`: the training table, or `training: none` to state that "
            "the model never saw the calibration table."
        )
        raise SpecValueError(problem, "splits", code="spec-missing-dependency")
    is_used_by_key: dict[tuple[str, ...], object] = {
        ("joint",): spec.joint,
        ("calibration", "by"): spec.calibration.by,
        ("calibration", "toward"): spec.calibration.toward,
    }
    for name, output in spec.outputs.items():
        is_used_by_key["outputs", name, "by"] = output.by
        is_used_by_key["outputs", name, "cover"] = output.cover
        is_used_by_key["outputs", name, "tails"] = output.tails == "equal"
        is_used_by_key["outputs", name, "score"] = get_score(output.score).needs_scale_model
    for key, is_used in is_used_by_key.items():
        if is_used:
            problem = (
                "cannot be combined with `splits: none`, because it fits more than one threshold "
                "to the rows that would test it. Remove it, or add a test split."
            )
            raise SpecValueError(problem, *key, code="spec-conflicting-keys")


def _validate_uncalibrated(spec: Spec) -> None:
    def make_error(subject: str, *key: str) -> SpecValueError:
        problem = f"{subject} requires a calibration table, but the spec has `calibration: none`."
        hint = "Add a test split" if key == ("splits",) else f"Remove `{key[-1]}`"
        if key[-1] == "score":
            hint = (
                "Set `score: normalized` if the model gives a standard deviation, or "
                "`score: quantile` if it gives a lower and an upper bound"
            )
        return SpecValueError(f"{problem} {hint}.", *key, code="spec-conflicting-keys")

    if spec.joint:
        raise make_error("`joint`", "joint")
    if not spec.has_held_out_data:
        raise make_error("`splits: none`", "splits")
    for name, output in spec.outputs.items():
        if not get_score(output.score).has_nominal_interval:
            raise make_error(f"`score: {output.score}`", "outputs", name, "score")
        if spec.extra_levels and "lower" in get_score(output.score).required_components:
            problem = (
                f"lists several levels, but under `calibration: none` the quantiles of {name} are "
                "one interval. Keep only their level."
            )
            raise SpecValueError(problem, "confidence", code="spec-conflicting-keys")
        if output.by:
            raise make_error("`by`", "outputs", name, "by")
        if output.cover not in (None, "cells"):
            raise make_error(f"`cover: {output.cover}`", "outputs", name, "cover")


def _validate_model(spec: Spec) -> None:
    guard = spec.guard
    calls_code = not spec.has_stored_predictions or (guard and (guard.python or guard.fallback))
    if calls_code and not spec.inputs and (spec.calibration or spec.domain):
        problem = "is missing. List the input columns in the model's order."
        raise SpecValueError(problem, "inputs", code="spec-missing-key")
    for name, output in spec.outputs.items():
        key = ("outputs", name)
        for component, column in output.component_names.items():
            if spec.has_stored_predictions and column in spec.outputs:
                problem = f"'{column}' is a label column. Name a column of predictions."
                raise SpecValueError(problem, *key, component, code="spec-label-as-input")
        if spec.joint and output.cover == "cells":
            problem = "`joint` covers entire rows, so use `whole` or a fraction, not `cells`."
            raise SpecValueError(problem, *key, "cover", code="spec-conflicting-keys")
        if spec.joint and output.by:
            problem = (
                "`joint` has one threshold for all outputs. Replace this `by` with "
                "`calibration.by`, which bins by a column."
            )
            raise SpecValueError(problem, *key, "by", code="spec-conflicting-keys")


def _validate_serving_columns(spec: Spec) -> None:
    """Labels are unavailable at serving time, so no serving component may read one."""
    columns_by_key: dict[tuple[str, ...], Iterable[str | None]] = {("inputs",): spec.inputs}
    if spec.guard:
        columns_by_key[("guard",)] = [*(spec.guard.box or ()), spec.guard.column]
    if spec.calibration and spec.calibration.by:
        columns_by_key["calibration", "by"] = [spec.calibration.by.column]
    if spec.calibration:
        columns_by_key["calibration", "where"] = spec.calibration.where
    for key, columns in columns_by_key.items():
        if labels := [column for column in columns if column and column in spec.outputs]:
            problem = f"'{labels[0]}' is a label, so it is unknown at serving time. Use an input."
            raise SpecValueError(problem, *key, code="spec-label-as-input")


def _validate_column_types(spec: Spec) -> None:
    """A column has one type at serving time: numeric, categorical or the guard's boolean."""
    guard, bins = spec.guard, spec.calibration.by if spec.calibration else None
    key_by_numeric_column: dict[str, tuple[str, ...]] = {}
    if guard and guard.box:
        key_by_numeric_column = {name: ("guard", "box", name) for name in guard.box}
    if bins and bins.edges:
        key_by_numeric_column[bins.column] = ("calibration", "by", "edges")
    for name, key in key_by_numeric_column.items():
        if name in spec.inputs and spec.inputs[name].is_category:
            problem = f"requires numbers, but {name} has `type: category`. Remove one of them."
            raise SpecValueError(problem, *key, code="spec-conflicting-keys")
    if guard and bins and guard.column == bins.column:
        problem = (
            f"{bins.column} is also `guard.column`, so all accepted rows are in one bin. "
            "Remove `by`."
        )
        raise SpecValueError(problem, "calibration", "by", code="spec-conflicting-keys")


def _validate_searches(spec: Spec) -> None:
    for key in ("robustness", "closed_loop", "domain"):
        if getattr(spec, key) and spec.has_stored_predictions:
            problem = (
                "requires a callable model, but this spec has stored predictions. "
                f"Replace `model.sha256` with `model.onnx` or `model.python`, or remove `{key}`."
            )
            raise SpecValueError(problem, key, code="spec-requires-model")
    if spec.robustness and not spec.domain:
        raise _make_dependency_error("`domain`, the input box to search", "robustness")
    if "robustness" in spec.prove and not spec.robustness:
        raise _make_dependency_error("`robustness`, which defines the property to prove", "prove")
    if spec.prove and not spec.domain:
        raise _make_dependency_error("`domain`, the input box of the proof", "prove")
    if spec.domain:
        numeric_inputs = [name for name, column in spec.inputs.items() if not column.is_category]
        _validate_references(spec.domain, numeric_inputs, "a numeric input", "domain")
        if missing := [name for name in numeric_inputs if name not in spec.domain]:
            problem = f"requires a range for {format_list(missing)}."
            raise SpecValueError(problem, "domain", code="spec-missing-key")
        if not spec.outputs:
            raise _make_dependency_error("`outputs`, the values to check", "domain")
    elif spec.no_interval and any(output.bounds for output in spec.outputs.values()):
        raise _make_dependency_error("`domain`, as there is no table to check `bounds`", "outputs")
    if spec.guard and (spec.domain or spec.closed_loop):
        _validate_references(spec.guard.box or (), spec.inputs, "an input", "guard", "box")
        if spec.guard.column and spec.closed_loop:
            requirement = "a `box` or `python` guard, which can evaluate new inputs"
            raise _make_dependency_error(requirement, "closed_loop")


def _make_dependency_error(requirement: str, key: str) -> SpecValueError:
    return SpecValueError(f"requires {requirement}.", key, code="spec-missing-dependency")


def _validate_references(
    names: Iterable[str], defined_names: Iterable[str], kind: str, *key: str
) -> None:
    choices = dict.fromkeys(defined_names)
    for name in names:
        if name not in choices:
            problem = f"'{name}' is not {kind}. {suggest_name(name, choices)}"
            raise SpecValueError(problem, *key, name, code="spec-unknown-name")
