"""The spec sections that refer to a table, and the coverage claims on a split."""

import operator
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from pytest_conformal.errors import suggest_name
from pytest_conformal.spec.values import (
    Boolean,
    Edges,
    Names,
    NumberOrTime,
    Probability,
    Proportion,
    Section,
    SpecValueError,
    Text,
    describe_value,
    make_choice_validator,
    parse_proportion,
    validate_choice,
    validate_order,
    validate_pair,
)

ClaimKind = Literal["exchangeable", "conservative", "measured"]
_CLAIM_KINDS: tuple[ClaimKind, ...] = ("exchangeable", "conservative", "measured")


@dataclass(frozen=True)
class Claim:
    """The requirement on a split's coverage."""

    kind: ClaimKind | Literal["band"]
    band: tuple[float, float] = (0.0, 1.0)

    @property
    def is_statistical(self) -> bool:
        """Whether a hypothesis test decides the claim."""
        return self.kind in ("exchangeable", "conservative")

    def __str__(self) -> str:
        return f"[{self.band[0]:g}, {self.band[1]:g}]" if self.kind == "band" else self.kind


def _parse_claim(value: object) -> Claim:
    if isinstance(value, list):
        validate_pair(value)
        band = validate_order((parse_proportion(value[0]), parse_proportion(value[1])))
        return Claim("measured") if band == (0, 1) else Claim("band", band)
    for kind in _CLAIM_KINDS:
        if value == kind:
            return Claim(kind)
    hint = suggest_name(str(value), _CLAIM_KINDS)
    problem = f"expected [low, high] or a keyword; got {describe_value(value)}. {hint}"
    raise SpecValueError(problem, code="spec-unknown-choice")


def _parse_claims(value: object) -> Claim | dict[str, Claim]:
    if not isinstance(value, dict):
        return _parse_claim(value)
    claims = {}
    for output, raw_claim in value.items():
        try:
            claims[output] = _parse_claim(raw_claim)
        except SpecValueError as error:
            raise SpecValueError(str(error), output, code=error.code) from None
    return claims


_RawClaim = ClaimKind | tuple[Proportion, Proportion]
Claims = Annotated[
    Claim | dict[str, Claim],
    PlainValidator(_parse_claims, json_schema_input_type=_RawClaim | dict[str, _RawClaim]),
]


class Selection(Section):
    values: Names | None = None
    """Keep the rows that have one of these values."""
    min: NumberOrTime | None = None
    """A number or a date."""
    max: NumberOrTime | None = None

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        if (self.values is None) == (self.min is None and self.max is None):
            problem = "requires either a list of values or a range (`min`, `max`), but not both."
            raise SpecValueError(problem, code="spec-exactly-one-key")
        return self


class Group(Section):
    column: Text | None = None
    """The column of group ids."""
    each: Annotated[Literal["file"], make_choice_validator("file")] | None = None
    """Treat each file as one group."""
    scope: Annotated[Literal["all", "table"], make_choice_validator("all", "table")] = "all"
    """Use `table` if group ids are unique only within a table."""

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        self.require_exactly_one("column", "each")
        return self


def _allow_shorthand(key: str, input_type: object) -> BeforeValidator:
    """Accept a bare value in place of the mapping `{key: value}`."""
    return BeforeValidator(
        lambda value: value if isinstance(value, dict) else {key: value},
        json_schema_input_type=input_type,
    )


def _parse_group(value: object) -> object:
    if value == "none":
        return value
    return Group.model_validate(value if isinstance(value, dict) else {"column": value})


class Table(Section):
    data: Names
    """A file, a glob pattern or a list of them, relative to the spec."""
    rows: Names = ()
    """The dimensions that become rows."""
    where: dict[Text, Annotated[Selection, _allow_shorthand("values", Names | Selection)]] = {}
    """Keep only the rows that match."""
    group: Annotated[
        Group | Literal["none"] | None,
        BeforeValidator(_parse_group, json_schema_input_type=Text | Group),
    ] = None
    """The column of group ids, such as simulation runs; or `none` if rows are independent."""
    drop_missing: Boolean = False
    """Drop and count the rows with a missing label or input."""

    @property
    def grouping(self) -> Group | None:
        """`group`, with `none` mapped to None."""
        return self.group if isinstance(self.group, Group) else None


class Bins(Section):
    column: Text
    edges: Edges | None = None
    """Interior bin edges. If omitted, each distinct value is a category."""


class PacSettings(Section):
    probability: Probability


def _parse_guarantee(value: object) -> object:
    if isinstance(value, dict):
        return PacSettings.model_validate(value)
    return validate_choice(value, "marginal", "new-run")


Guarantee = Literal["marginal", "new-run"] | PacSettings


class CalibrationTable(Table):
    by: Annotated[Bins, _allow_shorthand("column", Text | Bins)] | None = None
    """Mondrian bins: one threshold for each bin or category."""
    guarantee: Annotated[Guarantee, BeforeValidator(_parse_guarantee)] = "marginal"
    toward: Annotated[Table, _allow_shorthand("data", Names | Table)] | None = None
    """Unlabelled inputs from the target distribution, for covariate-shift weighting."""
    coordinates: Names = ()
    """Numeric columns, such as radius and time, by which draws match a group's errors to states."""

    @model_validator(mode="after")
    def _validate_coordinates(self) -> Self:
        if self.coordinates and not self.grouping:
            problem = "`coordinates` locates errors within a run, so it requires `group`."
            raise SpecValueError(problem, "coordinates", code="spec-missing-dependency")
        return self

    @model_validator(mode="after")
    def _validate_guarantee(self) -> Self:
        if self.guarantee == "new-run" and not self.grouping:
            problem = "`new-run` requires `group`, which assigns the rows to groups."
            raise SpecValueError(problem, "guarantee", code="spec-missing-dependency")
        if isinstance(self.guarantee, PacSettings) and self.grouping:
            problem = "`probability` requires independent rows. With `group`, use `new-run`."
            raise SpecValueError(problem, "guarantee", code="spec-conflicting-keys")
        if self.toward and self.guarantee != "marginal":
            problem = "must be `marginal` with `toward`, whose weights are only estimates."
            raise SpecValueError(problem, "guarantee", code="spec-conflicting-keys")
        return self


class Slices(Section):
    by: Names
    """Columns, or predictions: <output>_pred, or `prediction` for that of the tested output."""
    min: Probability
    """No bin or category may have a coverage significantly below this."""


def _parse_slices(value: object) -> object:
    if isinstance(value, str):
        return validate_choice(value, "none")
    return value if value is None else Slices.model_validate(value)


class Split(Table):
    about: Text | None = None
    """A description of the split's inputs. The report shows it beside the split's name."""
    coverage: Claims
    """[low, high], exchangeable, conservative or measured; or one of these for each output."""
    demonstrate: Probability | None = None
    """The minimum for the 95% lower confidence bound on coverage. 0.8 at a confidence of 0.9."""
    sequential: Boolean = Field(default=False, exclude_if=operator.not_)
    """Use an anytime-valid lower bound, for a table that grows until it passes."""
    slices: Annotated[Slices | Literal["none"] | None, BeforeValidator(_parse_slices)] = None
    """Further slices to test; or `none`, to turn off the default slices."""

    @property
    def stated_slices(self) -> Slices | None:
        """`slices`, with `none` mapped to None."""
        return self.slices if isinstance(self.slices, Slices) else None
