"""Statistics of the predictions themselves: a checksum, extremes, and degenerate values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pytest_conformal.scan.batch import ScoredBatch
from pytest_conformal.surrogate import Surrogate

_MAX_DEGENERATE_FRACTION = 0.05  # of crossed quantiles or zero scales, which may be accidents


@dataclass(frozen=True)
class Extreme:
    value: float
    locate: Callable[[], str]  # lazy, since finding a row's line is slow
    inputs: dict[str, object]


@dataclass(frozen=True)
class PredictionStats:
    row_count: int
    checksum: int  # the same for the same predictions, in any order or file format
    extremes: tuple[Extreme, ...]  # the minimum and the maximum, of an output with `bounds`
    crossed_quantile_count: int
    zero_scale_count: int
    zero_scale_miss_count: int

    def __add__(self, other: PredictionStats) -> PredictionStats:
        extremes = self.extremes + other.extremes
        return PredictionStats(
            self.row_count + other.row_count,
            (self.checksum + other.checksum) % 2**64,
            tuple(select(extremes, key=lambda e: e.value) for select in (min, max) if extremes),
            self.crossed_quantile_count + other.crossed_quantile_count,
            self.zero_scale_count + other.zero_scale_count,
            self.zero_scale_miss_count + other.zero_scale_miss_count,
        )


type _StatsByOutput = dict[str, PredictionStats]


class PredictionStatsAccumulator:
    def __init__(self, surrogate: Surrogate) -> None:
        self._surrogate = surrogate

    def summarize_batch(self, batch: ScoredBatch) -> _StatsByOutput:
        return {name: self._summarize_output(batch, name) for name in batch.outputs}

    def merge_states(self, left: _StatsByOutput, right: _StatsByOutput) -> _StatsByOutput:
        return {name: left[name] + right[name] for name in left}

    def finalize_state(self, state: _StatsByOutput) -> _StatsByOutput:
        return state

    def _summarize_output(self, batch: ScoredBatch, output: str) -> PredictionStats:
        components, scores = batch.components[output], batch.scores[output]
        if points := batch.points.get(output):  # each point then counts as a row
            components, scores = points.components, points.scores
        checksum = sum(int(values.view(np.uint64).sum()) for values in components.values())
        if output in self._surrogate.spec.derived_outputs:
            checksum = 0  # it identifies the model, which a derived function is not part of
        has_bounds = self._surrogate.spec.outputs[output].bounds
        crossed_count, zero_scale_scores = 0, np.empty(0)
        if "lower" in components:
            crossed_count = int(np.count_nonzero(components["lower"] > components["upper"]))
        if "std" in components:
            zero_scale_scores = scores[components["std"] == 0].max(axis=1)
        return PredictionStats(
            len(scores),
            checksum % 2**64,
            self._find_extremes(batch, output) if has_bounds else (),
            crossed_count,
            len(zero_scale_scores),
            int(np.count_nonzero(zero_scale_scores > 0)),
        )

    def _find_extremes(self, batch: ScoredBatch, output: str) -> tuple[Extreme, ...]:
        method, extremes = self._surrogate.methods[output], []
        with np.errstate(all="ignore"):
            values = method.compute_point_prediction(batch.components[output])
        scalar_inputs = {name: column for name, column in batch.inputs.items() if column.ndim == 1}
        for index in (int(values.argmin()), int(values.argmax())):
            row = index // values.shape[1]
            inputs = {name: column.item(row) for name, column in scalar_inputs.items()}
            extremes.append(
                Extreme(float(values.flat[index]), batch.rows.make_locator(row), inputs)
            )
        return tuple(extremes)


def validate_prediction_stats(surrogate: Surrogate, table_name: str, stats: _StatsByOutput) -> None:
    """Raise if too many of an output's quantiles are crossed, or its scales zero."""
    for name, output_stats in stats.items():
        total_count = output_stats.row_count * surrogate.methods[name].grid.cell_count
        allowed = f"at most {_MAX_DEGENERATE_FRACTION:.0%} are allowed"
        if (count := output_stats.crossed_quantile_count) > _MAX_DEGENERATE_FRACTION * total_count:
            problem = (
                f"in {table_name}, the lower quantile is above the upper in {count:,} of "
                f"{total_count:,} predictions; {allowed}. Check that they are not swapped."
            )
            code = "model-crossed-quantiles"
            raise surrogate.source.make_error(problem, "outputs", name, code=code)
        if (count := output_stats.zero_scale_miss_count) > _MAX_DEGENERATE_FRACTION * total_count:
            problem = (
                f"in {table_name}, std is 0 while the error is not in {count:,} of {total_count:,} "
                f"predictions; {allowed}. Make std positive, or use `score: learned` without the "
                "`std` key."
            )
            raise surrogate.source.make_error(problem, "outputs", name, code="model-zero-std")
