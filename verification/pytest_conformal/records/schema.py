"""The schema of a record. A field's wire name is its `name=`, or else its Python name.

Wire names are a released format, pinned by tests/records/wire-names.json.
"""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field

from pytest_conformal.arrays import FloatArray, IntArray
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.group_matching import GroupLayout
from pytest_conformal.conformal.limits import Limits
from pytest_conformal.conformal.region import InputKind
from pytest_conformal.conformal.scale_model import ScaleModel
from pytest_conformal.conformal.scores import ScoreName, Tails
from pytest_conformal.conformal.transforms import TransformName
from pytest_conformal.records.approval_schema import Approval
from pytest_conformal.records.cases import CaseEntry

RECORD_FORMAT = 3
SpecVerdict = Literal["certified", "rejected", "no-interval", "incomplete"]
ModelKind = Literal["onnx", "python", "joblib", "booster", "stored", "memory"]


class ModelEntry(Struct, frozen=True, kw_only=True):
    kind: ModelKind
    hash_verified: bool
    returns: Literal["physical", "transformed"]
    files: tuple[str, ...]  # relative to the spec's directory
    digests: dict[str, str] = field(default_factory=dict)  # by the names that the hash covers
    function: str | None = None
    packages: dict[str, str] = field(default_factory=dict)  # the versions that it ran with


class GuardEntry(Struct, frozen=True, kw_only=True):
    box: dict[str, Limits] | None = None
    column: str | None = None
    python: str | None = None
    takes: Literal["array", "dataframe", "dict"] = "array"
    sha256: str
    verified: bool  # false for a column, which may have been computed from the labels
    files: dict[str, str] = field(default_factory=dict)  # relative to the function's directory


class DerivedEntry(Struct, frozen=True, kw_only=True):
    python: str
    sha256: str
    files: dict[str, str]  # relative to the function's directory


class PredictionFingerprint(Struct, frozen=True, kw_only=True):
    """Random projections of the predictions. Each changes about as much as a typical prediction."""

    basis: str  # equal for the same rows and the same input and output settings
    projections: dict[str, tuple[float, ...]] = field(name="sums")  # by output


class PredictionSketch(Struct, frozen=True, kw_only=True):
    """Hashes of the labels and stored predictions of a few rows, as big-endian 32-bit integers."""

    label_checksum: str  # equal for the same rows, in any order
    keys: bytes
    prediction_hashes: bytes


class TableEntry(Struct, frozen=True, kw_only=True):
    row_count: int = field(name="rows")
    group_count: int | None = field(name="runs")
    dropped_row_count: int = field(name="dropped")
    digest: str | None = None  # None for an in-memory table
    files: tuple[str, ...]
    excluded_row_count: int = field(name="turned_away", default=0)
    out_of_range_count: int | UnsetType = field(name="outside_range", default=UNSET)
    predictions_checksum: str | None = None
    prediction_sketch: PredictionSketch | UnsetType = UNSET  # only for stored predictions
    fingerprint: PredictionFingerprint | None = field(name="sketch", default=None)
    description: str | None = field(name="about", default=None)


class CalibrationEntry(TableEntry, frozen=True, kw_only=True):
    guarantee: str | dict[str, float]
    # False for pooled rows, which guarantee nothing for a new group.
    is_valid_for_new_group: bool | None = field(name="holds_for_a_new_run")
    binning: Binning | None = field(name="by")
    fit_row_count: int = field(name="rows_set_aside", default=0)
    # If set, `guarantee` is "estimated weights".
    target_distribution: TableEntry | None = field(name="toward", default=None)


class BinEntry(Struct, frozen=True, kw_only=True):
    bin_name: str = field(name="bin")
    half_width: float
    mean_half_width: float | None = None
    row_count: int = field(name="rows")
    rank: int
    threshold: float | None  # None if the output has `cell_thresholds`
    is_served: bool | UnsetType = field(name="served", default=UNSET)  # false if no claim tested it


class IntervalSummary(Struct, frozen=True, kw_only=True):
    """Means over the calibration, and their standard errors: overall, by bin, and then by cell."""

    half_widths: FloatArray
    half_width_errors: FloatArray
    interval_scores: FloatArray
    interval_score_errors: FloatArray
    unit_counts: tuple[int, ...]  # of groups, or else of rows: overall, and by bin


class LevelEntry(Struct, frozen=True, kw_only=True):
    """An output's interval at an extra confidence level."""

    confidence: float
    coverage_lower_bound: float | None = field(name="shown")  # None if nothing is claimed
    half_width: float
    thresholds: FloatArray  # (bins, cells * tails)


class OutputEntry(Struct, frozen=True, kw_only=True):
    transform: TransformName
    score: ScoreName
    stored_tails: Tails | UnsetType = field(name="tails", default=UNSET)
    unit: str | None
    bounds: Limits | None
    tested_range: Limits | UnsetType | None = UNSET  # of the prediction, in physical units
    model_names: dict[str, str] = field(default_factory=dict)  # by component, if the spec sets them
    derived: DerivedEntry | UnsetType = UNSET  # if set, its prediction is in physical units
    # If false, serving requires `uncertified=True`.
    is_claimed: bool = field(name="claimed", default=True)
    # The minimum over its claims of the 95% lower confidence bound.
    coverage_lower_bound: float | None = field(name="shown", default=None)
    rank: int | None
    threshold: float | None  # None with bins, and with `cell_thresholds`
    half_width: float  # the median, in transformed units
    mean_half_width: float | None = None
    typical_prediction: float | None = None  # in physical units, for the report's examples
    bins: tuple[BinEntry, ...] | None
    prediction_binning: Binning | None = field(name="by_prediction", default=None)
    cover: str | float | None = None
    grid: Grid = field(default_factory=Grid)
    cell_thresholds: FloatArray | None = None  # (bins, cells * tails): an array, or two tails
    scale_model: ScaleModel | None = field(name="spread", default=None)
    summary: IntervalSummary | UnsetType = UNSET  # absent from formats 1 and 2
    extra_levels: tuple[LevelEntry, ...] | UnsetType = UNSET

    @property
    def tails(self) -> Tails:
        return self.stored_tails or "symmetric"


class JointEntry(Struct, frozen=True, kw_only=True):
    offsets: dict[str, float]  # of the scalar outputs
    scales: dict[str, float]
    fit_row_count: int = field(name="rows_set_aside")


class WaiverEntry(Struct, frozen=True, kw_only=True):
    case: str
    model: str
    reason: str
    is_expired: bool = field(name="lapsed")


class RecordData(Struct, frozen=True, kw_only=True):
    format: int = RECORD_FORMAT
    name: str
    verdict: SpecVerdict
    coverage_lower_bound: float | None = field(name="shown", default=None)
    use: str | None
    label_source: str | None = field(name="labels", default=None)
    model_sha256: str
    model: ModelEntry
    spec_sha256: str
    files: dict[str, str]
    in_memory: bool = False  # whether the model or a table had no file to hash
    no_interval: str | None
    confidence: float | None
    inputs: tuple[str, ...]
    input_kinds: dict[str, InputKind] = field(default_factory=dict)  # omits plain numbers
    input_ranges: dict[str, Limits] = field(default_factory=dict)  # in the calibration sample
    domain: dict[str, Limits] = field(default_factory=dict)
    tested_ranges: dict[str, Limits] | UnsetType = UNSET  # empty if there is a `domain`
    guard: GuardEntry | None
    training: TableEntry | None
    calibration: CalibrationEntry | None
    splits: dict[str, TableEntry]
    outputs: dict[str, OutputEntry]
    joint: JointEntry | None
    # Label minus prediction, in half-widths, for a sample of the calibration rows.
    residuals: dict[str, FloatArray] | None = field(name="errors")
    residual_bins: dict[str, IntArray] = field(name="error_bins", default_factory=dict)
    residual_group_ids: IntArray | None = field(name="error_runs", default=None)
    residual_layout: GroupLayout | UnsetType | None = field(name="error_layout", default=UNSET)
    requirements: dict[str, Any]  # the spec's keys, flattened
    waivers: tuple[WaiverEntry, ...]
    versions: dict[str, str]
    cases: tuple[CaseEntry, ...]

    @property
    def has_held_out_data(self) -> bool:
        return self.requirements.get("splits") != "none"


class RecordHeader(Struct, frozen=True):
    """The subset of `RecordData` that a later session reads from every stored record."""

    model_sha256: str
    calibration: TableEntry | None = None
    splits: dict[str, TableEntry] = field(default_factory=dict)


@dataclass(frozen=True)
class History:
    """The stored records of one spec."""

    approved: RecordData | None = None
    previous_records: tuple[RecordHeader, ...] = ()
    approval: Approval | None = None  # of `approved`; older releases stored none
