"""Read delimited and whitespace-aligned text.

`layout` defines how lines are parsed, and `arrow_parser` is an equivalent fast path.
"""

from pytest_conformal.io.tables.text.table import open_table, read_column_names

__all__ = ["open_table", "read_column_names"]
