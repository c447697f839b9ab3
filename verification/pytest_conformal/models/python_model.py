"""Predictors for a Python function, a fitted estimator, or a dict of those by output name."""

from collections.abc import Callable, Mapping
from copy import replace
from pathlib import Path
from typing import Any

from pytest_conformal.arrays import InputArrays, count_rows
from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, read_file_prefix
from pytest_conformal.models.classifiers import raise_if_classifier
from pytest_conformal.models.conversion import build_argument, to_float_array
from pytest_conformal.models.dependencies import Dependencies
from pytest_conformal.models.estimators import FeatureConverter
from pytest_conformal.models.functions import UserCode, UserFunction
from pytest_conformal.models.outputs import Names, OutputLayout, Predictions, match_outputs
from pytest_conformal.models.predictor import PredictFunction, Predictor
from pytest_conformal.models.ragged_values import (
    build_ragged_argument,
    has_ragged_values,
    parse_ragged_result,
)


def build_function_predictor(
    function: UserFunction, layout: OutputLayout, takes: str = "array"
) -> Predictor:
    """Inputs and results are copied, so `function` may modify or reuse its buffers."""
    model_name = str(function)

    def predict(inputs: InputArrays) -> Predictions:
        result = _call_with_inputs(function, inputs, takes)
        return _parse_result(result, layout, count_rows(inputs), model_name)

    return Predictor(model_name, layout, predict, lambda: function.dependencies)


def load_joblib_predictor(path: Path, layout: OutputLayout, takes: str = "dataframe") -> Predictor:
    return build_loaded_predictor(*load_joblib(path), layout, takes)


def build_loaded_predictor(
    code: UserCode, model: Any, layout: OutputLayout, takes: str | None
) -> Predictor:
    """`code` and `model` are the results of `load_joblib` or `load_booster`."""
    model_name = format_path(code.source)
    predict = _build_predict_function(model, layout, takes, model_name, code.run)
    return Predictor(model_name, layout, predict, lambda: code.dependencies)


def load_joblib(path: Path) -> tuple[UserCode, Any]:
    """Unpickle `path`, which executes code. Its directory is searched first for user classes."""
    import joblib

    read_file_prefix(path)  # raises if the file is missing or unreadable
    source = path.parent.resolve() / path.name
    code = UserCode(source, "predict", source.parent)
    try:
        return code, code.run(joblib.load, source)
    except InputError as error:
        raise InputError(
            f"{format_path(path)} cannot be loaded ({error.__cause__!r}). Its packages must be "
            "installed, and custom classes must be in a module, not in the script that saved it.",
            code="model-load-failed",
        ) from error


def build_object_predictor(model: Any, layout: OutputLayout, takes: str | None = None) -> Predictor:
    """Wrap an in-memory model. By default an estimator takes a data frame, a function an array."""
    model_name = f"the model {getattr(model, '__name__', type(model).__name__)}"

    def invoke(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (Exception, SystemExit) as error:
            message = f"{model_name} failed with {type(error).__name__}: {error}"
            code = error.code if isinstance(error, InputError) else "model-raised"
            raise InputError(message, code=code) from error

    predict = _build_predict_function(model, layout, takes, model_name, invoke)
    return Predictor(model_name, layout, predict, lambda: Dependencies((), {}))


def _build_predict_function(
    model: Any, layout: OutputLayout, takes: str | None, model_name: str, invoke: Callable[..., Any]
) -> PredictFunction:
    if isinstance(model, Mapping):
        members = {str(key): member for key, member in model.items()}
        matches = match_outputs(layout, list(members), model_name, allow_positional=False)
        functions = [
            _build_predict_function(
                members[key], OutputLayout(names, shapes=layout.shapes), takes, model_name, invoke
            )
            for key, names in matches.items()
        ]
        return lambda inputs: {
            name: values for function in functions for name, values in function(inputs).items()
        }
    if not (is_estimator := hasattr(model, "predict")) and not callable(model):
        raise InputError(
            f"{model_name} is a {type(model).__name__}, which is not callable and has no `predict` "
            "method. Pass a fitted estimator, a function, or a dict of them by output name.",
            code="model-not-callable",
        )
    raise_if_classifier(model, model_name)
    converter = FeatureConverter(model, takes, model_name)
    std_names = tuple(f"{name}_std" for name in layout.outputs)
    kwargs = {"return_std": True} if is_estimator and set(std_names) & set(layout.extras) else {}

    def predict(inputs: InputArrays) -> Predictions:
        row_count = count_rows(inputs)
        if not is_estimator or has_ragged_values(inputs):
            function = model.predict if is_estimator else model
            result = _call_with_inputs(lambda x: invoke(function, x), inputs, takes or "array")
            return _parse_result(result, layout, row_count, model_name)
        result = invoke(model.predict, converter.convert(inputs), **kwargs)
        if not (kwargs and isinstance(result, tuple)):
            return _parse_result(result, layout, row_count, model_name)
        mean, std = (to_float_array(values, model_name) for values in result[:2])
        std_shapes = dict(zip(std_names, map(layout.get_shape, layout.outputs), strict=True))
        std_layout = OutputLayout((), std_names, shapes=std_shapes)
        arrays = layout.split_array(mean, layout.outputs, row_count, model_name)
        arrays |= std_layout.split_array(std, std_names, row_count, model_name)
        return _parse_result(arrays, replace(layout, renamed={}), row_count, model_name)

    return predict


def _call_with_inputs(function: Callable[[Any], Any], inputs: InputArrays, takes: str) -> Any:
    if has_ragged_values(inputs):
        return function(build_ragged_argument(inputs, takes))
    try:
        return function(build_argument(inputs, takes))
    except InputError as error:
        if takes != "array" or not isinstance(error.__cause__, IndexError | AttributeError):
            raise
        hint = "Its argument was an array: to access columns by name, set `takes: dataframe`."
        raise InputError(f"{str(error).rstrip('.')}. {hint}", code=error.code) from error


def _parse_result(
    result: Any, layout: OutputLayout, row_count: int, model_name: str
) -> Predictions:
    if (keys := get_result_keys(result)) is not None:
        keys_by_name = {str(key): key for key in keys}
        matches = match_outputs(layout, list(keys_by_name), model_name, allow_positional=False)
        predictions: Predictions = {}
        for key_name, names in matches.items():
            values = _get_field(result, keys_by_name[key_name])
            predictions |= _parse_values(values, layout, names, row_count, model_name)
        return predictions
    if required := [name for name in layout.extras if name not in layout.optional]:
        raise InputError(
            f"{model_name} returned unnamed values, so "
            f"'{layout.renamed.get(required[0], required[0])}' cannot be identified. "
            "Return a dict from each name to its array.",
            code="model-unnamed-result",
        )
    if isinstance(result, tuple):  # ambiguous: (mean, std), or two outputs
        raise InputError(
            f"{model_name} returned a tuple. Return a dict by output name, or "
            "np.column_stack(...).",
            code="model-tuple-result",
        )
    return _parse_values(result, layout, layout.outputs, row_count, model_name)


def _parse_values(
    values: Any, layout: OutputLayout, names: Names, row_count: int, model_name: str
) -> Predictions:
    if any(-1 in layout.get_shape(name) for name in names):
        return parse_ragged_result(values, names, row_count, model_name)
    return layout.split_array(to_float_array(values, model_name), names, row_count, model_name)


def get_result_keys(result: Any) -> tuple[Any, ...] | None:
    """Return the keys of a mapping, data frame, named tuple or structured array, or else None."""
    if isinstance(result, Mapping):
        return tuple(result)
    if hasattr(result, "columns"):
        names = tuple(getattr(result, "column_names", result.columns))
        return None if names == tuple(range(len(names))) else names
    dtype_names = getattr(getattr(result, "dtype", None), "names", None)
    return getattr(result, "_fields", None) or dtype_names


def _get_field(result: Any, key: Any) -> Any:
    return getattr(result, key) if isinstance(result, tuple) else result[key]
