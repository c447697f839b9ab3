"""The value types of a spec, each parsed from the scalar's source text."""

import re
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from pytest_conformal.categories import parse_seconds
from pytest_conformal.errors import format_list, suggest_name

_DECIMAL = re.compile(r"([-+]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?) ?(%?)", re.A)
_NUMBER_SCHEMA = {
    "type": ["number", "string"],
    "pattern": f"^{_DECIMAL.pattern}$".replace("[-+]", "[-+−]"),
}
_MAX_LEVEL_COUNT = 10  # each level takes a share of `false_alarm`
# These are free text. A null in any other key may be a requirement that was never filled in.
_NULLABLE_KEYS = ("use", "labels", "unit", "about")


class SpecValueError(ValueError):
    """An invalid value. `key` is relative to the section or field that is being validated."""

    def __init__(self, problem: str, *key: str | int, code: str) -> None:
        super().__init__(problem)
        self.key = key
        self.code = code


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, section: object) -> object:
        if not isinstance(section, dict):
            keys = ", ".join(list(cls.model_fields)[:4])
            problem = f"expected a mapping with keys such as {keys}; got {describe_value(section)}."
            raise SpecValueError(problem, code="spec-wrong-type")
        for key, value in section.items():
            if key not in cls.model_fields:
                decimal_hint = "Write decimals with a point, not a comma."
                hint = decimal_hint if key.isdigit() else suggest_name(key, cls.model_fields)
                raise SpecValueError(f"unknown key '{key}'. {hint}", key, code="spec-unknown-key")
            if value is None and key not in _NULLABLE_KEYS:
                problem = "has no value. Set a value, or remove the key."
                raise SpecValueError(problem, key, code="spec-missing-value")
        for key, field in cls.model_fields.items():
            if field.is_required() and key not in section and field.description:
                problem = f"is missing. Add it: {field.description}"
                raise SpecValueError(problem, key, code="spec-missing-key")
        return section

    def require_exactly_one(self, *keys: str) -> None:
        present_keys = [key for key in keys if getattr(self, key) is not None]
        if len(present_keys) != 1:
            actual = ", ".join(present_keys) or "none"
            problem = f"requires exactly one of {', '.join(keys)}; got {actual}."
            raise SpecValueError(problem, code="spec-exactly-one-key")


def describe_value(value: object) -> str:
    if isinstance(value, str):
        return f"'{value[:60]}'"
    return "null" if value is None else "a list" if isinstance(value, list) else "a mapping"


def parse_fraction(value: object) -> Fraction:
    """Return the exact value of a decimal or a percentage, not its nearest float."""
    text = value.strip().replace("−", "-") if isinstance(value, str) else ""
    if text.lower().lstrip("+-.") in ("inf", "infinity"):
        raise SpecValueError(
            f"expected a finite number; got {describe_value(value)}. "
            "In `bounds` or `box`, null means unbounded.",
            code="spec-invalid-number",
        )
    if not (match := _DECIMAL.fullmatch(text)) or abs(float(match[1])) > 1e308:
        problem = f"expected a number such as 0.9, 1e-3 or 90%; got {describe_value(value)}."
        raise SpecValueError(problem, code="spec-invalid-number")
    return Fraction(match[1]) / (100 if match[2] else 1)


class Time(float):
    """A date or a duration in seconds, which only a column of times can be compared with."""

    text: str


def _parse_number_or_time(value: object) -> float:
    """Convert a date or a time to seconds, as the table readers do."""
    is_text = isinstance(value, str) and not _DECIMAL.fullmatch(value.strip())
    seconds = parse_seconds(str(value).strip()) if is_text else None
    if seconds is None:
        return float(parse_fraction(value))
    time = Time(seconds)
    time.text = str(value).strip()
    return time


def make_number_parser(
    is_in_range: Callable[[float], bool], range_description: str
) -> Callable[[object], float]:
    def parse_number(value: object) -> float:
        if not is_in_range(number := float(parse_fraction(value))):
            problem = f"must be {range_description}; got {describe_value(value)}."
            raise SpecValueError(problem, code="spec-out-of-range")
        return number

    return parse_number


parse_proportion = make_number_parser(lambda x: 0 <= x <= 1, "in [0, 1], such as 0.9 or 90%")
_parse_probability = make_number_parser(
    lambda x: 1e-9 <= x <= 1 - 1e-9, "in [1e-9, 1 - 1e-9], such as 0.9 or 90%"
)
_parse_positive = make_number_parser(lambda x: x > 0, "greater than 0")
_parse_non_negative = make_number_parser(lambda x: x >= 0, "at least 0")


def parse_confidence_levels(value: object) -> tuple[Fraction, ...]:
    """Parse one level, or a list whose first element is the default."""
    items = value if isinstance(value, list) else [value]
    if not 1 <= len(items) <= _MAX_LEVEL_COUNT:
        problem = f"expected 1 to {_MAX_LEVEL_COUNT} levels; got {len(items)}."
        raise SpecValueError(problem, code="spec-out-of-range" if items else "spec-empty-value")
    numbers = list(map(_parse_probability, items))
    for index, number in enumerate(numbers):
        if number in numbers[:index]:
            problem = f"lists {number} twice. Remove one."
            raise SpecValueError(problem, index, code="spec-duplicate-level")
    return tuple(map(parse_fraction, items))


def _parse_non_negative_int(value: object) -> int:
    if (number := parse_fraction(value)).denominator != 1 or number < 0:
        problem = f"must be a non-negative integer; got {describe_value(value)}."
        raise SpecValueError(problem, code="spec-out-of-range")
    return int(number)


def _parse_text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise SpecValueError(
            f"expected a non-empty string; got {describe_value(value)}. "
            "Quote it if it contains : [ or {.",
            code="spec-empty-value" if isinstance(value, str) else "spec-wrong-type",
        )
    if "\0" in value:
        raise SpecValueError("must not contain a null character.", code="spec-invalid-text")
    return value.strip()


def validate_choice(value: object, *choices: str) -> object:
    if value not in choices:
        problem = f"invalid choice: {describe_value(value)}. {suggest_name(str(value), choices)}"
        raise SpecValueError(problem, code="spec-unknown-choice")
    return value


def make_choice_validator(*choices: str) -> BeforeValidator:
    return BeforeValidator(lambda value: validate_choice(value, *choices))


def ensure_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def validate_unique_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        problem = "is empty. List at least one name, or remove the key."
        raise SpecValueError(problem, code="spec-empty-value")
    seen_names: set[str] = set()
    for index, name in enumerate(names):
        if name in seen_names:
            problem = f"'{name}' is listed twice. Remove the duplicate."
            raise SpecValueError(problem, index, code="spec-duplicate-value")
        seen_names.add(name)
    return names


def validate_pair(value: object) -> object:
    if not isinstance(value, list) or len(value) != 2:
        actual = f"a list of {len(value)}" if isinstance(value, list) else describe_value(value)
        raise SpecValueError(
            f"expected two values, [low, high]; got {actual}. "
            "Write decimals with a point, not a comma.",
            code="spec-wrong-type",
        )
    return value


def validate_order(bounds: Any) -> Any:
    if None not in bounds and bounds[0] > bounds[1]:
        problem = f"the lower bound {bounds[0]:g} exceeds the upper bound {bounds[1]:g}. Swap them."
        raise SpecValueError(problem, code="spec-unordered-values")
    return bounds


def _validate_edges(edges: tuple[float, ...]) -> tuple[float, ...]:
    if not edges or any(low >= high for low, high in pairwise(edges)):
        raise SpecValueError(
            "must be one or more strictly increasing numbers, such as [0.5, 0.7]; "
            f"got [{format_list(f'{edge:g}' for edge in edges)}].",
            code="spec-unordered-values" if edges else "spec-empty-value",
        )
    return edges


def _validate_function_reference(value: str) -> str:
    if not all(value.rpartition(":")):
        problem = f"expected file.py:function or module:function; got {describe_value(value)}."
        raise SpecValueError(problem, code="spec-invalid-function")
    return value


_AS_NUMBER = WithJsonSchema(_NUMBER_SCHEMA)
Number = Annotated[float, PlainValidator(lambda value: float(parse_fraction(value))), _AS_NUMBER]
NumberOrTime = Annotated[
    float,
    PlainValidator(_parse_number_or_time),
    PlainSerializer(float),
    WithJsonSchema({"type": ["number", "string"]}),
]
Positive = Annotated[float, PlainValidator(_parse_positive), _AS_NUMBER]
NonNegative = Annotated[float, PlainValidator(_parse_non_negative), _AS_NUMBER]
Proportion = Annotated[float, PlainValidator(parse_proportion), _AS_NUMBER]  # 0 and 1 included
Probability = Annotated[float, PlainValidator(_parse_probability), _AS_NUMBER]  # 0 and 1 excluded
Confidence = Annotated[
    Fraction,
    PlainValidator(lambda value: parse_confidence_levels(value)[0]),
    PlainSerializer(float),
    WithJsonSchema({"anyOf": [_NUMBER_SCHEMA, {"type": "array", "items": _NUMBER_SCHEMA}]}),
]
NonNegativeInt = Annotated[int, BeforeValidator(_parse_non_negative_int), _AS_NUMBER]
# Editors validate with YAML 1.2, in which `yes` and `on` are strings.
Boolean = Annotated[
    bool, WithJsonSchema({"enum": [True, False, "true", "false", "yes", "no", "on", "off"]})
]
Text = Annotated[str, BeforeValidator(_parse_text, json_schema_input_type=str | float | bool)]
Names = Annotated[
    tuple[Text, ...],
    BeforeValidator(ensure_list, json_schema_input_type=list[Text] | Text),
    AfterValidator(validate_unique_names),
]
Edges = Annotated[
    tuple[Number, ...],
    BeforeValidator(ensure_list, json_schema_input_type=list[Number] | Number),
    AfterValidator(_validate_edges),
]
FunctionReference = Annotated[Text, AfterValidator(_validate_function_reference)]
Range = Annotated[
    tuple[Number, Number], BeforeValidator(validate_pair), AfterValidator(validate_order)
]
Limits = Annotated[
    tuple[Number | None, Number | None],
    BeforeValidator(validate_pair),
    AfterValidator(validate_order),
]
