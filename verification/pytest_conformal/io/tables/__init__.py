"""Tables in any supported format, streamed as batches of the requested columns."""

from importlib import import_module
from types import ModuleType

from pytest_conformal.errors import InputError
from pytest_conformal.io.extras import EXTRA_PACKAGES, require_extra
from pytest_conformal.io.files import (
    format_path,
    is_parquet_file,
    is_zarr_store,
    list_member_files,
    read_file_prefix,
)
from pytest_conformal.io.remote import TablePath, get_file_size
from pytest_conformal.io.tables.batch import Batch, Categorical, MemoryTable, TableSource
from pytest_conformal.io.tables.columns import ColumnRequest
from pytest_conformal.io.tables.partitions import PartitionedTable, parse_partition_values
from pytest_conformal.io.tables.unsupported import raise_if_unsupported

__all__ = [
    "Batch",
    "Categorical",
    "ColumnRequest",
    "MemoryTable",
    "TableSource",
    "find_table_extra",
    "open_table",
    "read_column_names",
]

# Each reader module is imported on first use, and defines `open_table` and `read_column_names`.
_READERS_BY_SIGNATURE = {
    b"PAR1": "parquet",
    b"ARROW1": "feather",
    b"\xff\xff\xff\xff": "feather",
    b"PK\x03\x04": "npz",
    b"PK\x05\x06": "npz",
    b"CDF\x01": "netcdf",
    b"CDF\x02": "netcdf",
    b"CDF\x05": "netcdf",
}


def open_table(source: TablePath | MemoryTable, request: ColumnRequest) -> TableSource:
    """Validate the table's header against `request`. Rows are read by `iter_batches()`."""
    if isinstance(source, MemoryTable) or is_zarr_store(source):
        table = _open_unpartitioned(source, request)
    elif source.is_dir() or parse_partition_values(source):
        table = PartitionedTable(source, request, _open_unpartitioned)
    else:
        table = _open_unpartitioned(source, request)
    if not table.max_row_count:
        location = source.name if isinstance(source, MemoryTable) else format_path(source)
        raise InputError(
            f"{location} has column names but no rows. Write it again.", code="table-no-rows"
        )
    return table


def read_column_names(
    source: TablePath | MemoryTable, request: ColumnRequest | None = None
) -> list[str]:
    """Return the column names in order. `request` helps to detect the header of a text file."""
    partition_keys: list[str] = []
    if not isinstance(source, MemoryTable) and not is_zarr_store(source):
        source = list_member_files(source)[0]
        partition_keys += parse_partition_values(source) if is_parquet_file(source) else ()
    header = _import_reader(source).read_column_names(source, request or ColumnRequest())
    names = [name for name in header if name]
    return names + [key for key in partition_keys if key not in names]


def find_table_extra(path: TablePath) -> str | None:
    """Return the extra that is required to read the table at `path`, if any."""
    source = path if is_zarr_store(path) else list_member_files(path)[0]
    return _get_format_extra(_detect_format(source))


def _open_unpartitioned(source: TablePath | MemoryTable, request: ColumnRequest) -> TableSource:
    table: TableSource = _import_reader(source).open_table(source, request)
    return table


def _import_reader(source: TablePath | MemoryTable) -> ModuleType:
    if isinstance(source, MemoryTable):
        return import_module(f"{__name__}.memory")
    table_format = _detect_format(source)
    if extra := _get_format_extra(table_format):
        require_extra(extra, format_path(source))
    return import_module(f"{__name__}.{table_format}")


def _get_format_extra(table_format: str) -> str | None:
    return table_format if table_format in EXTRA_PACKAGES else None


def _detect_format(path: TablePath) -> str:
    if is_zarr_store(path):
        return "zarr"
    prefix = read_file_prefix(path)
    raise_if_unsupported(path, prefix)
    for signature, table_format in _READERS_BY_SIGNATURE.items():
        if prefix.startswith(signature):
            return table_format
    return _detect_hdf5_format(path) if _is_hdf5(path) else "text"


def _detect_hdf5_format(path: TablePath) -> str:
    """A netCDF-4 file is an HDF5 file. With its usual suffix, it is recognized without h5py."""
    if path.suffix.lower() in (".nc", ".nc4", ".cdf"):
        return "netcdf"
    require_extra("hdf5", format_path(path))
    from pytest_conformal.io.tables.hdf5 import is_netcdf_file

    return "netcdf" if is_netcdf_file(path) else "hdf5"


def _is_hdf5(path: TablePath) -> bool:
    """The signature may follow a user block, whose size is a power of two from 512 bytes."""
    with path.open("rb", buffering=0) as file:
        for offset in (0, *(1 << power for power in range(9, get_file_size(path).bit_length()))):
            file.seek(offset)
            if file.read(8) == b"\x89HDF\r\n\x1a\n":
                return True
    return False
