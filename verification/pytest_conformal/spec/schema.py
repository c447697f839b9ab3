"""The top-level keys of a spec, and the values derived from them."""

from fractions import Fraction
from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from pytest_conformal.spec.sections import (
    ClosedLoop,
    GuardSection,
    Input,
    ModelSection,
    Output,
    Robustness,
    Search,
    Waiver,
)
from pytest_conformal.spec.tables import CalibrationTable, Claim, Split, Table
from pytest_conformal.spec.values import (
    Boolean,
    Confidence,
    Names,
    NonNegative,
    Probability,
    Range,
    Section,
    SpecValueError,
    Text,
    describe_value,
    ensure_list,
    make_choice_validator,
    parse_confidence_levels,
    validate_choice,
    validate_unique_names,
)
from pytest_conformal.stats.coverage_counts import LOWER_BOUND_ALPHA
from pytest_conformal.stats.rank import compute_default_required_coverage
from pytest_conformal.stats.slicing import compute_min_slice_coverage

JOINT = "joint"  # the target name of a claim about all outputs simultaneously


def _parse_format_version(value: object) -> int:
    if value != "1":
        problem = f"this release reads format 1; got {describe_value(value)}. Set 1, or upgrade."
        raise SpecValueError(problem, code="spec-unsupported-version")
    return 1


def _normalize_columns(value: object) -> object:
    """Convert a name, a list of names or a mapping to a mapping from name to settings."""
    if isinstance(value, dict):
        return {name: {} if settings is None else settings for name, settings in value.items()}
    names = ensure_list(value)
    for index, name in enumerate(names):
        if not isinstance(name, str):
            problem = f"expected a name; got {describe_value(name)}. For settings, remove the `-`."
            raise SpecValueError(problem, index, code="spec-wrong-type")
    return {name: {} for name in validate_unique_names(tuple(names))}


class _UnlimitedDomain(dict[str, object]):
    """The value of `domain: none`. Like an omitted `domain`, it has no box to search."""


def _parse_domain(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return _UnlimitedDomain() if value == "none" else handler(value)


class _CalibrationSplit(Split):
    """The only split under `splits: none`: the calibration table itself."""


def _parse_splits(
    value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> object:
    if not isinstance(value, str):
        return handler(value)
    validate_choice(value, "none")
    if not (calibration := info.data.get("calibration")) or "confidence" not in info.data:
        raise SpecValueError("`none` requires `calibration`.", code="spec-missing-dependency")
    settings = {name: getattr(calibration, name) for name in Table.model_fields}
    claim = Claim("band", (compute_default_required_coverage(info.data["confidence"]), 1))
    return {"calibration": _CalibrationSplit.model_construct(**settings, coverage=claim)}


def _parse_training(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return None if value == "none" else handler(value)


class _NoCalibration(CalibrationTable):
    """The value of `calibration: none`. It has no data, and the default of every other key."""


def _parse_calibration(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    return _NoCalibration.model_construct(data=()) if value == "none" else handler(value)


class Spec(Section):
    """The requirements on one model's prediction intervals."""

    conformal: Annotated[
        Literal[1], BeforeValidator(_parse_format_version, json_schema_input_type=Literal[1, "1"])
    ]
    """The format version."""
    name: Text = ""
    """Unique within a pytest session. By default, the file's stem."""
    use: Text | None = None
    """The model's intended use. The report shows it beside the verdict."""
    labels: Text | None = None
    """What produced the true values, such as a code and its settings. The report shows it."""
    model: ModelSection
    inputs: Annotated[
        dict[Text, Input],
        BeforeValidator(_normalize_columns, json_schema_input_type=Names | dict[str, Input | None]),
    ] = {}
    """Input columns, in the model's order."""
    outputs: Annotated[
        dict[Text, Output],
        BeforeValidator(
            _normalize_columns, json_schema_input_type=Names | dict[str, Output | None]
        ),
    ] = {}
    """Label columns, in the model's order."""
    no_interval: Text | None = None
    """The reason why this model has no prediction interval."""
    confidence: Confidence = Field(default_factory=lambda: Fraction(9, 10))
    """The nominal coverage of the prediction interval. 0.9 by default. In a list of levels, the
    first is the default."""
    false_alarm: Probability = 0.01
    """The probability that this spec rejects a valid calibration."""
    joint: Boolean = False
    """Calibrate for simultaneous coverage of all outputs."""
    training: Annotated[
        Table | None, WrapValidator(_parse_training, json_schema_input_type=Table | Literal["none"])
    ] = None
    """Only checked for overlap. `none` states that the model never saw the other tables."""
    calibration: Annotated[
        CalibrationTable | None,
        WrapValidator(
            _parse_calibration, json_schema_input_type=CalibrationTable | Literal["none"] | None
        ),
    ] = None
    """The table that sets the width of the intervals; or `none`, to test the model's own."""
    splits: Annotated[
        dict[Text, Split],
        WrapValidator(_parse_splits, json_schema_input_type=dict[Text, Split] | Literal["none"]),
    ] = {}
    """Held-out tables; or `none`, to certify from the calibration table alone."""
    guard: GuardSection | None = None
    domain: Annotated[
        dict[Text, Range],
        WrapValidator(_parse_domain, json_schema_input_type=dict[Text, Range] | Literal["none"]),
    ] = {}
    """The input box that is served, and that `bounds` and `robustness` search. By default the
    tested range is served; `none` serves any input and prediction."""
    robustness: Robustness | None = None
    prove: Annotated[
        tuple[
            Annotated[
                Literal["bounds", "robustness"], make_choice_validator("bounds", "robustness")
            ],
            ...,
        ],
        BeforeValidator(ensure_list, json_schema_input_type=Names),
    ] = ()
    """The properties that require a proof in addition to a search."""
    search: Search = Field(default_factory=lambda: Search.model_construct())
    closed_loop: ClosedLoop | None = None
    max_widening: NonNegative = 0.1
    """The maximum relative increase of a half-width over that of the approved record."""
    waivers: tuple[Waiver, ...] = ()
    _extra_levels: tuple[Fraction, ...] = ()

    @model_validator(mode="wrap")
    @classmethod
    def _store_extra_levels(cls, keys: object, handler: ModelWrapValidatorHandler[Self]) -> Self:
        spec = handler(keys)
        if isinstance(keys, dict) and "confidence" in keys:
            spec._extra_levels = parse_confidence_levels(keys["confidence"])[1:]
        return spec

    @property
    def confidence_levels(self) -> tuple[Fraction, ...]:
        """All levels. The first is `confidence`."""
        return self.confidence, *self._extra_levels

    @cached_property
    def extra_levels(self) -> dict[Fraction, LevelSpec]:
        """The requirements at each level but the first."""
        return {level: LevelSpec.from_spec(self, level) for level in self._extra_levels}

    @property
    def has_stored_predictions(self) -> bool:
        """Whether predictions are read from the tables, so that there is no model to call."""
        return self.model.sha256 is not None

    @property
    def is_uncalibrated(self) -> bool:
        """True under `calibration: none`."""
        return isinstance(self.calibration, _NoCalibration)

    @property
    def variable_size_inputs(self) -> list[str]:
        return [name for name, settings in self.inputs.items() if settings.variable_size]

    @property
    def variable_size_outputs(self) -> list[str]:
        return [name for name, settings in self.outputs.items() if settings.variable_size]

    @property
    def variable_size_columns(self) -> list[str]:
        return [*self.variable_size_inputs, *self.variable_size_outputs]

    @property
    def has_tested_ranges(self) -> bool:
        """False under `domain: none`."""
        return not isinstance(self.domain, _UnlimitedDomain)

    @property
    def has_held_out_data(self) -> bool:
        """False for `splits: none`, whose only split is the calibration table."""
        return not isinstance(self.splits.get("calibration"), _CalibrationSplit)

    @property
    def lower_bound_alpha(self) -> float:
        """Without held-out data, the lower bounds of all outputs and levels hold together."""
        bound_count = len(self.targets) * len(self.confidence_levels)
        return LOWER_BOUND_ALPHA / (1 if self.has_held_out_data else bound_count)

    @property
    def held_out_splits(self) -> dict[str, Split]:
        return self.splits if self.has_held_out_data else {}

    @cached_property
    def model_outputs(self) -> dict[str, Output]:
        """The outputs that the model predicts, and whose labels are table columns."""
        return {name: output for name, output in self.outputs.items() if not output.derived}

    @cached_property
    def derived_outputs(self) -> dict[str, Output]:
        return {name: output for name, output in self.outputs.items() if output.derived}

    @cached_property
    def targets(self) -> tuple[str, ...]:
        """The names that `confidence` applies to: each output, or JOINT."""
        return (JOINT,) if self.joint else tuple(self.outputs)

    @cached_property
    def case_alpha(self) -> float:
        """The significance level of each statistical test: `false_alarm`, Bonferroni-corrected.

        It depends only on the spec, not on the data or on which cases are selected.
        """
        case_count = len(self.confidence_levels) * sum(
            claim.is_statistical for claims in self._claims.values() for claim in claims.values()
        )
        for name, split in self.splits.items():
            case_count += len(self.targets) if split.stated_slices else 0
            case_count += sum(
                bool(self.get_min_slice_coverage(name, target)) for target in self._claims[name]
            )
        return self.false_alarm / max(case_count, 1)

    def is_pointwise(self, target: str) -> bool:
        return target in self.outputs and self.outputs[target].is_pointwise

    def get_claims(self, split: str) -> dict[str, Claim]:
        """Return the claim for each output, and for JOINT if `joint` is set."""
        return self._claims[split]

    def get_required_coverage(self, split: str, target: str) -> float | None:
        """Return the minimum for the lower confidence bound, or None if there is no claim."""
        table, claim = self.splits[split], self.get_claims(split)[target]
        # In a mapping with other claims, `measured` exempts an output from `demonstrate`.
        is_exempt = (split in self._splits_with_claims and not table.stated_slices) or (
            self.joint and target != JOINT
        )
        if claim.kind == "measured" and is_exempt:
            return None
        default = compute_default_required_coverage(self.confidence)
        if table.demonstrate or claim.is_statistical:
            return table.demonstrate or default
        if claim.band[0]:
            return min(default, claim.band[0])
        return min(default, table.stated_slices.min) if table.stated_slices else None

    def get_min_slice_coverage(self, split: str, target: str) -> float:
        """Return the minimum for the default slices, or 0 if they are not tested.

        It never exceeds what the spec requires of the whole split or of its stated slices.
        """
        table = self.splits[split]
        if table.slices == "none":
            return 0
        return min(
            compute_min_slice_coverage(self.confidence),
            self.get_required_coverage(split, target) or 0,
            table.stated_slices.min if table.stated_slices else 1,
        )

    def has_required_coverage(self, split: str) -> bool:
        """Return whether any target has a required coverage on `split`."""
        targets = self.get_claims(split)
        return any(self.get_required_coverage(split, target) is not None for target in targets)

    @cached_property
    def _claims(self) -> dict[str, dict[str, Claim]]:
        defaults = dict.fromkeys([*self.outputs, *self.targets], Claim("measured"))

        def expand_claims(coverage: Claim | dict[str, Claim]) -> dict[str, Claim]:
            return coverage if isinstance(coverage, dict) else dict.fromkeys(self.targets, coverage)

        return {
            name: defaults | expand_claims(split.coverage) for name, split in self.splits.items()
        }

    @cached_property
    def _splits_with_claims(self) -> set[str]:
        return {
            split
            for split, claims in self._claims.items()
            if any(claim.kind != "measured" for claim in claims.values())
        }


class LevelSpec(Spec):
    """A spec at one of its extra confidence levels.

    Fixed bands, `demonstrate` and slices apply to the first level only. Wherever that level has a
    claim, this one must demonstrate its own default required coverage.
    """

    _parent: Spec

    @classmethod
    def from_spec(cls, parent: Spec, level: Fraction) -> Self:
        splits = {
            name: split.model_copy(update={"demonstrate": None, "slices": None})
            for name, split in parent.splits.items()
        }
        values = {name: getattr(parent, name) for name in Spec.model_fields}
        values.update(confidence=level, splits=splits)
        spec = cls.model_construct(**values)
        spec._parent = parent
        return spec

    @cached_property
    def case_alpha(self) -> float:
        return self._parent.case_alpha

    def get_claims(self, split: str) -> dict[str, Claim]:
        return {
            target: claim if claim.is_statistical else Claim("measured")
            for target, claim in self._parent.get_claims(split).items()
        }

    def get_required_coverage(self, split: str, target: str) -> float | None:
        if self._parent.get_required_coverage(split, target) is None:
            return None
        return compute_default_required_coverage(self.confidence)

    def get_min_slice_coverage(self, split: str, target: str) -> float:
        return 0
