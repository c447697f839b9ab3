"""LightGBM's and XGBoost's `Booster` objects, and their native model files."""

import re
from pathlib import Path
from typing import Any

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path, read_file_prefix
from pytest_conformal.models.functions import UserCode

_FILE_SIGNATURES = {
    "lightgbm": re.compile(rb"tree\r?\nversion="),
    "xgboost": re.compile(rb'\s*\{(\s*"|L\0{7}\x07)(learner|version)'),  # JSON or UBJSON
}
_UBJSON_END = re.compile(rb"\x07version\[.*\}\Z", re.DOTALL)


def get_booster_library(model: Any) -> str | None:
    """Return "lightgbm" or "xgboost" if `model` is a `Booster`, without importing either."""
    libraries = (cls.__module__.split(".")[0] for cls in type(model).__mro__ if _is_booster(cls))
    return next((library for library in libraries if library in _FILE_SIGNATURES), None)


def detect_file_library(path: Path) -> str | None:
    """Return the library whose native model file is at `path`, if any."""
    prefix = read_file_prefix(path)
    return next((name for name, regex in _FILE_SIGNATURES.items() if regex.match(prefix)), None)


def load_booster(path: Path) -> tuple[UserCode, Any]:
    """The `UserCode` records the library's version, and reports its exceptions."""
    if not (library := detect_file_library(path)):
        raise InputError(
            f"{format_path(path)} is not a LightGBM text model, or an XGBoost JSON or UBJSON "
            "model. Write it with the library's `save_model`.",
            code="model-load-failed",
        )
    source = path.parent.resolve() / path.name
    code = UserCode(source, "predict", source.parent)
    code.record_import(library)
    try:
        return code, code.run(_read_lightgbm if library == "lightgbm" else _read_xgboost, source)
    except InputError as error:
        reason = str(error.__cause__).partition("\n")[0]
        raise InputError(
            f"{format_path(path)} cannot be loaded ({reason}). {library} must be installed, and "
            "the file must be complete.",
            code="model-load-failed",
        ) from error


def _is_booster(cls: type) -> bool:
    return cls.__name__ == "Booster"


def _read_lightgbm(path: Path) -> Any:
    import lightgbm

    # LightGBM's parser aborts the process on CRLF line endings, and on a truncated file.
    text = path.read_text(encoding="utf-8")
    if "\nend of parameters" not in text:
        raise ValueError("it has no line 'end of parameters'")
    return lightgbm.Booster(model_str=text)


def _read_xgboost(path: Path) -> Any:
    import xgboost

    content = bytearray(path.read_bytes())
    # XGBoost's UBJSON parser reads past the end of a truncated file, which crashes the process.
    if content.startswith(b"{L") and not _UBJSON_END.search(content[-64:]):
        raise ValueError("it does not end with the key 'version'")
    booster = xgboost.Booster(model_file=content)
    if booster.attr("scikit_learn") is None:
        return booster
    # Unlike a Booster, the estimator that saved this file predicts with its best iteration.
    estimator = xgboost.XGBRegressor(enable_categorical=True)
    estimator.load_model(content)
    return estimator
