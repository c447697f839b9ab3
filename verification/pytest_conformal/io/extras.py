"""The optional dependencies, and the error for one that is not installed."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from pytest_conformal.errors import InputError

# The import name of each package is also its distribution name.
EXTRA_PACKAGES = {
    "onnx": ("onnx", "onnxruntime"),
    "export": ("onnx", "onnxruntime", "ndonnx"),
    "hdf5": ("h5py", "hdf5plugin", "xarray", "cftime"),
    "netcdf": ("netCDF4", "xarray"),
    "dask": ("distributed",),
    "zarr": ("zarr", "xarray", "cftime"),
    "remote": ("fsspec",),
    "s3": ("fsspec", "s3fs"),
}
_NO_PYTHON_315_BUILD = {"onnxruntime", "h5py"}


class MissingExtraError(InputError):
    """An optional dependency is not installed. The message has the command that installs it."""


def require_extra(extra: str, subject: str, packages: Sequence[str] = ()) -> None:
    """Raise MissingExtraError unless `packages` (default: all of `extra`) are installed.

    `subject` is the file or command that needs them. No package is imported.
    """
    missing = [name for name in packages or EXTRA_PACKAGES[extra] if not find_spec(name)]
    if not missing:
        return
    message = (
        f"{subject} needs the `{extra}` extra. Run `python -m pip install {' '.join(missing)}`."
    )
    if sys.version_info[:2] > (3, 14) and not _NO_PYTHON_315_BUILD.isdisjoint(missing):
        message += " If pip finds no build for this Python version, use Python 3.14."
    raise MissingExtraError(message, code="missing-extra")
