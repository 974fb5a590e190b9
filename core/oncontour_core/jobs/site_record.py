"""`data_dir/site.json`: where the service keeps what lies outside `data_dir`.

It lets `oncontour backup --data-dir` find the models, and notice that it cannot see the database.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.jobs.settings import StoreSettings

_FILE_NAME = "site.json"

DatabaseKind = Literal["SQLite", "PostgreSQL"]


class SiteRecord(BaseModel):
    """The content of `site.json`."""

    database: DatabaseKind
    models_directory: Path | None


def write_record(settings: StoreSettings, models_directory: Path | None) -> None:
    """Record the starting service's settings. A full disk must not stop an unchanged service."""
    record = SiteRecord(
        database=get_database_kind(settings),
        models_directory=models_directory.absolute() if models_directory else None,
    )
    if record != read_record(settings):
        write_atomically(settings.data_dir / _FILE_NAME, record.model_dump_json().encode())


def read_record(settings: StoreSettings) -> SiteRecord | None:
    """Return the record of the last start, or None if there is no readable one."""
    with suppress(FileNotFoundError, ValidationError):
        return SiteRecord.model_validate_json((settings.data_dir / _FILE_NAME).read_bytes())
    return None


def erase_record(settings: StoreSettings) -> None:
    """Forget the last start, as a restore may move the site to another database."""
    (settings.data_dir / _FILE_NAME).unlink(missing_ok=True)


def check_database_kind(settings: StoreSettings) -> None:
    """Raise `UnusableInput` if the service last ran on another kind of database."""
    record, kind = read_record(settings), get_database_kind(settings)
    if record and record.database != kind:
        raise UnusableInput(
            f"The service in {settings.data_dir} uses {record.database}, and these settings name "
            f"{kind}. Give the service's own settings, and check database_url.",
            code="database_kind_mismatch",
        )


def get_database_kind(settings: StoreSettings) -> DatabaseKind:
    """Return the kind of database that `settings` name."""
    return "PostgreSQL" if settings.database_url else "SQLite"
