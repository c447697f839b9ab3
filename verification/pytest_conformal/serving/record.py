"""Intervals and error draws from a certified record."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from pytest_conformal.arrays import IntArray
from pytest_conformal.conformal.backend import Array, get_namespace, is_non_numpy_array
from pytest_conformal.conformal.error_sample import HoldMode
from pytest_conformal.conformal.scores import Component, PredictionComponents
from pytest_conformal.errors import InputError, suggest_name
from pytest_conformal.records.schema import RecordData
from pytest_conformal.serving.conversion import get_column_names
from pytest_conformal.serving.draw_coordinates import parse_coordinates
from pytest_conformal.serving.predictor_builder import (
    GuardFunction,
    build_predictor,
    split_extra_levels,
)
from pytest_conformal.serving.ragged_request import RaggedRequest
from pytest_conformal.serving.request import Request

type Seed = int | np.random.Generator | None
_SUFFIXED_COMPONENTS: tuple[Component, ...] = ("std", "lower", "upper")


class Record:
    """A model's certified intervals, from `load_record` or `Certificate.record`.

    The methods take NumPy, JAX or PyTorch arrays of any leading shape, called `batch` below. An
    array output adds its own trailing axes. A row that is not served gets NaN.

    Attributes
    ----------
    name : str
        The spec's name.
    model_sha256 : str
        The certified model's hash.
    confidence : float or None
        The default nominal coverage.
    confidence_levels : tuple of float
        Every nominal coverage that `interval` serves, starting with the default.
    shown : float or None
        The minimum over all claims of the 95% lower confidence bound on coverage.
    outputs : tuple of str
        The names of the outputs.
    data : mapping
        The content of the record's JSON file.
    """

    def __init__(
        self,
        parsed: RecordData,
        data: Mapping[str, Any],
        guard_function: GuardFunction | None = None,
    ) -> None:
        self.data = data
        self.parsed = parsed
        self.name = parsed.name
        self.model_sha256 = parsed.model_sha256
        self.confidence = parsed.confidence
        self.shown = parsed.coverage_lower_bound
        self.outputs = tuple(parsed.outputs)
        self.predictor = build_predictor(parsed, guard_function)
        self._extrapolating_predictor = self.predictor.allow_extrapolation()
        self._extra_levels = {
            level: Record(level_data, data, guard_function)
            for level, level_data in split_extra_levels(parsed).items()
        }
        self.confidence_levels = (self.confidence, *self._extra_levels) if self.confidence else ()

    def interval(
        self,
        output: str,
        predictions: Array | None = None,
        *,
        inputs: Any = None,
        std: Array | None = None,
        lower: Array | None = None,
        upper: Array | None = None,
        confidence: float | None = None,
        accepted: Array | None = None,
        uncertified: bool = False,
        extrapolate: bool = False,
    ) -> tuple[Array, Array]:
        """Compute the prediction interval of one output.

        Parameters
        ----------
        output : str
            The output's name.
        predictions : array-like of shape batch, optional
            The predictions, as the model returns them. Only a quantile score can omit them.
        inputs : data frame, mapping, or array-like of shape (*batch, input_count), optional
            The inputs that the record's guard, domain, bins or scale model read. If they are
            given, they must include every input that has a domain or a tested range.
        std : array-like of shape batch, optional
            The model's standard deviation, which a normalized score requires.
        lower, upper : array-like of shape batch, optional
            The model's quantiles, which a quantile score requires.
        confidence : float, optional
            One of `confidence_levels`. By default, the first.
        accepted : boolean array-like of shape batch, optional
            The guard's result, if the record cannot compute it from `inputs`.
        uncertified : bool, default False
            Whether to serve an output whose coverage was measured but not claimed.
        extrapolate : bool, default False
            Whether to also serve outside the domain, the tested ranges and the tested bins and
            categories, where no coverage is claimed. The guard still applies.

        Returns
        -------
        lower, upper : arrays of shape batch
            The bounds, in physical units.

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> lower, upper = record.interval("Q_e", [2.0, 40.0])
        >>> ((lower < [2.0, 40.0]) & ([2.0, 40.0] < upper)).tolist()
        [True, True]
        """
        record = self._select_level(confidence)
        record._validate_output(output, uncertified)
        components: PredictionComponents = {
            "prediction": predictions,
            "std": std,
            "lower": lower,
            "upper": upper,
        }
        request = record._build_request({output: components}, inputs, accepted, extrapolate)
        return record._compute_bounds(request)[output]

    def intervals(
        self,
        predictions: Mapping[str, Array],
        *,
        inputs: Any = None,
        confidence: float | None = None,
        accepted: Array | None = None,
        uncertified: bool = False,
        extrapolate: bool = False,
    ) -> dict[str, tuple[Array, Array]]:
        """Compute the prediction intervals of several outputs.

        Parameters
        ----------
        predictions : mapping or data frame of array-likes of shape batch
            The model's values, by `<output>`, `<output>_std`, `<output>_lower` or `<output>_upper`.
        inputs, confidence, accepted, uncertified, extrapolate
            See `interval`.

        Returns
        -------
        dict
            The bounds `(lower, upper)` of each output, of shape batch, in physical units.

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> lower, upper = record.intervals({"Q_e": [2.0, 40.0], "Q_i": [3.0, 55.0]})["Q_i"]
        >>> lower.shape
        (2,)
        """
        record = self._select_level(confidence)
        components = record._group_components(predictions, uncertified)
        request = record._build_request(components, inputs, accepted, extrapolate)
        return record._compute_bounds(request)

    def is_supported(
        self,
        inputs: Any,
        *,
        predictions: Mapping[str, Array] | None = None,
        accepted: Array | None = None,
    ) -> Array:
        """Test which rows are served without `extrapolate`. JAX and PyTorch can trace this.

        Parameters
        ----------
        inputs, accepted
            See `interval`.
        predictions : mapping or data frame of array-likes of shape batch, optional
            See `intervals`. If they are given, their tested ranges and bins also apply.

        Returns
        -------
        boolean array of shape batch

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> inputs = np.array([0.5, 2.0, 2.0, 1.0, 1.0, -1.0, 2.0, 1.0])
        >>> record.is_supported([inputs, 100 * inputs]).tolist()
        [True, False]
        """
        self._raise_if_no_interval()
        components = {} if predictions is None else self._group_components(predictions, True)
        return self._build_request(components, inputs, accepted).compute_supported_mask()

    def sample(
        self,
        predictions: Mapping[str, Array],
        draws: int,
        *,
        seed: Seed = None,
        held: HoldMode = False,
        coordinates: Any = None,
        inputs: Any = None,
        accepted: Array | None = None,
        uncertified: bool = False,
        extrapolate: bool = False,
    ) -> dict[str, Array]:
        """Sample true values, by adding calibration errors to the predictions.

        The outputs of one row keep the correlation of their errors.

        Parameters
        ----------
        predictions : mapping or data frame of array-likes of shape batch
            See `intervals`.
        draws : int
            The number of draws, at least 1.
        seed : int or numpy.random.Generator, optional
            The source of randomness.
        held : bool or "run", default False
            Within a draw, the rows get independent errors (False), one shared error (True), or
            the errors of one calibration group ("run").
        coordinates : mapping or data frame of array-likes of shape batch, optional
            With held="run", each row gets the group's error at the nearest coordinates. A record
            with `calibration.coordinates` requires at least one of those columns. Any other
            record assigns the group's errors in the order of its table.
        inputs, accepted, uncertified, extrapolate
            See `interval`.

        Returns
        -------
        dict
            An array of shape (draws, *batch) for each output, in physical units.

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> record.sample({"Q_e": [2.0, 40.0]}, 1000, seed=0)["Q_e"].shape
        (1000, 2)
        """
        components = self._group_components(predictions, uncertified)
        request = self._build_request(components, inputs, accepted, extrapolate)
        draw_indices = self._sample_indices(draws, request.batch_shape, held, coordinates, seed)
        return self._add_errors(request, draw_indices)

    def draws(
        self,
        count: int,
        states: int,
        *,
        held: HoldMode = False,
        coordinates: Any = None,
        seed: Seed = None,
    ) -> IntArray:
        """Sample the error indices that `sample` would use, to pass them to `perturb`.

        Parameters
        ----------
        count : int
            The number of draws, at least 1.
        states : int
            The number of rows in each draw.
        held, coordinates, seed
            See `sample`. Each coordinate has the shape (states,).

        Returns
        -------
        integer array of shape (count, states)

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> record.draws(100, 25, held=True, seed=0).shape
        (100, 25)
        """
        return self._sample_indices(count, (states,), held, coordinates, seed)

    def _sample_indices(
        self, count: int, shape: tuple[int, ...], held: HoldMode, coordinates: Any, seed: Seed
    ) -> IntArray:
        if not isinstance(count, Integral) or count < 1:
            raise InputError(
                f"the number of draws must be an integer of at least 1, but is {count!r}.",
                code="serving-invalid-draw-count",
            )
        if held not in (True, False, "run"):
            raise InputError(
                f"held must be False, True or 'run', but is {held!r}.", code="serving-invalid-held"
            )
        error_sample, row_count = self.predictor.error_sample, math.prod(shape)
        columns = parse_coordinates(coordinates, shape, held, error_sample)
        rng = np.random.default_rng(seed)
        indices = error_sample.sample_row_indices(count, row_count, held, rng, columns)
        return np.broadcast_to(indices, (count, row_count))

    def perturb(
        self,
        predictions: Mapping[str, Array],
        draw: Array,
        *,
        inputs: Any = None,
        accepted: Array | None = None,
        uncertified: bool = False,
        extrapolate: bool = False,
    ) -> dict[str, Array]:
        """Apply one draw of errors. This is a pure function, so JAX and PyTorch can trace it.

        Parameters
        ----------
        predictions : mapping or data frame of array-likes of shape batch
            See `intervals`.
        draw : int, or integer array of shape batch
            An error index for all rows, or one for each row, as from `draws`. Any integer is valid.
        inputs, accepted, uncertified, extrapolate
            See `interval`.

        Returns
        -------
        dict
            An array of shape batch for each output, in physical units.

        Examples
        --------
        >>> record = load_record(
        ...     "reports/approved/transport-iter.json", model="fixtures/transport-iter/model.onnx"
        ... )
        >>> (draw,) = record.draws(1, 2, seed=0)
        >>> record.perturb({"Q_e": [2.0, 40.0]}, draw)["Q_e"].shape
        (2,)
        """
        components = self._group_components(predictions, uncertified)
        request = self._build_request(components, inputs, accepted, extrapolate, like=draw)
        draw = draw if is_non_numpy_array(draw) else np.asarray(draw)
        xp, draw_shape = get_namespace(draw), tuple(draw.shape)
        if not xp.isdtype(draw.dtype, "integral") or draw_shape not in ((), request.batch_shape):
            raise InputError(
                f"draw must be an integer, or an integer array of shape {request.batch_shape}, but "
                f"has the dtype {draw.dtype} and the shape {draw_shape}.",
                code="serving-invalid-draw",
            )
        return self._add_errors(request, xp.reshape(draw, (-1,)))

    def _select_level(self, confidence: float | None) -> Record:
        """Only the intervals of the result are valid: stored errors belong to the first level."""
        if confidence is None:
            return self
        self._raise_if_no_interval()
        if not isinstance(confidence, Real) or float(confidence) not in self.confidence_levels:
            raise InputError(
                f"confidence is {confidence!r}, but {self.name} is calibrated only for "
                f"{list(self.confidence_levels)}. Add the level to the spec's `confidence`, and "
                "certify it again.",
                code="serving-unknown-confidence",
            )
        return self._extra_levels.get(float(confidence), self)

    def _add_errors(self, request: Request, draw_indices: Array) -> dict[str, Array]:
        if isinstance(request, RaggedRequest):
            request.raise_if_ragged_output()
        with np.errstate(all="ignore"):
            return {
                output: request.build_response(
                    output, self.predictor.perturb(output, prediction, draw_indices)
                )
                for output, prediction in request.build_predictions().items()
            }

    def _compute_bounds(self, request: Request) -> dict[str, tuple[Array, Array]]:
        bounds = {}
        for output, prediction in request.build_predictions().items():
            with np.errstate(all="ignore"):
                lower, upper = self.predictor.outputs[output].compute_bounds(prediction)
            bounds[output] = (
                request.build_response(output, lower),
                request.build_response(output, upper),
            )
        return bounds

    def _build_request(
        self,
        components: Mapping[str, PredictionComponents],
        inputs: Any,
        accepted: Array | None,
        extrapolate: bool = False,
        like: Array = None,
    ) -> Request:
        predictor = self._extrapolating_predictor if extrapolate else self.predictor
        grids = [kind.grid for kind in predictor.region.inputs.values()]
        grids += [interval.method.grid for interval in predictor.outputs.values()]
        if any(grid.is_variable for grid in grids):
            return RaggedRequest(predictor, components, inputs, accepted, like)
        allows_partial_inputs = self.parsed.format < 3
        return Request(predictor, components, inputs, accepted, like, allows_partial_inputs)

    def _group_components(
        self, predictions: Any, uncertified: bool
    ) -> dict[str, PredictionComponents]:
        if (keys := get_column_names(predictions)) is None:
            raise InputError(
                "predictions must be a mapping by output name, such as {'y': values}, but has the "
                f"type {type(predictions).__name__}.",
                code="serving-unnamed-predictions",
            )
        suffixed_keys: dict[str, tuple[str, Component]] = {
            f"{output}_{component}": (output, component)
            for output in self.outputs
            for component in _SUFFIXED_COMPONENTS
            if f"{output}_{component}" not in self.outputs
        }
        components: dict[str, PredictionComponents] = {}
        for key in keys:
            default: tuple[str, Component] = (key, "prediction")
            output, component = suffixed_keys.get(key, default)
            self._validate_output(output, uncertified)
            components.setdefault(output, {})[component] = predictions[key]
        return components

    def _raise_if_no_interval(self) -> None:
        if reason := self.parsed.no_interval:
            raise InputError(f"{self.name} has no interval: {reason}", code="serving-no-interval")

    def _validate_output(self, output: str, uncertified: bool) -> None:
        self._raise_if_no_interval()
        if not isinstance(output, str):
            raise InputError(
                "output must be a name, as in interval('y', predictions), but has the type "
                f"{type(output).__name__}.",
                code="serving-invalid-output",
            )
        if output not in self.outputs:
            raise InputError(
                f"{self.name} has no output '{output}'. {suggest_name(output, self.outputs)}",
                code="serving-unknown-output",
            )
        if not self.parsed.outputs[output].is_claimed and not uncertified:
            raise InputError(
                f"{self.name} has no coverage claim for {output}: its coverage was only measured. "
                "Add a claim to the spec, or pass uncertified=True.",
                code="serving-unclaimed-output",
            )
