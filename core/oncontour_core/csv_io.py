"""CSV for spreadsheets: UTF-8 with a byte order mark, and text escaped against formulas."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from oncontour_core.errors import UnusableInput

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "'")


def encode_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> bytes:
    """Return a table of the `columns` of `rows`, with floats rounded to 4 decimals."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_format_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")


def decode_csv(content: bytes, *, required_columns: Sequence[str] = ()) -> list[dict[str, str]]:
    """Return the rows of a UTF-8 table with commas, without empty cells and empty rows.

    Raises `UnusableInput` (`missing_column`) if the header lacks one of `required_columns`, as it
    does with another delimiter, and `UnicodeDecodeError` for another encoding.
    """
    rows = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    for column in required_columns:
        if rows.fieldnames is not None and column not in rows.fieldnames:
            raise UnusableInput(
                f"A table has no column {column!r}. Use the file as it was written, or save it "
                "with commas between its columns, not semicolons or tabs.",
                code="missing_column",
            )
    non_empty_cells = (
        {key: str(cell).removeprefix("'") for key, cell in row.items() if cell} for row in rows
    )
    return list(filter(None, non_empty_cells))


def _format_cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return round(value, 4) if isinstance(value, float) else value
