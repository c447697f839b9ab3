"""Refuse classifiers: an interval around a class label has no meaning, but would be certified."""

from collections.abc import Sequence
from typing import Any

from pytest_conformal.errors import InputError

_ONNX_LABEL_NAMES = ("label", "output_label")  # of skl2onnx and onnxmltools


def raise_if_classifier(model: Any, model_name: str) -> None:
    """`model` is an estimator or a function, which may be an estimator's `predict` method."""
    estimator = model.__self__ if _is_predict_method(model) else model
    if hasattr(estimator, "classes_"):
        raise _make_classifier_error(model_name, "it has the attribute `classes_`")


def raise_if_onnx_classifier(output_tensors: Sequence[Any], model_name: str) -> None:
    for tensor in output_tensors:
        if tensor.name in _ONNX_LABEL_NAMES and tensor.type in ("tensor(int64)", "tensor(string)"):
            raise _make_classifier_error(model_name, f"its output {tensor.name} is a {tensor.type}")


def _is_predict_method(model: Any) -> bool:
    return hasattr(model, "__self__") and getattr(model, "__name__", None) == "predict"


def _make_classifier_error(model_name: str, reason: str) -> InputError:
    return InputError(
        f"{model_name} is a classifier ({reason}), but prediction intervals require a regression "
        "model. Pass a regressor. For prediction sets of classes, use MAPIE.",
        code="model-classifier",
    )
