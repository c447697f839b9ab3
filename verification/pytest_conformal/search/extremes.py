"""A search of the domain for each output's minimum and maximum."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from pytest_conformal.arrays import FloatArray
from pytest_conformal.scan.prediction_stats import Extreme
from pytest_conformal.scan.results import ScanResults
from pytest_conformal.search.domain import ALL_EXCLUDED_HINT, SearchDomain
from pytest_conformal.search.messages import format_inputs

_REFINEMENT_COUNT = 8
_CANDIDATE_COUNT = 4
_SIGNS = (-1, 1)  # minimize, maximize


def search_extremes(results: ScanResults) -> tuple[dict[str, list[Extreme]], int]:
    """Return each output's minimum and maximum, and the number of model evaluations."""
    search = _ExtremeSearch(results)
    search.run()
    extremes = {output: list(search.iter_extremes(output)) for output in results.spec.outputs}
    return extremes, search.domain.evaluation_count


class _ExtremeSearch:
    """Samples corners, faces and Sobol points, then refines the best with a decreasing step size.

    It also optimizes the residual from a linear trend, since the slope would hide a local peak.
    """

    def __init__(self, results: ScanResults) -> None:
        self._results = results
        self.domain = SearchDomain(results)
        self._slopes: dict[tuple[str, int], FloatArray] = {}
        # (output, sign, is_detrended) -> the best values so far, and their points
        self._candidates = {
            key: (np.empty(0), np.empty((0, self.domain.dimension_count)))
            for key in product(results.spec.outputs, _SIGNS, (False, True))
        }

    def run(self) -> None:
        domain, budget = self.domain, self._results.spec.search.budget
        corners, faces = domain.sample_corners(budget // 4), domain.sample_faces(budget // 5)
        initial_points = np.vstack([corners, faces, domain.sample_sobol(budget // 4)])
        self._evaluate_points(initial_points)
        if not domain.evaluation_count:
            problem = (
                f"the guard excludes all {len(initial_points):,} points sampled from it. "
                f"{ALL_EXCLUDED_HINT}"
            )
            raise self._results.source.make_error(problem, "domain", code="domain-all-excluded")
        point_count = (budget - domain.evaluation_count) // _REFINEMENT_COUNT
        for iteration in range(_REFINEMENT_COUNT):
            best_points = np.vstack([points for _, points in self._candidates.values()])
            start_points = best_points[np.arange(point_count) % len(best_points)]
            steps = domain.rng.normal(size=start_points.shape) * 0.2 * 0.6**iteration
            self._evaluate_points(np.clip(start_points + steps, 0, 1))

    def iter_extremes(self, output: str) -> Iterator[Extreme]:
        for sign in _SIGNS:
            values, points = self._candidates[output, sign, False]
            inputs = self.domain.describe_point(points[0])
            yield Extreme(float(values[0]), partial(format_inputs, inputs), inputs)

    def _evaluate_points(self, points: FloatArray) -> None:
        for batch in self.domain.iter_batches(points[self.domain.compute_accepted_mask(points)]):
            self._update_candidates(batch)

    def _update_candidates(self, points: FloatArray) -> None:
        for output, probe in self.domain.probe_points(points).items():
            # An invalid scale gives no interval, so it counts as a NaN prediction.
            keep_mask = probe.valid_mask | np.isinf(probe.physical_values)
            cells = np.where(keep_mask, probe.physical_values, np.nan)
            for sign, is_detrended in product(_SIGNS, (False, True)):
                objective = sign * (sign * cells).max(axis=1)
                if is_detrended:
                    with np.errstate(invalid="ignore"):
                        objective = objective - points @ self._fit_slopes(
                            (output, sign), points, objective
                        )
                best_values, best_points = self._candidates[output, sign, is_detrended]
                values = np.append(best_values, objective)
                order = np.argsort(np.where(np.isnan(values), -np.inf, -sign * values))
                top = order[:_CANDIDATE_COUNT]
                all_points = np.vstack([best_points, points])
                self._candidates[output, sign, is_detrended] = values[top], all_points[top]

    def _fit_slopes(
        self, key: tuple[str, int], points: FloatArray, values: FloatArray
    ) -> FloatArray:
        """Fit the linear trend to the first batch, and return the cached slopes afterwards."""
        if key not in self._slopes:
            finite_mask = np.isfinite(values)
            design_matrix = np.column_stack([points, np.ones(len(points))])[finite_mask]
            coefficients = np.linalg.lstsq(design_matrix, values[finite_mask])[0]
            self._slopes[key] = coefficients[:-1].astype(float)
        return self._slopes[key]
