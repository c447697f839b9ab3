"""Calibrates the current model with the approved record's settings, to compare like with like."""

from copy import replace
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from pytest_conformal.conformal.scores import get_score
from pytest_conformal.errors import InputError
from pytest_conformal.records.schema import RecordData
from pytest_conformal.scan.calibration import calibrate_table
from pytest_conformal.scan.executors import ScanExecutor
from pytest_conformal.scan.results import Calibration
from pytest_conformal.spec.schema import Spec
from pytest_conformal.spec.tables import PacSettings
from pytest_conformal.surrogate import Surrogate


def get_interval_keys(output: str) -> set[str]:
    """Return the requirements that change the half-widths of one and the same model."""
    keys = {"confidence", "joint", "calibration.guarantee", "calibration.guarantee.probability"}
    return keys | {f"outputs.{output}.{key}" for key in ("transform", "cover", "tails")}


def can_restore_transform(spec: Spec, approved: RecordData, output: str) -> bool:
    """A value that the model returns in transformed units is tied to the spec's transform."""
    settings = spec.outputs[output]
    return settings.transform == approved.outputs[output].transform or (
        (spec.model.returns == "physical" or output in spec.derived_outputs)
        and "std" not in get_score(settings.score).required_components
    )


def can_restore_level(spec: Spec, approved: RecordData, output: str) -> bool:
    """Without a calibration table, a model's quantiles are one interval at one nominal level."""
    settings = spec.outputs[output]
    if not spec.is_uncalibrated or "lower" not in get_score(settings.score).required_components:
        return True
    tails = {settings.tails, approved.outputs[output].tails}
    has_same_sides = len(tails) == 1 or tails == {"symmetric", "equal"}
    return has_same_sides and float(spec.confidence) == approved.confidence


def recalibrate_as_approved(
    surrogate: Surrogate, approved: RecordData, executor: ScanExecutor
) -> Calibration:
    """Scan the calibration table again. Raises an InputError if it does not allow the settings."""
    source = replace(surrogate.source, spec=_restore_settings(surrogate.spec, approved))
    grids = {name: kind.grid for name, kind in surrogate.region.inputs.items()}
    grids |= {name: method.grid for name, method in surrogate.methods.items()}
    restored = Surrogate.from_manifest(replace(surrogate.manifest, source=source), grids)
    return calibrate_table(replace(restored, loader=surrogate.loader), {}, executor=executor)[0]


def _restore_settings(spec: Spec, approved: RecordData) -> Spec:
    assert spec.calibration
    requirements, outputs = approved.requirements, dict(spec.outputs)
    for name in outputs.keys() & approved.outputs.keys():
        if can_restore_transform(spec, approved, name):
            outputs[name] = _copy_section(
                outputs[name],
                transform=approved.outputs[name].transform,
                cover=requirements.get(f"outputs.{name}.cover"),
                tails=approved.outputs[name].tails,
            )
    guarantee = requirements.get("calibration.guarantee", "marginal")
    if probability := requirements.get("calibration.guarantee.probability"):
        guarantee = PacSettings.model_construct(probability=probability)
    if guarantee == "new-run" and not spec.calibration.grouping:
        message = "`guarantee: new-run` requires `calibration.group`."
        raise InputError(message, code="spec-missing-dependency")
    if spec.is_uncalibrated and approved.calibration:
        message = "They require a table, but the spec has `calibration: none`."
        if approved.joint or guarantee != "marginal" or any(o.cover for o in outputs.values()):
            raise InputError(message, code="spec-missing-dependency")
    return _copy_section(
        spec,
        confidence=Fraction(str(approved.confidence)),
        joint=approved.joint is not None,
        outputs=outputs,
        calibration=_copy_section(spec.calibration, guarantee=guarantee),
    )


def _copy_section[T: BaseModel](section: T, **updates: Any) -> T:
    """Unlike `model_copy`, this drops the values of cached properties."""
    values = {name: getattr(section, name) for name in type(section).model_fields}
    return section.model_construct(**values | updates)
