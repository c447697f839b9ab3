"""The metrics that both checks and reports read. Their wire names are the keys of `figures`."""

from typing import Literal

from msgspec import Struct, field


class BinCoverage(Struct, frozen=True):
    bin_name: str = field(name="bin")
    covered_count: int = field(name="covered")
    total_count: int = field(name="total")
    acceptance_region: tuple[float, float] | None = field(name="band", default=None)
    is_outlier: bool = field(name="is_stray", default=False)


class SliceCoverage(Struct, frozen=True):
    description: str = field(name="slice")
    column: str
    coverage: float
    covered_count: int = field(name="covered")
    total_count: int = field(name="total")


class DefaultSliceMetrics(Struct, frozen=True, kw_only=True):
    required_coverage: float = field(name="required")
    alpha: float = field(name="false_alarm")
    slice_count: int = field(name="tested")
    undercovered_count: int = field(name="too_low")  # significantly below `required_coverage`
    min_lower_bound: float = field(name="lower_bound")  # over all slices


class ShiftedInput(Struct, frozen=True):
    input_name: str = field(name="input")
    distance: float
    calibration_quartiles: tuple[float, ...] = field(name="calibration")
    split_quartiles: tuple[float, ...] = field(name="split")


class RequiredSampleSize(Struct, frozen=True, kw_only=True):
    """The sizes that would demonstrate the required coverage; None where a table suffices."""

    required_row_count: int | None = field(name="rows_needed", default=None)
    required_group_count: int | None = field(name="runs_needed", default=None)
    required_calibration_row_count: int | None = field(name="calibration_rows_needed", default=None)
    required_calibration_group_count: int | None = field(
        name="calibration_runs_needed", default=None
    )
    # Over all tables of the spec.
    new_label_count: int | None = field(name="labels_needed", default=None)
    # The sizes assume this action on the split. "extend" requires `sequential`.
    split_action: Literal["keep", "replace", "extend"] | None = None


class CoverageMetrics(RequiredSampleSize, frozen=True, kw_only=True):
    """The metrics of a `coverage` case, which every report tabulates."""

    covered_count: int = field(name="covered")  # rows; for `cover: cells`, the cells of all rows
    total_count: int = field(name="total")
    row_count: int = field(name="rows")
    coverage: float
    confidence: float
    # The fractions of `total_count` that are missed with a label on that side of the interval.
    miss_rate_below: float
    miss_rate_above: float
    tie_count: int = field(name="ties")
    coverage_lower_bound: float = field(name="lower_bound")
    claim_text: str = field(name="required")
    # The minimum for `coverage_lower_bound`; None if nothing is claimed.
    required_coverage: float | None = field(name="level")
    joint_coverage: float
    acceptance_region: tuple[float, float] | None = field(name="band", default=None)
    method: str | None = None
    alpha: float | None = field(name="false_alarm", default=None)
    detectable_coverage: float | None = None
    expected_range: tuple[float, float] | None = None
    outside_expected_range: float = 0.0
    # The statistic compared with `acceptance_region`, if it is not that of the whole split.
    tested_coverage: float | None = field(name="judged_coverage", default=None)
    violation: Literal["low", "high", "bin", "cell", "slice"] | None = field(
        name="crossed", default=None
    )
    # Of the rows that the guard and the domain accept.
    out_of_range_fraction: float = field(name="outside_range", default=0.0)
    # Labels that the clipped interval cannot cover.
    out_of_bounds_count: int = field(name="outside_bounds", default=0)
    # Half-widths are in transformed units. `median_width` is the full width, in physical units.
    half_width: float | None = None
    required_half_width: float | None = field(name="needed_half_width", default=None)
    width_ratio: float | None = None
    median_width: float | None = None
    mean_half_width: float | None = None
    interval_score: float | None = None
    uncalibrated_coverage: float | None = None  # of the model's own interval, if it states one
    crossed_quantile_count: int = field(name="crossed_quantiles", default=0)
    zero_scale_count: int = field(name="zero_spreads", default=0)
    # Set if the medians are computed on a sample.
    sampled_row_count: int | None = field(name="sampled_rows", default=None)
    # The default slice with the lowest coverage, of the significantly undercovered ones if any.
    worst_slice: SliceCoverage | None = None
    default_slices: DefaultSliceMetrics | None = None
    shifted_inputs: tuple[ShiftedInput, ...] = ()
    bins: tuple[BinCoverage, ...] = ()
    group_count: int | None = field(name="runs", default=None)
    effective_sample_size: float | None = field(name="effective_rows", default=None)
    group_coverage: dict[str, float] = field(name="run_coverage", default_factory=dict)
    simultaneous_coverage: float | None = field(name="whole_coverage", default=None)
    weighted_coverage: float | None = None  # of cells, weighted by the magnitude of the label
    worst_cell: SliceCoverage | None = None
    # The significantly undercovered cells, and their largest connected component.
    undercovered_cell_count: int = field(name="low_cells", default=0)
    undercovered_region: SliceCoverage | None = field(name="low_region", default=None)
