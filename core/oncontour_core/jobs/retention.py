"""Erasing patient data, on request and on expiry. Results are erased only on request.

A path that cannot be erased is added to `Store.unerased_paths` and retried, and blocks no other.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, insert, select, update
from sqlalchemy.exc import OperationalError

from oncontour_core.errors import IncompleteErasureError
from oncontour_core.files import sync_directory
from oncontour_core.jobs import audit, ignored_objects, prompts, queries, scans, tables
from oncontour_core.jobs.data_directory import erase_path
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.retention_clock import DAY_SECONDS, RetentionClock, read_clock
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import arrivals, jobs, pending_deletions
from oncontour_core.logs import get_logger

_log = get_logger(__name__)

_VIEW_RETENTION_SECONDS = 3600
_EXPIRED_SUFFIX = ".expired"


def delete_job(store: Store, job: JobRow, actor: str) -> None:
    """Delete `job` and erase its files and its patient's set-aside objects.

    One transaction deletes the row, writes the audit entry for `actor` and records the files as
    pending, so after a crash the job is either whole or gone. Raises `IncompleteErasureError` if a
    file remains, which `finish_deletions` then retries.
    """
    with store.engine.begin() as connection:
        if not delete_job_row(connection, job.id, actor):
            return
        prompts.erase_job_hints(connection, job)
        patient_key, was_last_job = None, False
        if job.patient_id is not None:
            patient_key = ignored_objects.compute_patient_key(
                job.patient_id, job.patient_name or ""
            )
            has_other_job = exists().where(jobs.c.patient_id == job.patient_id)
            was_last_job = not connection.scalar(select(has_other_job))
        if was_last_job:
            connection.execute(delete(tables.hints).filter_by(patient_id=job.patient_id))
        deletion = connection.execute(
            insert(pending_deletions)
            .values(job_id=job.id, patient_key=patient_key, was_last_job=was_last_job)
            .returning(pending_deletions)
        ).one()
    if not _finish_deletion(store, deletion):
        raise IncompleteErasureError(
            "The job is deleted, but some of its files cannot be erased. Check the permissions "
            "in data_dir. Erasure is retried every minute."
        )


def delete_job_row(connection: Connection, job_id: str, actor: str) -> bool:
    """Delete the row with an audit entry, and link the jobs before and after it to each other.

    Returns False if there is no such job. Uses only columns that every schema revision has.
    """
    job = connection.execute(
        delete(jobs)
        .filter_by(id=job_id)
        .returning(jobs.c.supersedes, jobs.c.superseded_by, jobs.c.series_instance_uid)
    ).first()
    if job is None:
        return False
    series_update = update(jobs).filter_by(series_instance_uid=job.series_instance_uid)
    predecessor = update(jobs).filter_by(id=job.supersedes, superseded_by=job_id)
    has_predecessor = connection.execute(
        predecessor.values(superseded_by=job.superseded_by)
    ).rowcount
    replacement = job.superseded_by or (job.supersedes if has_predecessor else None)
    connection.execute(
        series_update.filter_by(superseded_by=job_id).values(superseded_by=replacement)
    )
    connection.execute(series_update.filter_by(supersedes=job_id).values(supersedes=job.supersedes))
    audit.record_entry(connection, actor, "deleted", job_id, job.series_instance_uid or "")
    return True


def finish_deletions(store: Store) -> None:
    """Erase the files of deleted jobs that a crash or an error has left."""
    with store.engine.connect() as connection:
        deletions = connection.execute(select(pending_deletions)).all()
    for deletion in deletions:
        try:
            _finish_deletion(store, deletion)
        except (OperationalError, OSError):  # a full disk must not stop the gateway's start
            _log.exception("deletion_not_finished", job=deletion.job_id)


def erase_images(store: Store, job_id: str) -> None:
    """Erase the job's scan. It is renamed first, so that no reader finds part of it."""
    scan, expired = (
        store.get_scan_directory(job_id),
        store.get_scan_directory(job_id + _EXPIRED_SUFFIX),
    )
    try:
        with suppress(FileNotFoundError):
            scan.rename(expired)
    except OSError:
        _record_failure(store, scan)
        return
    try:
        with store.engine.begin() as connection:
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(has_images=False))
            audit.record_entry(connection, audit.SERVICE_ACTOR, "erased_images", job_id)
    finally:  # on a full disk the row cannot be written until the files are gone
        _erase_paths(store, [expired, store.view_cache_directory / job_id])


def erase_expired_data(store: Store) -> None:
    """Erase the images, set-aside objects, decoded views and hints that have expired."""
    clock = read_clock(store)
    start, end = clock.get_window(store.settings.image_retention_days * DAY_SECONDS)
    # A worker's clock writes ended_at, and may run ahead, so the gateway's created_at decides.
    misdated = (jobs.c.ended_at > end) & ~jobs.c.created_at.between(start, end)
    with store.engine.connect() as connection:
        with_images = select(jobs.c.id).where(jobs.c.has_images)
        job_ids = [
            *connection.scalars(with_images.where(jobs.c.ended_at < start)),
            *connection.scalars(with_images.where(misdated)),
        ]
    _erase_paths(store, ignored_objects.find_days_outside(store, start, end))
    _erase_paths(store, store.scans_directory.glob(f"*{_EXPIRED_SUFFIX}"))
    now = time.time()
    _erase_paths(
        store,
        _find_modified_outside(
            store.view_cache_directory, now - _VIEW_RETENTION_SECONDS, now + DAY_SECONDS
        ),
    )
    for job_id in job_ids:
        _save_grid(store, job_id)
        erase_images(store, job_id)
    with store.engine.begin() as connection:
        is_current = tables.hints.c.received_at.between(*_get_long_window(store, clock))
        connection.execute(delete(tables.hints).where(~is_current))
    # A scan that is still there is left to erase_images and erase_orphaned_scans.
    failed = store.unerased_paths.copy()
    _erase_paths(
        store,
        [path for path in failed if path.parent != store.scans_directory or not path.exists()],
    )


def erase_temporary_files(store: Store) -> None:
    """Erase partial uploads and decoded views. Call it only before the gateway accepts requests."""
    _erase_paths(store, [*store.uploads_directory.iterdir(), *store.view_cache_directory.iterdir()])


def erase_orphaned_scans(store: Store) -> None:
    """Erase the scans that a crash left without a job, after retention and at least a day."""
    start, _ = _get_long_window(store, read_clock(store))
    candidates = _find_modified_outside(store.scans_directory, start, float("inf"))
    with store.engine.connect() as connection:  # in this order, as an arrival becomes a job
        known_ids = {*connection.scalars(select(arrivals.c.id))}
        known_ids.update(connection.scalars(select(jobs.c.id).where(jobs.c.has_images)))
    _erase_paths(
        store, [path for path in candidates if path.name.isalnum() and path.name not in known_ids]
    )


def _finish_deletion(store: Store, deletion: Row[*tuple[Any, ...]]) -> bool:
    job_id = deletion.job_id
    paths = [*store.get_job_directories(job_id), store.get_scan_directory(job_id + _EXPIRED_SUFFIX)]
    if deletion.patient_key:
        paths += ignored_objects.find_patient_files(
            store.ignored_objects_directory, deletion.patient_key
        )
    if deletion.was_last_job:  # otherwise an approved set may be waiting for another job
        paths += ignored_objects.find_patient_files(
            store.pending_approvals_directory, deletion.patient_key
        )
    is_erased = _erase_paths(store, paths)
    if is_erased:
        for directory in {path.parent for path in paths}:
            with suppress(FileNotFoundError):
                sync_directory(directory)
        with store.engine.begin() as connection:
            connection.execute(delete(pending_deletions).filter_by(job_id=job_id))
    if store.engine.dialect.name == "sqlite":
        with store.engine.connect() as connection:  # the log still holds the patient's name
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    return is_erased


def _erase_paths(store: Store, paths: Iterable[Path]) -> bool:
    """Erase each path that can be erased, and return whether all were."""
    is_erased = True
    for path in list(paths):
        try:
            erase_path(path)
        except OSError:
            _record_failure(store, path)
            is_erased = False
        else:
            store.unerased_paths.discard(path)
    return is_erased


def _record_failure(store: Store, path: Path) -> None:
    _log.exception("erasure_failed", directory=path.parent.name)  # a name may hash a patient's ID
    store.unerased_paths.add(path)


def _find_modified_outside(directory: Path, start: float, end: float) -> list[Path]:
    paths = []
    for path in directory.iterdir():
        with suppress(FileNotFoundError):
            if not start <= path.lstat().st_mtime <= end:
                paths.append(path)
    return paths


def _save_grid(store: Store, job_id: str) -> None:
    """Save the grid for a later approval. An error is logged, so that erasure proceeds."""
    try:
        if job := queries.find_row(store, job_id):
            scans.get_job_grid(store, job)
    except Exception:
        _log.exception("grid_not_kept", job=job_id)


def _get_long_window(store: Store, clock: RetentionClock) -> tuple[float, float]:
    """Return the retention window, extended to at least a day."""
    return clock.get_window(max(store.settings.image_retention_days, 1) * DAY_SECONDS)
