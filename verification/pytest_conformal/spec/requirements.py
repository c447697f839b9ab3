"""A spec's requirements as dotted keys, and the diff between two sets of requirements."""

import math
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

import msgspec

from pytest_conformal.spec.schema import Spec
from pytest_conformal.stats.rank import compute_default_required_coverage
from pytest_conformal.stats.slicing import compute_min_slice_coverage

type Requirements = Mapping[str, Any]
_INCLUDED_KEYS = {"confidence", "false_alarm", "joint", "max_widening", "outputs", "training"}
_INCLUDED_KEYS |= {"calibration", "splits", "guard", "domain", "robustness", "search"}
_INCLUDED_KEYS |= {"closed_loop", "prove"}
_HIGHER_IS_STRICTER = {"confidence", "false_alarm", "min", "min_served", "radius", "budget"}
_HIGHER_IS_STRICTER |= {"probability", "joint"}
_LOWER_IS_STRICTER = {"max_half_width", "max_change", "max_widening", "drop_missing"}
_ABSENT = "nothing"  # records store this value for a key that only one side has


class Change(msgspec.Struct, frozen=True):
    key: str
    approved_value: Any = msgspec.field(name="approved")
    current_value: Any = msgspec.field(name="now")
    is_loosened: bool = msgspec.field(name="loosened")  # a result that failed before can pass

    def __str__(self) -> str:
        suffix = " (loosened)" if self.is_loosened else ""
        return f"{self.key} changed from {self.approved_value} to {self.current_value}{suffix}"


def extract_requirements(spec: Spec) -> dict[str, Any]:
    excluded = {"splits": {"__all__": {"coverage", "about"}}, "outputs": {"__all__": {"unit"}}}
    keys = spec.model_dump(mode="json", include=_INCLUDED_KEYS, exclude=excluded, exclude_none=True)
    if spec.is_uncalibrated:
        keys["calibration"] = "none"
    keys["extra_confidence"] = sorted(map(float, spec.extra_levels))
    if not spec.has_tested_ranges:
        keys["domain"] = "none"
    # The model's hash does not distinguish two functions in one file.
    keys["model"] = spec.model.model_dump(include={"python", "returns"}, exclude_none=True)
    for split in spec.splits:
        keys["splits"][split]["coverage"] = {
            target: list(claim.band) if claim.kind == "band" else claim.kind
            for target, claim in spec.get_claims(split).items()
        }
    if not spec.has_held_out_data:
        keys["splits"] = "none"
    return dict(_flatten_section(keys, ""))


def diff_requirements(approved: Requirements, current: Requirements) -> list[Change]:
    # Record format 1 stored `measured` as [0, 1].
    approved = {
        key: "measured" if _is_claim_key(key) and value == [0, 1] else value
        for key, value in approved.items()
    }
    return [
        Change(
            key,
            approved.get(key, _ABSENT),
            current.get(key, _ABSENT),
            _is_loosened(key, approved, current),
        )
        for key in {**approved, **current}
        if approved.get(key) != current.get(key)
    ]


def _flatten_section(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten_section(value, f"{prefix}{key}.")
        elif value != []:
            yield prefix + key, value


def _is_claim_key(key: str) -> bool:
    return key.startswith("splits.") and ".coverage." in key


def _is_loosened(key: str, approved: Requirements, current: Requirements) -> bool:
    old, new, parts = approved.get(key), current.get(key), key.split(".")
    if key == "splits":
        return bool(new == "none")
    if _is_claim_key(key):
        return _is_range_extended(
            _get_acceptance_region(old, approved), _get_acceptance_region(new, current)
        )
    if parts[-1] == "demonstrate":
        prefix = key.removesuffix("demonstrate")
        return _get_required_coverage(current, prefix) < _get_required_coverage(approved, prefix)
    if key == "calibration.coordinates":  # only draws use them
        return False
    if parts[-1] == "cover":
        return _get_required_cell_fraction(new) < _get_required_cell_fraction(old)
    if parts[0] == "outputs" and parts[-1] == "tails":  # one side is no longer tested
        return new in ("upper", "lower")
    if "where" in parts:
        return _is_selection_narrowed(parts[-1], old, new)
    if parts[0] == "domain" or parts[:2] == ["guard", "box"]:  # a smaller box tests fewer inputs
        return new is not None and (old is None or _is_range_extended(new, old))
    if parts[0] == "splits" and parts[-1] == "slices":
        return bool(new == "none")
    if parts[-2:] == ["slices", "min"] and old is None:  # it also caps the default slices' minimum
        return bool(current[key] < compute_min_slice_coverage(Fraction(str(current["confidence"]))))
    if old is None or new is None:
        return new is None and parts[0] != "model" and old not in ("marginal", "none")
    if parts[-1] in _LOWER_IS_STRICTER or "tolerances" in parts:
        return bool(new > old)
    if parts[-1] == "bounds":
        return _is_range_extended(old, new)
    if parts[-1] in ("by", "guarantee", "prove", "extra_confidence"):
        return bool(new == "marginal" or (isinstance(old, list) and set(old) - set(new)))
    return parts[-1] in _HIGHER_IS_STRICTER and bool(new < old)


def _get_acceptance_region(claim: Any, requirements: Requirements) -> list[float | None]:
    """That of a statistical claim depends on the data, but always surrounds `confidence`."""
    if claim not in ("exchangeable", "conservative"):
        return claim if isinstance(claim, list) else [0, 1]
    low, high = (math.nextafter(requirements["confidence"], direction) for direction in (0, 1))
    return [low, high if claim == "exchangeable" else 1]


def _get_required_coverage(requirements: Requirements, split_prefix: str) -> float:
    """Return the minimum over the claims of the split whose keys start with `split_prefix`."""
    default = compute_default_required_coverage(Fraction(str(requirements["confidence"])))
    coverages = (
        min(default, claim[0]) if isinstance(claim, list) else default
        for key, claim in requirements.items()
        if key.startswith(f"{split_prefix}coverage.") and claim != "measured"
    )
    return float(requirements.get(f"{split_prefix}demonstrate") or min(coverages, default=0))


def _get_required_cell_fraction(cover: Any) -> float:
    """Return the fraction of one row's cells. `cells` has no per-row guarantee, so it gives 0."""
    return cover if isinstance(cover, float) else float(cover == "whole")


def _is_selection_narrowed(selector: str, old: Any, new: Any) -> bool:
    if old is None or new is None:
        return old is None
    if selector == "values":
        return bool(set(old) - set(new))
    is_comparable = isinstance(old, str) == isinstance(new, str)  # a date is a string
    return not is_comparable or bool(new > old if selector == "min" else new < old)


def _is_range_extended(old: list[float | None], new: list[float | None]) -> bool:
    """Return whether `new` contains any value outside `old`. None means unbounded."""
    return any(
        old_bound is not None and (new_bound is None or sign * (new_bound - old_bound) > 0)
        for sign, old_bound, new_bound in zip((-1, 1), old, new, strict=True)
    )
