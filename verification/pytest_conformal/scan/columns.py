"""The columns that a spec reads from each kind of table."""

from collections.abc import Sequence
from dataclasses import replace

from pytest_conformal.conformal.scores import get_score
from pytest_conformal.io.tables import ColumnRequest
from pytest_conformal.spec.schema import Spec
from pytest_conformal.surrogate.output_mapping import get_component_names


def get_input_columns(spec: Spec) -> ColumnRequest:
    categorical = tuple(name for name, settings in spec.inputs.items() if settings.is_category)
    return ColumnRequest(
        tuple(name for name in spec.inputs if name not in categorical), categorical
    )


def get_labelled_columns(spec: Spec, slice_columns: Sequence[str] = ()) -> ColumnRequest:
    inputs = get_input_columns(spec)
    outputs = [*spec.model_outputs, *_get_stored_columns(spec)]
    numeric = [*inputs.numeric, *outputs]
    categorical = [*inputs.categorical]
    if spec.guard:
        numeric += spec.guard.box or ()
        categorical += [spec.guard.column] if spec.guard.column else []
    if spec.calibration and (by := spec.calibration.by):
        (categorical if by.edges is None else numeric).append(by.column)
    optional = get_optional_columns(spec) if spec.has_stored_predictions else frozenset()
    return ColumnRequest(
        tuple(numeric),
        tuple(categorical),
        tuple(name for name in slice_columns if name not in spec.derived_outputs),
        optional,
        outputs=frozenset(outputs),
    )


def get_unlabelled_columns(spec: Spec, group_column: str | None) -> ColumnRequest:
    """If the spec has inputs, stored predictions are optional too."""
    columns = get_labelled_columns(spec)
    return replace(
        columns,
        numeric=tuple(name for name in columns.numeric if name not in spec.outputs),
        categorical=(*columns.categorical, *filter(None, [group_column])),
        optional=frozenset(_get_stored_columns(spec)) if spec.inputs else columns.optional,
    )


def get_optional_columns(spec: Spec) -> frozenset[str]:
    """A point prediction is optional if the score does not need it, unless the spec names it."""
    return frozenset(
        get_component_names(spec, name)["prediction"]
        for name, output in spec.outputs.items()
        if "prediction" not in get_score(output.score).required_components and not output.prediction
    )


def get_variable_size_columns(spec: Spec) -> frozenset[str]:
    outputs = spec.variable_size_outputs if spec.has_stored_predictions else ()
    stored = (name for output in outputs for name in get_component_names(spec, output).values())
    return frozenset((*spec.variable_size_columns, *stored))


def get_identity_columns(spec: Spec) -> list[str]:
    """The columns that identify a sample: the inputs, or else the labels and predictions."""
    return list(spec.inputs) or get_content_columns(spec)


def get_content_columns(spec: Spec) -> list[str]:
    """The inputs, the labels, and one stored prediction for each output."""
    outputs = spec.model_outputs if spec.has_stored_predictions else ()
    stored = (get_component_names(spec, name) for name in outputs)
    predictions = (names.get("lower", names["prediction"]) for names in stored)
    return [*spec.inputs, *spec.model_outputs, *predictions]


def _get_stored_columns(spec: Spec) -> list[str]:
    outputs = spec.model_outputs if spec.has_stored_predictions else ()
    return [name for output in outputs for name in get_component_names(spec, output).values()]
