"""Message formatting that several checks share."""

from pytest_conformal.errors import format_count
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.spec.schema import JOINT, Spec
from pytest_conformal.stats.coverage_counts import CoverageCounts

SAMPLE_SIZE_TITLE = "The sample is too small"
LOWER_BOUND_TITLES = {"fail": "Coverage is too low", "inconclusive": SAMPLE_SIZE_TITLE}


def format_target(spec: Spec, target: str) -> str:
    return "the joint interval" if spec.joint and target == JOINT else target


def format_fractions(value: float, *others: float) -> list[str]:
    """Format all arguments with 3 decimals, or up to 8 to distinguish `value` from `others`."""
    digit_count = 3
    while digit_count < 8 and any(
        f"{value:.{digit_count}f}" == f"{other:.{digit_count}f}" and abs(value - other) > 1e-9
        for other in others
    ):
        digit_count += 1
    return [f"{number:.{digit_count}f}" for number in (value, *others)]


def format_coverage(
    results: ScanResults, split_name: str, target: str, counts: CoverageCounts, *limits: float
) -> str:
    """Format the empirical coverage with enough decimals to distinguish it from `limits`."""
    split = results.splits[split_name]
    size = f"{counts.covered_count:,} of {counts.total_count:,}"
    if split.get_units_per_row(target) > 1:
        size += " cells"
    if results.spec.is_pointwise(target):
        size += " points"
    if split.has_masked_units(target):
        size += ", without cells whose label and prediction are both 0"
    if split.is_grouped:
        size += f", in {format_count(counts.group_count or 0, 'group')}"
    coverage = format_fractions(counts.coverage, *limits)[0]
    return f"{format_target(results.spec, target)} covers {coverage} of {split_name} ({size})"


def format_lower_bound(counts: CoverageCounts, required_coverage: float, is_grouped: bool) -> str:
    lower_bound = format_fractions(counts.lower_bound, required_coverage)[0]
    opening = "With duplicate rows counted once, the" if counts.duplication_factor > 1 else "The"
    opening += " anytime-valid" if counts.is_sequential else ""
    # The bound for grouped rows gives every group the same weight, whatever its row count.
    quantity = " on the mean coverage per group" if is_grouped else ""
    return (
        f"{opening} 95% lower confidence bound{quantity} is {lower_bound}; "
        f"the spec requires {required_coverage:g}."
    )
