"""How one output's raw model values become a `Prediction`: transform, score, grid and bins."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import Literal

from pytest_conformal.conformal.backend import Array, is_non_numpy_array
from pytest_conformal.conformal.binning import Binning
from pytest_conformal.conformal.candidate_bins import list_bins_between, list_candidate_bins
from pytest_conformal.conformal.grid import Grid
from pytest_conformal.conformal.precision import ROUNDING_ULPS, get_float_info, is_single_precision
from pytest_conformal.conformal.scores import (
    AbsoluteScore,
    Component,
    ConformityScore,
    Prediction,
    PredictionComponents,
)
from pytest_conformal.conformal.transforms import TRANSFORMS, TransformName

NOT_POSITIVE_MESSAGE = "is not positive, which `transform: log` requires (try `signed-log`)"


@dataclass(frozen=True)
class IntervalMethod:
    transform: TransformName = "identity"
    score: ConformityScore = field(default_factory=AbsoluteScore)
    returns: Literal["physical", "transformed"] = "physical"
    grid: Grid = field(default_factory=Grid)
    prediction_binning: Binning | None = None

    @property
    def prediction_bin_count(self) -> int:
        """The number of prediction bins within each bin of the `by` column."""
        return len(self.prediction_binning.names) if self.prediction_binning else 1

    def build_prediction(
        self,
        components: PredictionComponents,
        column_bin_indices: Array | None = None,
        inputs: Mapping[str, Array] = {},
    ) -> Prediction:
        """`components` are (rows, cells). Invalid values propagate: see `find_invalid_cells`."""
        transformed = {
            component: values if component == "std" else self._transform_model_values(values)
            for component, values in components.items()
        }
        prediction = self.score.build_prediction(transformed, inputs, self.grid)
        return replace(prediction, bin_indices=self.assign_bins(components, column_bin_indices))

    def find_invalid_cells(
        self, components: PredictionComponents
    ) -> Iterator[tuple[Component, Array, str]]:
        """For each way in which a finite value is invalid, yield its component, mask and reason."""
        for component, values in components.items():
            if component == "std":
                yield component, values < 0, "is negative, but a standard deviation must be >= 0"
            elif self.transform == "log" and self.returns == "physical":
                yield component, values <= 0, NOT_POSITIVE_MESSAGE

    def compute_point_prediction(self, components: PredictionComponents) -> Array:
        """In physical units, without a round trip through the transform if none is needed."""
        if "prediction" not in components:
            averaged = [components["lower"], components["upper"]]
        elif self.returns == "physical":
            return components["prediction"]
        else:
            averaged = [components["prediction"]]
        return self.to_physical(sum(map(self._transform_model_values, averaged)) / len(averaged))

    def compute_required_prediction(self, components: PredictionComponents) -> Array:
        """The point prediction from the required components, which may be all that serving gets."""
        return self.compute_point_prediction(
            {name: components[name] for name in self.score.required_components}
        )

    def to_physical(self, transformed: Array) -> Array:
        return TRANSFORMS[self.transform].inverse(transformed)

    def to_transformed(self, physical: Array) -> Array:
        return TRANSFORMS[self.transform].forward(physical)

    def get_bin_names(self, column_binning: Binning | None) -> list[str]:
        """In the order of the bin indices. The list is empty if there are no bins."""
        names = [binning.names for binning in (column_binning, self.prediction_binning) if binning]
        if len(names) == 2:
            return [f"{first} and {second}" for first in names[0] for second in names[1]]
        return names[0] if names else []

    def assign_bins(
        self, components: PredictionComponents, column_bin_indices: Array | None
    ) -> Array | None:
        if not self.prediction_binning:
            return column_bin_indices
        indices = self.prediction_binning.assign_by_edges(
            self.compute_required_prediction(components)[:, 0]
        )
        if column_bin_indices is None:
            return indices
        return column_bin_indices * self.prediction_bin_count + indices

    def list_candidate_prediction_bins(self, components: PredictionComponents) -> list[Array]:
        """List the prediction bins that NumPy may assign in float64: see `candidate_bins`."""
        if not self.prediction_binning:
            return []
        required = {name: components[name][:, 0] for name in self.score.required_components}
        if "prediction" in required and (
            self.returns == "physical" or self.transform == "identity"
        ):
            return list_candidate_bins(self.prediction_binning, required["prediction"])
        transformed = [self._transform_model_values(values) for values in required.values()]
        if not (is_non_numpy_array(transformed[0]) or is_single_precision(transformed[0])):
            return []
        center = sum(transformed) / len(transformed)
        slack = self.compute_rounding_slack(transformed)
        return list_bins_between(
            self.prediction_binning,
            self.to_physical(center - slack),
            self.to_physical(center + slack),
        )

    def compute_rounding_slack(self, transformed: Sequence[Array]) -> Array:
        """Bound the rounding error of a sum of `transformed` values and of its inverse."""
        info = get_float_info(transformed[0])
        rounding = ROUNDING_ULPS * float(info.eps)
        slack = rounding * reduce(add, map(abs, transformed))
        return slack + rounding if self.transform == "log" else slack

    def _transform_model_values(self, values: Array) -> Array:
        return values if self.returns == "transformed" else self.to_transformed(values)
