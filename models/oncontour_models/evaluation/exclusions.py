"""The cases that an evaluation could not score, as a CSV file beside its scores."""

from collections.abc import Iterable
from pathlib import Path

from oncontour_core.csv_io import decode_csv, encode_csv
from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically

EXCLUSIONS_FILE = "left_out.csv"


def write_exclusions(exclusions: Iterable[tuple[str, str]], directory: Path) -> None:
    """Write each (case, reason) pair to `left_out.csv` in `directory`."""
    rows = ({"case": case, "reason": reason} for case, reason in exclusions)
    write_atomically(directory / EXCLUSIONS_FILE, encode_csv(["case", "reason"], rows))


def read_exclusions(directory: Path) -> list[tuple[str, str]]:
    """Return the (case, reason) pairs in `directory`; none if it has no `left_out.csv`.

    Raises `UnusableInput` if the file is not a UTF-8 table with commas.
    """
    path = directory / EXCLUSIONS_FILE
    if not path.is_file():
        return []
    try:
        rows = decode_csv(path.read_bytes(), required_columns=["case"])
    except UnicodeDecodeError as error:
        raise UnusableInput(
            f"{path} cannot be read: {error}", code="unreadable_exclusions"
        ) from error
    return [(row.get("case", ""), row.get("reason", "")) for row in rows]
