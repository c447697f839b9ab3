"""Recognize the file formats that no reader supports, so that the error can name them."""

import re

from pytest_conformal.errors import InputError
from pytest_conformal.io.files import format_path
from pytest_conformal.io.remote import TablePath

_CONVERT = "Save it as Parquet or CSV"
_DESCRIPTIONS_BY_SIGNATURE = {
    rb"\x93NUMPY": "a single NumPy array. Save named columns with numpy.savez",
    rb"FEA1\0": "a Feather file of version 1. Save it as version 2",
    rb"MATLAB 5": "a MAT-file older than version 7.3. Save it with -v7.3, or as CSV",
    rb"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    rb"\x0e\x03\x13\x01": "an HDF4 file. Convert it with h4toh5",
    rb"SQLite format|.{8}DUCK[\0-\xff]\0": "a database. Export the table as Parquet or CSV",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Decompress it, or use gzip, bzip2 or xz",
    rb"\x80[\x02-\x05]": f"a pickle, which can execute arbitrary code. {_CONVERT}",
    rb"ORC.*[\0-\x08]": f"an ORC file. {_CONVERT}",
    rb"Obj\x01": f"an Avro file. {_CONVERT}",
    rb"<stata_dta>|[\x69-\x73][\x01\x02]\x01\0": f"a Stata file. {_CONVERT}",
    rb"\$FL[23]@": f"an SPSS file. {_CONVERT}",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS file. {_CONVERT}",
    rb"root\0": f"a ROOT file. {_CONVERT}",
    rb"SIMPLE  = ": f"a FITS file. {_CONVERT}",
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"': f"JSON or JSON Lines. {_CONVERT}",
}
# These are usually compressed, which hides their signatures.
_DESCRIPTIONS_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), f"JSON Lines. {_CONVERT}"),
    **dict.fromkeys((".rds", ".rda", ".rdata"), f"an R data file. {_CONVERT}"),
    ".dvc": "a DVC pointer, not the table. Run `dvc pull`, and remove .dvc from the name",
}


def raise_if_unsupported(path: TablePath, prefix: bytes) -> None:
    """`prefix` is the start of the file at `path`."""
    suffix = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower()).rpartition(".")[2]
    signatures = _DESCRIPTIONS_BY_SIGNATURE.items()
    matches = (text for signature, text in signatures if re.match(signature, prefix, re.DOTALL))
    if description := _DESCRIPTIONS_BY_SUFFIX.get(f".{suffix}") or next(matches, None):
        raise InputError(f"{format_path(path)} is {description}.", code="table-unsupported-format")
