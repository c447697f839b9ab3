"""The keys that an output with `derived` cannot be combined with."""

from pytest_conformal.conformal.scores import CONFORMITY_SCORES
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.sections import Output
from pytest_conformal.spec.values import SpecValueError


def validate_derived_outputs(spec: Spec) -> None:
    for index, (name, output) in enumerate(spec.outputs.items()):
        key = ("outputs", name)
        if not output.derived:
            if output.files:
                problem = "requires `derived`. List the model's files in `model.files`."
                raise SpecValueError(problem, *key, "files", code="spec-missing-dependency")
            continue
        if index < max(len(spec.model_outputs), 1):
            problem = (
                f"is computed from the outputs that precede it, so list {name} after all of the "
                "model's outputs. There must be at least one."
            )
            raise SpecValueError(problem, *key, "derived", code="spec-derived-order")
        _validate_output_keys(name, output)
        if spec.is_uncalibrated:
            problem = (
                "cannot be combined with `calibration: none`, since the model has no interval of "
                f"its own for {name}. Add a calibration table, or remove {name}."
            )
            raise SpecValueError(problem, *key, "derived", code="spec-conflicting-keys")
        if columns := spec.variable_size_columns:
            problem = (
                f"cannot be combined with `variable_size`, which {columns[0]} has. "
                f"Make {name} an output of the model, and store its labels."
            )
            raise SpecValueError(problem, *key, "derived", code="spec-conflicting-keys")
        if spec.prove:
            problem = (
                f"cannot be combined with `outputs.{name}.derived`, since a proof covers only the "
                f"ONNX graph. Remove `prove`, or certify {name} in a second spec."
            )
            raise SpecValueError(problem, "prove", code="spec-conflicting-keys")
        for split_name, split in spec.splits.items():
            if name in split.where:
                problem = (
                    f"selects rows by a table's columns, but {name} has `derived`, so it is not "
                    f"one. To test coverage by ranges of {name}, replace this filter with "
                    f"`slices: {{by: {name}, min: 0.7}}`."
                )
                location = ("splits", split_name, "where", name)
                raise SpecValueError(problem, *location, code="spec-conflicting-keys")


def _validate_output_keys(name: str, output: Output) -> None:
    for key in (*output.component_names, *(["columns"] if output.columns else [])):
        problem = (
            "cannot be combined with `derived`, which computes both the label and the prediction. "
            f"Remove `{key}`."
        )
        raise SpecValueError(problem, "outputs", name, key, code="spec-conflicting-keys")
    if set(CONFORMITY_SCORES[output.score].required_components) != {"prediction"}:
        problem = (
            f"`{output.score}` needs the model's own uncertainty, but `derived` computes only a "
            "point prediction. Use `absolute` or `learned`."
        )
        raise SpecValueError(problem, "outputs", name, "score", code="spec-conflicting-keys")
