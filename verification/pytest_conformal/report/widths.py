"""Formats the width of an output's prediction interval."""

from pytest_conformal.errors import format_list
from pytest_conformal.records.certificate import Certificate
from pytest_conformal.records.schema import OutputEntry
from pytest_conformal.report.formatting import MISSING, format_number

_MAX_BIN_COUNT = 6


def get_output_entry(certificate: Certificate, output: str) -> OutputEntry | None:
    return certificate.record_data.outputs.get(output) if certificate.record_data else None


def _format_half_width_unit(entry: OutputEntry) -> str:
    if entry.transform != "identity":
        return f" in {entry.transform} units"
    return f" {entry.unit}" if entry.unit else ""


def format_bin_half_widths(entry: OutputEntry) -> str:
    if not entry.bins:
        return ""
    half_widths = (
        f"{format_number(bin_entry.half_width)} where {bin_entry.bin_name}"
        for bin_entry in entry.bins
    )
    return f"Half-width{_format_half_width_unit(entry)}: {format_list(half_widths, _MAX_BIN_COUNT)}"


def format_half_width(entry: OutputEntry | None) -> str:
    """Return the half-width, or the range of the bins' half-widths."""
    if not entry:
        return MISSING
    half_widths = [bin_entry.half_width for bin_entry in entry.bins or ()] or [entry.half_width]
    return " to ".join(dict.fromkeys(map(format_number, (min(half_widths), max(half_widths)))))
