"""Every request to a remote file system, with a timeout and with errors that hold no secret."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import Any, NamedTuple

from pytest_conformal.errors import InputError
from pytest_conformal.io.background import run_in_background
from pytest_conformal.io.extras import MissingExtraError, require_extra
from pytest_conformal.io.urls import get_url_extra

# With their own retries, some clients wait for several minutes on a server that does not respond.
METADATA_TIMEOUT_SECONDS = 30.0
_TRANSFER_TIMEOUT_SECONDS = 300.0
# Each protocol has its own name for the field that changes with the content. The first is used.
_REVISION_FIELDS = (
    *("ETag", "etag", "blob_id", "sha", "Content-MD5"),
    *("Last-Modified", "mtime", "modify", "modificationTime"),
)


class ObjectVersion(NamedTuple):
    size: int
    revision: str


def fetch_version(url: str) -> ObjectVersion | None:
    """Return None for a directory."""

    def read_version(filesystem: Any, path: str) -> ObjectVersion | None:
        info = filesystem.info(path)
        return None if info["type"] == "directory" else _get_version(url, filesystem, info)

    return _send_request(url, read_version, METADATA_TIMEOUT_SECONDS)


def fetch_listing(url: str) -> dict[str, ObjectVersion]:
    """Return the version of every object below the directory `url`, by its relative name."""

    def list_versions(filesystem: Any, path: str) -> dict[str, ObjectVersion]:
        return {
            name.removeprefix(path).removeprefix("/"): _get_version(url, filesystem, info)
            for name, info in filesystem.find(path, detail=True).items()
            if not name.endswith("/")  # an S3 console creates such an object for each directory
        }

    return _send_request(url, list_versions, _TRANSFER_TIMEOUT_SECONDS)


def fetch_matches(url: str, pattern: str) -> list[str]:
    """Return the names that match `pattern`. Both are relative to the directory `url`."""

    def list_matches(filesystem: Any, path: str) -> list[str]:
        prefix = f"{path.rstrip('/')}/"
        names = filesystem.glob(prefix + pattern)
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    return _send_request(url, list_matches, _TRANSFER_TIMEOUT_SECONDS)


def fetch_range(url: str, offset: int, size: int) -> bytes:
    def read_range(filesystem: Any, path: str) -> bytes:
        # `cat_file` would load the whole object from an HTTP server that ignores ranges.
        with filesystem.open(path, "rb", cache_type="none") as file:
            file.seek(offset)
            data: bytes = file.read(size)
        if len(data) != size:
            raise EOFError
        return data

    return _send_request(url, read_range, _TRANSFER_TIMEOUT_SECONDS)


def _get_version(url: str, filesystem: Any, info: dict[str, Any]) -> ObjectVersion:
    revision = next(filter(None, map(info.get, _REVISION_FIELDS)), None)
    try:
        revision = revision or filesystem.modified(info["name"])
    except NotImplementedError:
        revision = None
    if revision is None or info["size"] is None:
        raise InputError(
            f"{url}: the server does not report both a size and an ETag or modification time, so "
            "a change during the run could not be detected. Download the table.",
            code="url-unsupported",
        )
    # Azure quotes an ETag in an object's properties, but not in a listing.
    return ObjectVersion(info["size"], str(revision).strip('"'))


def _send_request[T](url: str, request: Callable[[Any, str], T], timeout_seconds: float) -> T:
    filesystem, path = _get_filesystem(url)

    def run_request() -> T:
        filesystem.invalidate_cache()  # a cached listing would hide a change
        return request(filesystem, path)

    future = run_in_background(run_request)
    if not wait([future], timeout_seconds).done:
        raise _make_request_error(url, TimeoutError())
    try:
        return future.result()
    except InputError:
        raise
    except Exception as error:  # each client library has its own exception types
        raise _make_request_error(url, error) from None


def _get_filesystem(url: str) -> tuple[Any, str]:
    """fsspec caches the instance, and passes it the options of its configuration."""
    require_extra(get_url_extra(url), url)
    import fsspec

    # Its warning about a retry quotes the request, with its headers and any signed redirect.
    logging.getLogger("fsspec.http").setLevel(logging.ERROR)
    protocol = url.partition("://")[0]
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        message = f"{url} needs a package for the protocol '{protocol}'. {str(error).rstrip('.')}."
        raise MissingExtraError(message, code="missing-extra") from None
    except ValueError:
        raise InputError(
            f"{url}: fsspec has no protocol '{protocol}'. Use one such as s3, gs, az or https.",
            code="url-unsupported",
        ) from None
    try:
        filesystem, path = fsspec.url_to_fs(url)
    except Exception as error:  # some clients connect on construction
        raise _make_request_error(url, error) from None
    return filesystem, path


def _make_request_error(url: str, error: BaseException) -> InputError:
    """Name only the exception's type, because its text may quote a key or a signed redirect."""
    causes = list(_iter_causes(error))
    reason = type(causes[-1]).__name__
    statuses = {getattr(cause, "status", None) for cause in causes} - {None}
    type_names = " ".join(type(cause).__name__ for cause in causes)
    if statuses & {401, 403} or any(
        name in type_names for name in ("PermissionError", "Credential", "Authentication")
    ):
        return InputError(
            f"{url} cannot be read: the credentials are missing or were refused. Set them in the "
            "environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in fsspec's "
            "configuration, and check that they grant read and list access.",
            code="file-permission-denied",
        )
    # fsspec's HTTP client raises FileNotFoundError from any failure.
    is_connection_failure = any(isinstance(cause, OSError) for cause in causes[1:])
    if isinstance(error, FileNotFoundError) and statuses <= {404} and not is_connection_failure:
        return InputError(f"{url} does not exist. Check the URL.", code="file-not-found")
    return InputError(
        f"{url} cannot be read: the request failed ({reason}). Check the network and the "
        "server's address, such as AWS_ENDPOINT_URL. An HTTP server must accept range requests.",
        code="url-request-failed",
    )


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
