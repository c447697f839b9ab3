"""What the intervals cover of the rows in a split's sample."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_conformal.arrays import BoolArray, IntArray, transform_rows
from pytest_conformal.scan.batch import LabelledPredictions
from pytest_conformal.scan.coverage_counts import compute_coverage_masks
from pytest_conformal.scan.sample import Sample

if TYPE_CHECKING:
    from pytest_conformal.scan.results import Calibration


@dataclass(frozen=True)
class SampleCoverage:
    cell_mask: BoolArray  # (rows, cells), whatever the output's `cover`
    bin_indices: IntArray | None
    units_per_row: int


def compute_sample_coverage(calibration: Calibration, sample: Sample) -> dict[str, SampleCoverage]:
    """Return the coverage of each output and each target."""

    def compute_block(outputs: dict[str, LabelledPredictions]) -> dict[str, SampleCoverage]:
        scores = {name: values.compute_scores() for name, values in outputs.items()}
        # The masks of valid cells affect none of the fields that are kept.
        masks = compute_coverage_masks(calibration, outputs, scores, dict.fromkeys(outputs))
        return {
            name: SampleCoverage(mask.cell_mask, mask.bin_indices, mask.unit_mask.shape[1])
            for name, mask in masks.items()
        }

    return transform_rows(compute_block, sample.outputs)
