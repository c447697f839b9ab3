"""`pytest-conformal plan`."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

from pytest_conformal.errors import InputError
from pytest_conformal.stats.rank import (
    compute_default_required_coverage,
    compute_min_calibration_size,
)
from pytest_conformal.stats.sample_size import (
    MAX_SAMPLE_SIZE,
    SampleSize,
    compute_size_to_demonstrate,
    compute_size_to_detect,
)

# From the calibration size, or None if it equals the test size, to the test size.
type SizeSolver = Callable[[SampleSize | None], int | None]


def run_command(options: Namespace) -> None:
    template, calibration = _parse_sizes(options)
    solvers = _build_solvers(options, template).items()
    print(*(_format_plan(goal, solve, template, calibration) for goal, solve in solvers), sep="\n")
    print(
        f"For a confidence of {float(options.confidence):g}, and a false-alarm rate of "
        f"{float(options.false_alarm):g} over {options.cases:,} case(s)."
    )
    if template.group_size:
        print(
            "This is approximate: it assumes normal errors of equal variance, with a correlation "
            f"of {float(options.correlation):g} within a run. Unequal variances need more runs."
        )
    else:
        print(
            "The distribution is exact for independent rows; integer counts make the power "
            "approximate. For rows that come in runs, give --rows-per-run and --correlation."
        )


def _parse_sizes(options: Namespace) -> tuple[SampleSize, SampleSize | None]:
    """Return the size of one row or group, and the calibration size if that is fixed."""
    row_count, group_size = options.calibration_rows, options.rows_per_run
    if (group_size is None) != (options.correlation is None):
        raise InputError(
            "--rows-per-run and --correlation require each other. Give both, or neither.",
            code="plan-missing-option",
        )
    if row_count and row_count < (min_count := compute_min_calibration_size(options.confidence)):
        raise InputError(
            f"--calibration-rows is {row_count:,}, but a finite interval at a confidence of "
            f"{float(options.confidence):g} requires {min_count:,}.",
            code="calibration-too-small",
        )
    if row_count and group_size and row_count < group_size:
        raise InputError(
            f"--calibration-rows is {row_count:,}, but must be at least --rows-per-run "
            f"({group_size:,}).",
            code="plan-partial-group",
        )
    template = SampleSize(1)
    if group_size:
        correlation = float(options.correlation)
        template = SampleSize.from_counts(group_size, 1, options.confidence, correlation)
    return template, template.with_count(row_count // (group_size or 1)) if row_count else None


def _build_solvers(options: Namespace, template: SampleSize) -> dict[str, SizeSolver]:
    """Return a solver for each goal, by the goal's description."""
    confidence = options.confidence
    for option in ("detect", "demonstrate"):
        if (value := getattr(options, option) or 0) >= confidence:
            raise InputError(
                f"--{option} is {float(value):g}, but must be below --confidence "
                f"({float(confidence):g}). Lower it, or raise --confidence.",
                code="plan-coverage-too-high",
            )
    solvers: dict[str, SizeSolver] = {}
    if options.detect:
        coverage, alpha = float(options.detect), float(options.false_alarm / options.cases)
        goal = f"to detect a true coverage of {coverage:g} with 90% power"
        solvers[goal] = partial(compute_size_to_detect, coverage, confidence, alpha, template)
    if options.demonstrate or not solvers:
        required = float(options.demonstrate or compute_default_required_coverage(confidence))
        solvers[f"to demonstrate a coverage of {required:g} with 90% power"] = partial(
            compute_size_to_demonstrate, required, confidence, template, case_count=options.cases
        )
    return solvers


def _format_plan(
    goal: str, solve: SizeSolver, template: SampleSize, calibration: SampleSize | None
) -> str:
    if count := solve(calibration):
        return f"{goal.capitalize()}: {_format_sizes(template.with_count(count), calibration)}."
    if calibration and (count := solve(None)):
        raise InputError(
            f"this calibration is too small {goal}, for any test size. "
            f"It requires {_format_sizes(template.with_count(count), None)}.",
            code="plan-calibration-too-small",
        )
    raise InputError(
        f"more than {MAX_SAMPLE_SIZE:,} {template.unit} are required {goal}. Lower that coverage.",
        code="plan-infeasible",
    )


def _format_sizes(test: SampleSize, calibration: SampleSize | None) -> str:
    calibration_size = f"the {calibration.count:,}" if calibration else "as many"
    prefix = "about " if test.group_size else ""
    return f"{prefix}{test.count:,} {test.unit} to test, and {calibration_size} to calibrate"
