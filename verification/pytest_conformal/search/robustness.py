"""The largest change of each output between nearby inputs: a search, and an optional proof."""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass

import numpy as np

from pytest_conformal.arrays import BoolArray, FloatArray, IntArray, concatenate_rows, take_rows
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.domain import ALL_EXCLUDED_HINT, SearchDomain
from pytest_conformal.search.proving import Proof, ProofAttempt, ProofGoal, prove_goals

_SEGMENT_COUNT = 4
_REFINEMENT_COUNT = 6
_CANDIDATE_COUNT = 4
_TIGHTNESS = 1.4  # a proved bound is refined to at most this multiple of the observed change


@dataclass(frozen=True)
class LargestChange:
    """The largest observed change of one output, in half-widths."""

    change: float
    input_pair: tuple[dict[str, object], ...]
    evaluation_count: int
    proof: Proof | None = None
    is_refuted: bool = False  # whether the prover found a counterexample
    change_at_test_rows: float | None = None  # the largest that the prover observed


def search_largest_changes(results: ScanResults, radius: float) -> dict[str, LargestChange]:
    """`radius` is the largest step in each input, as a fraction of its range in `domain`."""
    search = _PairSearch(results, radius)
    search.run()
    return {
        output: LargestChange(
            float(changes[0]),
            tuple(search.domain.describe_point(point) for point in pairs[0]),
            search.domain.evaluation_count,
        )
        for output, (changes, pairs) in search.candidates.items()
    }


def prove_max_change(
    results: ScanResults, searched: Mapping[str, LargestChange], radius: float, max_change: float
) -> dict[str, LargestChange]:
    """Add a proof around the test rows to `searched`, in units of each row's own half-width."""
    domain, tables = SearchDomain(results), [split.table for split in results.splits.values()]
    rows = concatenate_rows([(dict(table.sample.inputs), table.sample.outputs) for table in tables])
    inputs, labelled_predictions = take_rows(rows, slice(results.spec.search.budget))
    centers = domain.stack_values(inputs)
    sampled_fraction = len(centers) / sum(table.row_count for table in tables)

    def build_goal(output: str) -> ProofGoal:
        interval = results.calibration.get_interval(output)
        prediction = labelled_predictions[output].prediction
        error_units = interval.compute_error_unit(prediction)

        def compute_change(row_indices: IntArray, physical_values: FloatArray) -> FloatArray:
            transformed = interval.method.to_transformed(physical_values)
            difference = transformed - prediction.point_prediction[row_indices]
            return np.asarray(difference / error_units[row_indices])

        return ProofGoal(compute_change, (-max_change, max_change), _TIGHTNESS)

    def merge_attempt(largest: LargestChange, attempt: ProofAttempt) -> LargestChange:
        proof = replace(
            attempt.proof,
            bound=attempt.proof.bound if sampled_fraction == 1 else None,
            proved_fraction=attempt.proof.proved_fraction * sampled_fraction,
        )
        largest = replace(largest, proof=proof, is_refuted=attempt.is_refuted)
        if not attempt.worst_inputs:
            return largest
        change = np.inf if np.isnan(attempt.worst_value) else abs(attempt.worst_value)
        if change > largest.change:
            center = domain.describe_values(centers[attempt.worst_region_index])
            largest = replace(largest, change=change, input_pair=(center, attempt.worst_inputs))
        return replace(largest, change_at_test_rows=change)

    offsets = radius * (domain.upper - domain.lower)
    goals = {output: build_goal(output) for output in searched}
    attempts = prove_goals(results, goals, (centers - offsets, centers + offsets))
    return {output: merge_attempt(searched[output], attempts[output]) for output in searched}


class _PairSearch:
    """Samples pairs at test rows and across the domain, searches for jumps, then refines."""

    def __init__(self, results: ScanResults, radius: float) -> None:
        self._results, self._radius = results, radius
        self.domain = SearchDomain(results)
        self._intervals = results.calibration.predictor.outputs
        cell_counts = [interval.method.grid.cell_count for interval in self._intervals.values()]
        self._cell_offsets, self._cell_count = np.cumsum([0, *cell_counts[:-1]]), sum(cell_counts)
        # output -> the largest changes so far, and their pairs of points
        self.candidates = {
            output: (np.empty(0), np.empty((0, 2, self.domain.dimension_count)))
            for output in results.spec.outputs
        }

    def run(self) -> None:
        domain, budget = self.domain, self._results.spec.search.budget
        test_points = self._sample_test_points(budget // 16)
        corners = domain.sample_corners(budget // 50)
        midpoints = np.vstack([test_points, corners, domain.sample_sobol(budget // 16)])
        steps = np.asarray(domain.rng.choice([-self._radius, self._radius], midpoints.shape))
        self._evaluate_pairs(self._build_pairs(midpoints, steps))
        self._search_discontinuities(budget * 9 // 20)
        if not any(len(changes) for changes, _ in self.candidates.values()):
            problem = (
                f"the guard excludes every pair of points sampled from it. {ALL_EXCLUDED_HINT}"
            )
            raise self._results.source.make_error(problem, "domain", code="domain-all-excluded")
        pair_count = (budget - domain.evaluation_count) // (2 * _REFINEMENT_COUNT)
        for iteration in range(_REFINEMENT_COUNT):
            self._refine_candidates(pair_count, 0.1 * 0.5**iteration)

    def _sample_test_points(self, max_count: int) -> FloatArray:
        samples = (split.table.sample for split in self._results.splits.values())
        points = np.vstack([self.domain.encode_inputs(sample.inputs) for sample in samples])
        return self.domain.rng.permutation(points)[:max_count]

    def _search_discontinuities(self, budget: int) -> None:
        """Subdivide long lines, and recurse into the segment whose change is the outlier.

        A close pair rarely straddles a discontinuity, but a line across the domain often does.
        """
        domain = self.domain
        depth = max(1, int(np.ceil(np.log(self._radius) / -np.log(_SEGMENT_COUNT))))
        line_count = max(1, budget // ((_SEGMENT_COUNT + 1) * depth + 2))
        starts, ends = domain.sample_sobol(line_count), domain.sample_faces(line_count)
        corners = domain.sample_corners(line_count // 2 + 1)[:line_count]
        ends[: len(corners)] = corners
        ends[:, domain.numeric_dimension_count :] = starts[:, domain.numeric_dimension_count :]
        fractions = np.linspace(0, 1, _SEGMENT_COUNT + 1)[None, :, None]
        line_indices = np.arange(line_count)
        for _ in range(depth):
            lines = starts[:, None] + fractions * (ends - starts)[:, None]
            segments = np.concatenate(
                [self._find_outlier_segments(batch) for batch in domain.iter_batches(lines)]
            )
            starts, ends = lines[line_indices, segments], lines[line_indices, segments + 1]
        self._evaluate_pairs(np.stack([starts, ends], axis=1))

    def _find_outlier_segments(self, lines: FloatArray) -> IntArray:
        predictions, error_units, _ = self._predict_lines(lines)
        with np.errstate(all="ignore"):
            changes = np.diff(predictions, axis=2)
            median_change = np.median(np.nan_to_num(changes), axis=2, keepdims=True)
            deviations = np.abs(changes - median_change) / error_units[:, :, 1:]
        return np.asarray(np.nan_to_num(deviations, nan=-1.0).max(axis=0).argmax(axis=1))

    def _refine_candidates(self, pair_count: int, step_size: float) -> None:
        rng = self.domain.rng
        best_pairs = np.vstack([pairs for _, pairs in self.candidates.values()])
        pairs = best_pairs[np.arange(pair_count) % len(best_pairs)]
        midpoints, steps = pairs.mean(axis=1), pairs[:, 1] - pairs[:, 0]
        # Half of the pairs move their midpoint; the others change only their direction.
        displacements = rng.normal(size=midpoints.shape) * step_size
        midpoints += displacements * rng.integers(2, size=(pair_count, 1))
        flip_mask = rng.random(steps.shape) < 0.2
        steps = np.where((steps >= 0) ^ flip_mask, self._radius, -self._radius)
        self._evaluate_pairs(self._build_pairs(midpoints, steps))

    def _build_pairs(self, midpoints: FloatArray, steps: FloatArray) -> FloatArray:
        numeric_mask = np.arange(self.domain.dimension_count) < self.domain.numeric_dimension_count
        steps = steps * numeric_mask
        midpoints = np.clip(midpoints, np.abs(steps) / 2, 1 - np.abs(steps) / 2)
        return np.stack([midpoints - steps / 2, midpoints + steps / 2], axis=1).clip(0, 1)

    def _evaluate_pairs(self, pairs: FloatArray) -> None:
        for batch in self.domain.iter_batches(pairs):
            self._update_candidates(batch)

    def _update_candidates(self, pairs: FloatArray) -> None:
        predictions, error_units, accepted_mask = self._predict_lines(pairs)
        pair_mask = accepted_mask.all(axis=1)
        with np.errstate(all="ignore"):
            differences = np.abs(predictions[..., 1] - predictions[..., 0])
            cell_changes = differences / error_units.mean(axis=2)
        output_changes = np.maximum.reduceat(cell_changes, self._cell_offsets)[:, pair_mask]
        for output, changes in zip(self._results.spec.outputs, output_changes, strict=True):
            best_changes, best_pairs = self.candidates[output]
            changes = np.append(best_changes, np.where(np.isnan(changes), np.inf, changes))
            top = np.argsort(-changes)[:_CANDIDATE_COUNT]
            self.candidates[output] = changes[top], np.vstack([best_pairs, pairs[pair_mask]])[top]

    def _predict_lines(self, lines: FloatArray) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Return predictions and half-widths as (cells, lines, points), and the accepted mask.

        Both are NaN at excluded points.
        """
        points = lines.reshape(-1, self.domain.dimension_count)
        accepted_mask = self.domain.compute_accepted_mask(points)
        predictions, error_units = np.full((2, self._cell_count, len(points)), np.nan)
        if accepted_mask.any():
            probes = self.domain.probe_points(points[accepted_mask])
            predictions[:, accepted_mask] = np.hstack(
                [probe.prediction.point_prediction for probe in probes.values()]
            ).T
            error_units[:, accepted_mask] = np.hstack(
                [
                    self._intervals[output].compute_error_unit(probe.prediction)
                    for output, probe in probes.items()
                ]
            ).T
        shape = lines.shape[:2]
        return (
            predictions.reshape(-1, *shape),
            error_units.reshape(-1, *shape),
            accepted_mask.reshape(shape),
        )
