"""The spec sections that describe the model and the checks on it."""

import operator
import re
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, PlainValidator, model_validator

from pytest_conformal.conformal.scores import CONFORMITY_SCORES, ScoreName, Tails
from pytest_conformal.spec.values import (
    Boolean,
    Edges,
    FunctionReference,
    Limits,
    Names,
    NonNegative,
    NonNegativeInt,
    Positive,
    Probability,
    Proportion,
    Section,
    SpecValueError,
    Text,
    describe_value,
    make_choice_validator,
    make_number_parser,
)


def _make_hash_validator(min_digit_count: int) -> AfterValidator:
    def parse_hash(value: str) -> str:
        if not re.fullmatch(f"[0-9a-fA-F]{{{min_digit_count},64}}", value):
            count = "64" if min_digit_count == 64 else f"{min_digit_count} to 64"
            actual = describe_value(value)
            problem = f"expected {count} hexadecimal digits of a SHA-256 hash; got {actual}."
            raise SpecValueError(problem, code="spec-invalid-hash")
        return value.lower()

    return AfterValidator(parse_hash)


InputFormat = Annotated[
    Literal["array", "dataframe", "dict"], make_choice_validator("array", "dataframe", "dict")
]


class ModelSection(Section):
    onnx: Text | None = None
    python: FunctionReference | None = None
    """file.py:function or package.module:function."""
    joblib: Text | None = None
    """A fitted estimator. Loading it executes code."""
    booster: Text | None = None
    """A model file that LightGBM's or XGBoost's `save_model` wrote."""
    sha256: Annotated[Text, _make_hash_validator(64)] | None = None
    """The hash of the model whose predictions are stored in the tables."""
    files: Names = ()
    """Weights and other files to include in the model's hash."""
    takes: InputFormat | None = None
    """By default a function receives an array, and an estimator a data frame."""
    returns: Annotated[
        Literal["physical", "transformed"], make_choice_validator("physical", "transformed")
    ] = "physical"

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        self.require_exactly_one("onnx", "python", "joblib", "booster", "sha256")
        if self.takes and not (self.python or self.joblib):
            problem = "applies only to `python` and `joblib` models. Remove it."
            raise SpecValueError(problem, "takes", code="spec-conflicting-keys")
        return self

    @property
    def estimator_file(self) -> str | None:
        return self.joblib or self.booster


class Input(Section):
    unit: Text | None = None
    type: (
        Annotated[Literal["number", "category"], make_choice_validator("number", "category")] | None
    ) = None
    """A category is passed to the model as its table stores it."""
    missing: Annotated[Literal["allow"], make_choice_validator("allow")] | None = None
    """Missing values are passed to the model as NaN, and their rows are used for calibration."""
    columns: Text | None = None
    """A pattern of numbered columns that form an array, such as T_*."""
    variable_size: Boolean = Field(default=False, exclude_if=operator.not_)
    """Each row is an array whose first axis may differ in length, such as the nodes of a mesh."""

    @property
    def is_category(self) -> bool:
        return self.type == "category"


class PredictionBins(Section):
    prediction: Edges
    """Interior bin edges on this output's prediction, in physical units."""


def _parse_cover(value: object) -> object:
    if value in ("cells", "whole"):
        return value
    expected = "cells, whole, or a fraction of the cells such as 0.95"
    if not isinstance(value, str) or value.isalpha():
        problem = f"expected {expected}; got {describe_value(value)}."
        raise SpecValueError(problem, code="spec-unknown-choice")
    return make_number_parser(lambda fraction: 0 < fraction <= 1, expected)(value)


Cover = Literal["cells", "whole"] | float
# The score that a key such as `std` implies.
_SCORE_BY_COMPONENT: dict[str, ScoreName] = {
    component: name
    for name, score in CONFORMITY_SCORES.items()
    for component in score.required_components
    if component != "prediction"
}


class Output(Section):
    transform: Annotated[
        Literal["identity", "log", "signed-log"],
        make_choice_validator("identity", "log", "signed-log"),
    ] = "identity"
    score: Annotated[ScoreName, make_choice_validator(*CONFORMITY_SCORES)] = "absolute"
    """By default `normalized` with `std`, `quantile` with `lower` or `upper`, else `absolute`."""
    tails: Annotated[
        Tails,
        make_choice_validator(*get_args(Tails)),
        Field(exclude_if=lambda tails: tails == "symmetric"),
    ] = "symmetric"
    """`equal` gives each side half of the miscoverage; `upper` or `lower` gives only that bound."""
    by: PredictionBins | None = None
    cover: Annotated[
        Cover | None,
        PlainValidator(_parse_cover, json_schema_input_type=Literal["cells", "whole"] | Proportion),
    ] = None
    """For an array: each cell (the default), all cells at once, or this fraction of the cells."""
    columns: Text | None = None
    """A pattern of numbered columns that form an array, such as p_dep_*."""
    variable_size: Boolean = Field(default=False, exclude_if=operator.not_)
    """Each row is an array whose first axis may differ in length, such as the nodes of a mesh."""
    unit: Text | None = None
    prediction: Text | None = None
    """The stored column, if not <output>_pred, or the name of the model's output."""
    std: Text | None = None
    lower: Text | None = None
    upper: Text | None = None
    max_half_width: Positive | None = None
    """In transformed units."""
    bounds: Limits | None = None
    """Physical limits on predictions and intervals; null means unbounded."""
    derived: FunctionReference | None = None
    """A function that computes this output from a dict of the inputs and the preceding outputs."""
    files: Names = ()
    """Other files to include in the hash of the `derived` function."""

    @property
    def is_pointwise(self) -> bool:
        """Whether the points of a variable-size output count separately."""
        return self.variable_size and self.cover in (None, "cells")

    @property
    def component_names(self) -> dict[str, str]:
        """The column or model output that the spec sets for each prediction component."""
        components = ("prediction", *_SCORE_BY_COMPONENT)
        return {component: name for component in components if (name := getattr(self, component))}

    @model_validator(mode="before")
    @classmethod
    def _infer_score(cls, section: object) -> object:
        if not isinstance(section, dict):
            return section
        scores = [score for component, score in _SCORE_BY_COMPONENT.items() if component in section]
        return {"score": scores[0]} | section if scores else section

    @model_validator(mode="after")
    def _validate_components(self) -> Self:
        used_components = CONFORMITY_SCORES[self.score].required_components
        for component, score in _SCORE_BY_COMPONENT.items():
            if getattr(self, component) and component not in used_components:
                raise SpecValueError(
                    f"requires `score: {score}`; got `score: {self.score}`. "
                    f"Change `score`, or remove `{component}`.",
                    component,
                    code="spec-conflicting-keys",
                )
        return self


class Fallback(Section):
    python: FunctionReference
    files: Names = ()


class GuardSection(Section):
    box: Annotated[dict[Text, Limits], Field(min_length=1)] | None = None
    column: Text | None = None
    python: FunctionReference | None = None
    files: Names = ()
    """Other files to include in the guard's hash."""
    takes: InputFormat | None = None
    """The input format of a Python guard and of the fallback. By default, `model.takes`."""
    min_served: Proportion | None = None
    fallback: Fallback | None = None
    """The model for the inputs that the guard excludes."""

    @model_validator(mode="after")
    def _validate_form(self) -> Self:
        self.require_exactly_one("box", "column", "python")
        return self


class Robustness(Section):
    radius: Probability = 0.01
    """The maximum perturbation of each input, as a fraction of its range in `domain`."""
    max_change: Positive = 1.0
    """In half-widths."""


class Search(Section):
    budget: Annotated[NonNegativeInt, Field(ge=1_000, le=10_000_000)] = 20_000
    """The number of model evaluations for each of the bounds and robustness searches."""
    seed: NonNegativeInt = 0


class ClosedLoop(Section):
    python: FunctionReference
    """A function that takes a predictor, runs the simulation and returns its results by name."""
    files: Names = ()
    reference: Text
    """A JSON file with the same results from the reference code."""
    tolerances: Annotated[dict[Text, NonNegative], Field(min_length=1)]
    """The maximum absolute difference for each result."""
    draws: Annotated[NonNegativeInt, Field(ge=2, le=10_000)] = 20
    seed: NonNegativeInt = 0


class Waiver(Section):
    case: Text
    """A case name, such as coverage[v1-test-Q_e]."""
    model: Annotated[Text, _make_hash_validator(6)]
    """A prefix of the hash of the only model that the waiver applies to."""
    reason: Text

    @property
    def case_name(self) -> str:
        return re.sub(r"^[^\[]*::", "", self.case)

    @model_validator(mode="after")
    def _validate_case(self) -> Self:
        if self.case_name.startswith("exact_rank"):
            problem = (
                f"{self.case_name} cannot be waived: it fails only if a threshold is wrong. "
                "Remove this waiver."
            )
            raise SpecValueError(problem, "case", code="spec-unwaivable-case")
        return self
