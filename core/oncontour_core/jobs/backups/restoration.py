"""Filling an empty site from a backup."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import delete
from sqlalchemy.exc import DatabaseError

from oncontour_core.errors import OncontourError, UnusableInput
from oncontour_core.jobs import database, site_record
from oncontour_core.jobs.backups import manifest, verification
from oncontour_core.jobs.backups.copying import copy_file, copy_rows, count_rows, reflect_tables
from oncontour_core.jobs.backups.manifest import MANIFEST_FILE, MODELS_DIRECTORY, Checksums
from oncontour_core.jobs.backups.staging import STAGING_SUFFIX
from oncontour_core.jobs.data_directory import (
    PERSISTENT_DIRECTORIES,
    SQLITE_PATH,
    lock_data_directory,
)
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store, get_database_url
from oncontour_core.jobs.tables import arrivals, audit, jobs


def restore_backup(
    backup_directory: Path, settings: StoreSettings, *, models_directory: Path | None = None
) -> int:
    """Verify the backup, copy it into an empty site, and return the number of jobs.

    The backup is only read. The rows come last, in one transaction, so an interrupted restore may
    be repeated. `models_directory` defaults to `data_dir/models`. Raises `UnusableInput` for a
    damaged backup or a site with records, and `ConfigurationError` if a service is running there.
    """
    if not (backup_directory / SQLITE_PATH).is_file():
        raise UnusableInput(
            f"{backup_directory} is no backup: it has no {SQLITE_PATH}.", code="not_a_backup"
        )
    if backup_directory.resolve().suffix == STAGING_SUFFIX:
        manifest.check_no_problems(["it was never finished"])
    try:
        with lock_data_directory(settings):
            _check_site_is_empty(settings)
            with _open_verified(backup_directory, settings) as (backup, checksums):
                _copy_files(backup_directory, checksums, settings, models_directory)
                return _copy_database(backup, settings)
    except DatabaseError as error:
        raise OncontourError(
            f"The database cannot be filled: {error.orig}", code="database_error"
        ) from error


def _check_site_is_empty(settings: StoreSettings) -> None:
    """Raise `UnusableInput` if the site has records. The database is not migrated."""
    if not settings.database_url and not (settings.data_dir / SQLITE_PATH).exists():
        return
    engine = database.open_read_only(get_database_url(settings))
    with Store(settings, engine), engine.connect() as connection:
        if database.read_revision(connection) and any(
            count_rows(connection, table) for table in (jobs, arrivals, audit)
        ):
            raise UnusableInput(
                "The service has records already. Restore into an empty one.", code="site_not_empty"
            )


@contextmanager
def _open_verified(
    backup_directory: Path, settings: StoreSettings
) -> Iterator[tuple[Store, Checksums]]:
    """Yield the backup's files with a migrated copy of its database, and the files' checksums."""
    has_manifest = (backup_directory / MANIFEST_FILE).exists()
    checksums = manifest.verify_manifest(backup_directory) if has_manifest else {}
    with tempfile.TemporaryDirectory(dir=settings.data_dir / "uploading") as temporary_directory:
        temporary_settings = StoreSettings(data_dir=Path(temporary_directory))
        (Path(temporary_directory) / SQLITE_PATH.parent).mkdir()
        for suffix in ("",) if has_manifest else ("", "-wal"):
            if (source := backup_directory / f"{SQLITE_PATH}{suffix}").exists():
                shutil.copyfile(source, Path(temporary_directory, f"{SQLITE_PATH}{suffix}"))
        manifest.check_no_problems(_find_database_problems(temporary_settings, has_manifest))
        engine = database.open_database(get_database_url(temporary_settings))
        with Store(StoreSettings(data_dir=backup_directory), engine) as backup:
            manifest.check_no_problems(verification.find_missing_files(backup))
            if not has_manifest:
                problems = verification.find_damage_without_manifest(backup, settings.limits)
                manifest.check_no_problems(list(problems))
                checksums = {
                    path.relative_to(backup_directory).as_posix(): manifest.hash_file(path)
                    for name in (*PERSISTENT_DIRECTORIES, MODELS_DIRECTORY)
                    for path in manifest.list_files(backup_directory / name)
                }
            yield backup, checksums


def _find_database_problems(settings: StoreSettings, has_manifest: bool) -> list[str]:
    engine = database.open_read_only(get_database_url(settings))
    try:
        with Store(settings, engine), engine.connect() as connection:
            if not has_manifest and database.is_backup_database(connection):
                return [f"{MANIFEST_FILE} is missing"]
            if database.read_revision(connection) is None:
                return ["its database is empty"]
            return verification.find_database_damage(connection)
    except DatabaseError:
        return ["its database cannot be read"]


def _copy_files(
    backup_directory: Path,
    checksums: Checksums,
    settings: StoreSettings,
    models_directory: Path | None,
) -> None:
    targets = {}
    for name in sorted(checksums.keys() - {SQLITE_PATH.as_posix()}):
        target = settings.data_dir / name
        if Path(name).is_relative_to(MODELS_DIRECTORY):
            if models_directory:
                target = models_directory / Path(name).relative_to(MODELS_DIRECTORY)
            if target.exists():
                if manifest.hash_file(target) != checksums[name]:
                    raise UnusableInput(
                        f"{target} differs from the backup's. Move that model away.",
                        code="model_conflict",
                    )
                continue
        targets[name] = target
    for name, target in targets.items():
        copy_file(backup_directory / name, target)
        if manifest.hash_file(target) != checksums[name]:
            raise OncontourError(
                f"{target} differs from the backup's after copying. Check the disk.",
                code="copy_mismatch",
            )


def _copy_database(backup: Store, settings: StoreSettings) -> int:
    site_record.erase_record(settings)
    with (
        Store.open(settings) as site,
        backup.engine.connect() as source,
        site.engine.begin() as target,
    ):
        tables = reflect_tables(source)
        for table in reversed(tables):  # a service that was only started has written some rows
            target.execute(delete(table))
        copy_rows(source, target, tables)
        return count_rows(target, jobs)
