"""The schema of `approved/<name>.approval`. Its field names are a released format."""

from msgspec import Struct


class Approval(Struct, frozen=True, kw_only=True):
    """When a record was approved, by whom and why. It is stored beside the unchanged record."""

    time: str  # ISO 8601, in UTC
    reviewer: str | None = None
    reason: str | None = None
    record_checksum: str  # of the record that it applies to
