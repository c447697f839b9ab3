"""The gate that decides whether a surrogate model's prediction intervals can be trusted."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_conformal.api import certify
    from pytest_conformal.errors import InputError
    from pytest_conformal.records.certificate import Certificate
    from pytest_conformal.serving.loading import load_record
    from pytest_conformal.serving.record import Record

__all__ = ["Certificate", "InputError", "Record", "certify", "load_record"]
_DEFINING_MODULES = {
    "Certificate": "records.certificate",
    "InputError": "errors",
    "Record": "serving.record",
    "certify": "api",
    "load_record": "serving.loading",
}


def __getattr__(name: str) -> object:
    # Every pytest session imports this package, so NumPy must be imported lazily.
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
