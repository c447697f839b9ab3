"""Recognize the URL of a table, and refuse one that may contain credentials."""

import re

from pytest_conformal.errors import InputError

_SCHEME = re.compile(r"\s*[a-zA-Z][\w+.:-]+://")  # `:` admits fsspec's chained URLs


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def get_url_extra(url: str) -> str:
    return "s3" if url.startswith("s3://") else "remote"


def validate_url(url: str) -> None:
    """The error never quotes `url`. A password may contain `/`, so `@` is refused anywhere."""
    if "@" in url or "?" in url:
        raise InputError(
            "the URL contains '@' or '?', so it may contain credentials, which a record would "
            "store. Remove the user name, password and query string, and set the credentials in "
            "the environment or in fsspec's configuration.",
            code="url-credentials",
        )
    if "::" in url:
        raise InputError(
            "the URL contains '::', but chained URLs are not supported. Specify the table's own "
            "URL, and extract it first if it is in an archive.",
            code="url-unsupported",
        )
