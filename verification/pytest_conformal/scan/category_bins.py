"""The calibration's bins for a categorical `by`, which are known only after its last row."""

from copy import replace

import numpy as np

from pytest_conformal.arrays import IntArray
from pytest_conformal.categories import get_natural_sort_key
from pytest_conformal.conformal.binning import MAX_BIN_COUNT, Binning
from pytest_conformal.resources import CALIBRATION
from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.scan.rows import CategoryEncoder, Rows, compute_missing_mask
from pytest_conformal.spec.loading import SpecFile

type _Chunks = list[tuple[IntArray, list[str]]]  # each batch's codes, and their categories


class CategoryBinAccumulator:
    """Its result is the binning, and the bin of each row."""

    def __init__(self, source: SpecFile, binning: Binning) -> None:
        self._source, self._binning = source, binning

    def assign_first_bin(self, rows: Rows) -> IntArray:
        """No score depends on its bin, so each row is scored as if it had the first category."""
        name = self._binning.column
        missing_mask = compute_missing_mask(rows.categoricals[name])
        hint = "`by` requires a value. Fill it in."
        rows.raise_if_any(missing_mask, f"{name} is empty", hint, code="table-missing-value")
        return np.zeros(len(rows), dtype=np.int32)

    def summarize_batch(self, batch: ScoredBatch) -> _Chunks:
        column, encoder = batch.rows.categoricals[self._binning.column], CategoryEncoder()
        return [(self._encode_keys(encoder, column.codes, column.list_keys()), encoder.names)]

    def merge_states(self, left: _Chunks, right: _Chunks) -> _Chunks:
        return left + right

    def finalize_state(self, state: _Chunks) -> tuple[Binning, IntArray]:
        encoder = CategoryEncoder()
        codes = np.concatenate([self._encode_keys(encoder, *chunk) for chunk in state])
        categories = tuple(sorted(encoder.names, key=get_natural_sort_key))
        binning = replace(self._binning, categories=categories)
        return binning, binning.assign_by_category(encoder.names)[codes]

    def _encode_keys(self, encoder: CategoryEncoder, codes: IntArray, keys: list[str]) -> IntArray:
        codes = encoder.encode_keys(codes, keys)
        if len(encoder) > MAX_BIN_COUNT:
            name = self._binning.column
            problem = f"{name} has over {MAX_BIN_COUNT:,} values. Give `edges` to bin it."
            raise self._source.make_error(
                problem, *CALIBRATION, "by", code="calibration-too-many-bins"
            )
        return codes
