"""Taking a backup. The service may be running, and may be of an earlier release."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, Engine, select, update
from sqlalchemy.exc import DatabaseError

from oncontour_core.errors import OncontourError, UnusableInput
from oncontour_core.jobs import audit, database, retention, site_record
from oncontour_core.jobs.backups import manifest, verification
from oncontour_core.jobs.backups.copying import copy_file, copy_rows, count_rows, reflect_tables
from oncontour_core.jobs.backups.manifest import MODELS_DIRECTORY, Checksums
from oncontour_core.jobs.backups.staging import erase_abandoned_backups, stage_backup
from oncontour_core.jobs.data_directory import (
    PERSISTENT_DIRECTORIES,
    SQLITE_PATH,
    create_directory,
    erase_path,
)
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store, get_database_url
from oncontour_core.jobs.tables import arrivals, jobs

# Files are erased shortly before their row says so.
_ERASURE_WAIT_SECONDS = 2


def create_backup(
    settings: StoreSettings, backup_directory: Path, *, models_directory: Path | None = None
) -> int:
    """Write a verified backup at the database's own schema revision, and return its job count.

    The site is only read. `models_directory` defaults to `data_dir/models`. Raises `UnusableInput`
    if `backup_directory` is in use, or if the database and `data_dir` do not belong together.
    """
    models_directory = models_directory or settings.data_dir / MODELS_DIRECTORY
    erase_abandoned_backups(backup_directory.absolute().parent)
    for copied in (models_directory, *map(settings.data_dir.joinpath, PERSISTENT_DIRECTORIES)):
        if backup_directory.resolve().is_relative_to(copied.resolve()):
            raise UnusableInput(
                f"{backup_directory} lies in {copied}, which is to be backed up.",
                code="backup_inside_source",
            )
    try:
        with _open_site(settings) as site, stage_backup(backup_directory) as staging_directory:
            return _write_backup(site, models_directory, staging_directory)
    except DatabaseError as error:
        raise OncontourError(
            f"The database cannot be copied: {error.orig}", code="database_error"
        ) from error


@contextmanager
def _open_site(settings: StoreSettings) -> Iterator[Store]:
    if not (settings.data_dir / "scans").is_dir():
        raise UnusableInput(
            f"No service has run in {settings.data_dir}. Check data_dir.", code="data_dir_unused"
        )
    site_record.check_database_kind(settings)
    if not settings.database_url and not (settings.data_dir / SQLITE_PATH).is_file():
        raise UnusableInput(
            f"{settings.data_dir} has no {SQLITE_PATH}. If the service uses PostgreSQL, give its "
            "settings, with database_url.",
            code="database_not_found",
        )
    with Store(settings, database.open_read_only(get_database_url(settings))) as site:
        with site.engine.connect() as connection:
            if database.read_revision(connection) is None:
                raise UnusableInput(
                    "No service has used this database. Check database_url.", code="database_unused"
                )
        verification.check_database_owns_files(site)
        yield site


def _write_backup(site: Store, models_directory: Path, staging_directory: Path) -> int:
    for name in (*PERSISTENT_DIRECTORIES, SQLITE_PATH.parent):
        create_directory(staging_directory / name)
    checksums: Checksums = {}
    # Before the rows, since a waiting set is removed once its approval has a row.
    _copy_directory(site.pending_approvals_directory, staging_directory, "waiting", checksums)
    engine = database.open_backup_database(staging_directory / SQLITE_PATH)
    with Store(StoreSettings(data_dir=staging_directory), engine) as backup:
        _copy_database(site.engine, backup.engine)
        _copy_job_files(site, backup, checksums)
        _copy_directory(site.ignored_objects_directory, staging_directory, "set-aside", checksums)
        _copy_directory(models_directory, staging_directory, MODELS_DIRECTORY, checksums)
        _apply_concurrent_erasures(site, backup)
        if verification.find_missing_files(backup):
            time.sleep(_ERASURE_WAIT_SECONDS)
            _apply_concurrent_erasures(site, backup)
        if problems := verification.find_missing_files(backup):
            raise UnusableInput(
                f"{site.settings.data_dir} lacks files that the database names: "
                f"{manifest.format_problems(problems)}. Check data_dir and database_url. If the "
                "files are lost, delete those jobs.",
                code="job_files_missing",
            )
        with backup.engine.connect() as connection:
            manifest.check_no_problems(verification.find_database_damage(connection))
            job_count = count_rows(connection, jobs)
    checksums = {
        name: checksum
        for name, checksum in checksums.items()
        if (staging_directory / name).exists()
    }
    checksums[SQLITE_PATH.as_posix()] = manifest.hash_file(staging_directory / SQLITE_PATH)
    manifest.write_manifest(staging_directory, checksums)
    manifest.verify_manifest(staging_directory)
    return job_count


def _copy_database(source_engine: Engine, target_engine: Engine) -> None:
    with _open_snapshot(source_engine) as source:
        with database.begin_migration(target_engine) as target:
            database.migrate_schema(target, str(database.read_revision(source)))
        with target_engine.begin() as target:
            copy_rows(source, target, reflect_tables(target))
            # Their other slices will go to the service, and never reach this copy.
            target.execute(update(arrivals).values(transfer_ok=False))


@contextmanager
def _open_snapshot(engine: Engine) -> Iterator[Connection]:
    with engine.connect() as connection:
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN")  # Python's driver begins none for reading
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


def _copy_job_files(site: Store, backup: Store, checksums: Checksums) -> None:
    """Copy the files that the rows need. Call it after copying the rows, as files precede rows."""
    with backup.engine.connect() as connection:
        directories = list(map(site.get_scan_directory, connection.scalars(select(arrivals.c.id))))
    for job_id, has_images in _read_image_states(backup).items():
        directories += [
            site.get_results_directory(job_id),
            site.get_training_case_directory(job_id),
        ]
        if has_images:
            directories.append(site.get_scan_directory(job_id))
    for directory in directories:
        name = directory.relative_to(site.settings.data_dir).as_posix()
        _copy_directory(directory, backup.settings.data_dir, name, checksums)


def _copy_directory(source: Path, staging_directory: Path, name: str, checksums: Checksums) -> None:
    for path in manifest.list_files(source):
        relative = f"{name}/{path.relative_to(source).as_posix()}"
        with suppress(FileNotFoundError):  # the service has erased it meanwhile
            checksums[relative] = copy_file(path, staging_directory / relative)


def _apply_concurrent_erasures(site: Store, backup: Store) -> None:
    """Erase from `backup` what `site` has erased since the snapshot, so that no job is partial."""
    current = _read_image_states(site)
    for job_id, had_images in _read_image_states(backup).items():
        if job_id not in current:
            with backup.engine.begin() as connection:
                retention.delete_job_row(connection, job_id, audit.SERVICE_ACTOR)
            for directory in backup.get_job_directories(job_id):
                erase_path(directory)
        elif had_images and not (current[job_id] and site.get_scan_directory(job_id).is_dir()):
            erase_path(backup.get_scan_directory(job_id))
            if not current[job_id]:
                retention.erase_images(backup, job_id)


def _read_image_states(store: Store) -> dict[str, bool]:
    """Return `has_images` by job ID."""
    with store.engine.connect() as connection:
        rows = connection.execute(select(jobs.c.id, jobs.c.has_images))
        return {row.id: row.has_images for row in rows}
