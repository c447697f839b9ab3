"""Branch and bound: bisect boxes until each claim is proved or refuted, or the budget runs out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray
from pytest_conformal.proofs.forms import UNIT_ROUNDOFF, UnsupportedGraphError
from pytest_conformal.proofs.network import Enclosure, Network

# Maps rows of inputs to the guard's accepted mask, and the output cells of the accepted rows.
type Runtime = Callable[[FloatArray], tuple[BoolArray, FloatArray]]

_SPLIT_BATCH_SIZE = 32
_MAX_ASPECT_RATIO = 16
_SIDE_SIGNS = np.array([-1.0, 1.0])  # the lower side is negated, so larger is worse on both sides


@dataclass(frozen=True)
class Claim:
    """The claim that some quantities are finite and within `limits` in every region.

    `compute_quantities` takes each row's region index and output cells. It must be non-decreasing
    in every cell, so that it maps the bounds of the cells to the bounds of the quantities.
    """

    compute_quantities: Callable[[IntArray, FloatArray], FloatArray]
    cell_indices: IntArray  # for each quantity, the cell that it is most sensitive to
    limits: tuple[float, float]
    # After the proof, refine while the bound exceeds this multiple of the largest observed value.
    tightness: float | None = None


@dataclass(frozen=True)
class Witness:
    """Inputs that the guard accepts, and the quantity that the runtime returns for them."""

    region_index: int
    inputs: FloatArray
    value: float


@dataclass(frozen=True)
class ProofResult:
    verdict: Literal["proved", "refuted", "inconclusive"]
    bound: tuple[float, float]  # valid in every region, for any verdict
    worst_witness: Witness | None  # the closest to a limit, or the furthest beyond one
    proved_volume_fraction: float  # averaged over the regions
    proved_region_count: int
    box_count: int


@dataclass(frozen=True)
class _Boxes:
    region_indices: IntArray
    lower: FloatArray
    upper: FloatArray
    volumes: FloatArray  # as fractions of the region
    signed_bounds: FloatArray  # (boxes, claims, sides)
    split_axes: IntArray  # -1 if the box is at the resolution of float32

    def select(self, mask: BoolArray) -> _Boxes:
        return _Boxes(*(getattr(self, field.name)[mask] for field in fields(self)))

    def concatenate(self, other: _Boxes) -> _Boxes:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return _Boxes(*map(np.concatenate, pairs))


def prove_claims(
    network: Network,
    runtime: Runtime,
    regions: tuple[FloatArray, FloatArray],
    claims: Sequence[Claim],
    budget: int,
) -> list[ProofResult]:
    """`regions` has the lower and upper corners of boxes. Bisection adds at most `budget` boxes."""
    # The matrix products are small, so additional BLAS threads only spin-wait.
    with np.errstate(all="ignore"), threadpool_limits(1, "blas"):
        return _BranchAndBound(network, runtime, regions, claims).run(budget)


class _BranchAndBound:
    def __init__(
        self,
        network: Network,
        runtime: Runtime,
        regions: tuple[FloatArray, FloatArray],
        claims: Sequence[Claim],
    ) -> None:
        self._network, self._runtime, self._claims = network, runtime, claims
        self._lower, self._upper = regions
        limits = [claim.limits for claim in claims]
        self._signed_limits = np.minimum(_SIDE_SIGNS * limits, np.finfo(float).max)
        self._worst_observed = np.full((len(claims), 2), -np.inf)  # signed, (claims, sides)
        self._witnesses: dict[tuple[int, int], Witness] = {}

    def run(self, budget: int) -> list[ProofResult]:
        # Most regions are far from every limit, and a coarse enclosure is sufficient for those.
        boxes = self._bound_regions(np.arange(len(self._lower)), coarse=True)
        open_mask = np.asarray((boxes.signed_bounds > self._compute_targets()).any(axis=(1, 2)))
        if open_mask.any():
            refined = self._bound_regions(boxes.region_indices[open_mask], coarse=False)
            boxes = boxes.select(~open_mask).concatenate(refined)
        tightening_budget = budget // 10
        while budget >= 2:
            split_mask = self._select_splits(boxes, self._signed_limits, budget // 2)
            if not split_mask.any():
                budget = min(budget, tightening_budget)
                split_mask = self._select_splits(boxes, self._compute_targets(), budget // 2)
            if not split_mask.any():
                break
            budget -= 2 * int(split_mask.sum())
            boxes = boxes.select(~split_mask).concatenate(self._bisect(boxes.select(split_mask)))
        return [self._build_result(index, boxes) for index in range(len(self._claims))]

    def _bound_regions(self, region_indices: IntArray, coarse: bool) -> _Boxes:
        batches = [
            self._bound_boxes(
                indices, self._lower[indices], self._upper[indices], np.ones(len(indices)), coarse
            )
            for indices in np.array_split(region_indices, len(region_indices) // 256 + 1)
        ]
        return reduce(_Boxes.concatenate, batches)

    def _compute_targets(self) -> FloatArray:
        """Return the signed limits, reduced by each claim's `tightness`."""
        factors = np.array([claim.tightness or np.nan for claim in self._claims])
        targets = factors * self._worst_observed.max(axis=1)
        return np.asarray(np.fmin(self._signed_limits, targets[:, None]))

    def _select_splits(self, boxes: _Boxes, targets: FloatArray, max_count: int) -> BoolArray:
        """For each unrefuted claim, select the largest boxes and those most likely to refute it."""
        split_mask = np.zeros(len(boxes.split_axes), dtype=bool)
        unrefuted_mask = (self._worst_observed <= self._signed_limits).all(axis=1)
        for claim_index in np.flatnonzero(unrefuted_mask):
            excess = (boxes.signed_bounds[:, claim_index] - targets[claim_index]).max(axis=1)
            candidates = np.flatnonzero((excess > 0) & (boxes.split_axes >= 0))
            volumes = boxes.volumes[candidates]
            for order in (np.lexsort((volumes, -excess[candidates])), np.lexsort((-volumes,))):
                split_mask[candidates[order[:_SPLIT_BATCH_SIZE]]] = True
        return split_mask & (split_mask.cumsum() <= max_count)

    def _bisect(self, boxes: _Boxes) -> _Boxes:
        axis_mask = np.arange(boxes.lower.shape[1]) == boxes.split_axes[:, None]
        midpoints = (boxes.lower + boxes.upper) / 2
        lower = np.vstack([boxes.lower, np.where(axis_mask, midpoints, boxes.lower)])
        upper = np.vstack([np.where(axis_mask, midpoints, boxes.upper), boxes.upper])
        parents = boxes.concatenate(boxes)
        children = self._bound_boxes(parents.region_indices, lower, upper, parents.volumes / 2)
        np.minimum(children.signed_bounds, parents.signed_bounds, out=children.signed_bounds)
        return children

    def _bound_boxes(
        self,
        region_indices: IntArray,
        lower: FloatArray,
        upper: FloatArray,
        volumes: FloatArray,
        coarse: bool = False,
    ) -> _Boxes:
        enclosure = self._network.enclose(lower, upper, coarse)
        box_indices = np.arange(len(region_indices))
        bounds = np.empty((len(region_indices), len(self._claims), 2))
        midpoints = (lower + upper) / 2
        candidates = [midpoints]
        for claim_index, claim in enumerate(self._claims):
            for side, cells in enumerate((enclosure.lower, enclosure.upper)):
                signed = _to_signed(claim.compute_quantities(region_indices, cells), side)
                bounds[:, claim_index, side] = signed.max(axis=1)
                worst_cells = claim.cell_indices[signed.argmax(axis=1)]
                trend = _SIDE_SIGNS[side] * enclosure.trend[box_indices, worst_cells]
                candidates.append(np.where(trend > 0, upper, np.where(trend < 0, lower, midpoints)))
            # A non-finite value on either side invalidates the bounds on both sides.
            bounds[np.isposinf(bounds[:, claim_index]).any(axis=1), claim_index] = np.inf
        for inputs in candidates:
            self._update_witnesses(inputs, region_indices, enclosure)

        widths = np.nan_to_num((upper - lower) / (self._upper - self._lower)[region_indices])
        widths[upper - lower <= 4 * UNIT_ROUNDOFF * np.maximum(-lower, upper)] = 0
        priority = np.nan_to_num(enclosure.input_sensitivity / widths, posinf=0)
        priority = np.fmax(priority / priority.max(axis=1, keepdims=True), 1 / _MAX_ASPECT_RATIO)
        split_axes = np.where(widths.any(axis=1), (widths * priority).argmax(axis=1), -1)
        return _Boxes(region_indices, lower, upper, volumes, bounds, split_axes)

    def _update_witnesses(
        self, inputs: FloatArray, region_indices: IntArray, enclosure: Enclosure
    ) -> None:
        accepted_mask, cells = self._runtime(inputs)
        if not accepted_mask.any():
            return
        inputs, region_indices = inputs[accepted_mask], region_indices[accepted_mask]
        lower, upper = enclosure.lower[accepted_mask], enclosure.upper[accepted_mask]
        if not (np.isnan(lower) | ((lower <= cells) & (cells <= upper))).all():
            raise UnsupportedGraphError("the runtime's values exceed the rounding error bound")
        for claim_index, claim in enumerate(self._claims):
            values = claim.compute_quantities(region_indices, cells)
            for side in range(2):
                signed = _to_signed(values, side)
                row, column = np.unravel_index(signed.argmax(), signed.shape)
                if signed[row, column] > self._worst_observed[claim_index, side]:
                    self._worst_observed[claim_index, side] = signed[row, column]
                    self._witnesses[claim_index, side] = Witness(
                        int(region_indices[row]), inputs[row], float(values[row, column])
                    )

    def _build_result(self, claim_index: int, boxes: _Boxes) -> ProofResult:
        bounds, limits = boxes.signed_bounds[:, claim_index], self._signed_limits[claim_index]
        proved_mask = (bounds <= limits).all(axis=1)
        excess = self._worst_observed[claim_index] - limits
        lower, upper = _SIDE_SIGNS * bounds.max(axis=0)
        region_count = len(self._lower)
        return ProofResult(
            "refuted" if excess.max() > 0 else "proved" if proved_mask.all() else "inconclusive",
            bound=(float(lower), float(upper)),
            worst_witness=self._witnesses.get((claim_index, int(excess.argmax()))),
            proved_volume_fraction=float(boxes.volumes[proved_mask].sum()) / region_count,
            proved_region_count=region_count - len(np.unique(boxes.region_indices[~proved_mask])),
            box_count=2 * len(boxes.region_indices) - region_count,
        )


def _to_signed(values: FloatArray, side: int) -> FloatArray:
    """Negate the lower side, and map non-finite values to infinity."""
    return np.where(np.isfinite(values), _SIDE_SIGNS[side] * values, np.inf)
