"""Build a wheel from the installed copy of this package."""

import base64
import hashlib
import io
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest_conformal

_PACKAGE_DIRECTORY = Path(pytest_conformal.__file__).parent
_WHEEL_METADATA = (
    "Wheel-Version: 1.0\nGenerator: pytest-conformal\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)


def build_wheel() -> tuple[str, bytes]:
    """Return the wheel's file name and content. The content is reproducible."""
    installed = distribution("pytest-conformal")
    stem = f"pytest_conformal-{installed.version}"
    dist_info = f"{stem}.dist-info"
    files = {
        path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE_DIRECTORY.rglob("*"))
        if path.is_file() and "__pycache__" not in path.relative_to(_PACKAGE_DIRECTORY).parts
    }
    licenses = [f"licenses/{name}" for name in installed.metadata.get_all("License-File", [])]
    for name in ("METADATA", "entry_points.txt", *licenses):
        files[f"{dist_info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{dist_info}/WHEEL"] = _WHEEL_METADATA.encode()
    record_lines = [
        f"{name},sha256={_compute_digest(content)},{len(content)}\n"
        for name, content in files.items()
    ]
    files[f"{dist_info}/RECORD"] = "".join([*record_lines, f"{dist_info}/RECORD,,\n"]).encode()

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, content in files.items():
            wheel.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _compute_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
