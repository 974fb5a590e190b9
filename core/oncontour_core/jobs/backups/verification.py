"""Whether a database and a directory of files belong together. Any schema revision will do."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import Connection, select
from xxhash import xxh3_128

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import read_header
from oncontour_core.imaging.dicom.sources import SourceFile, open_sources
from oncontour_core.imaging.structures.labels import read_structure_set_summary
from oncontour_core.jobs.backups.manifest import format_problems, list_files
from oncontour_core.jobs.data_directory import UPLOAD_FILE
from oncontour_core.jobs.records import SUCCEEDED_STATUSES
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import approvals, arrivals, audit, jobs
from oncontour_core.limits import Limits

_JOB_ID = re.compile(r"[0-9a-f]{32}")
_IMAGE_NAME = re.compile(r"[0-9a-f]{32}-([0-9a-f]{32})\.dcm")


def check_database_owns_files(store: Store) -> None:
    """Raise `UnusableInput` if `data_dir` has job files of which the database has no record.

    The audit trail remains after a job is deleted, so it names every result. It need not name a
    scan, since a crash can leave one without a job.
    """
    result_ids, scan_ids = (
        {path.name for path in directory.glob("*") if _JOB_ID.fullmatch(path.name)}
        for directory in (store.settings.data_dir / "results", store.scans_directory)
    )
    with store.engine.connect() as connection:
        known_ids = {*connection.scalars(select(arrivals.c.id))}
        known_ids.update(connection.scalars(select(jobs.c.id)))
        known_ids.update(connection.scalars(select(audit.c.job_id).distinct()))
    unknown = [f"results/{job_id}" for job_id in sorted(result_ids - known_ids)]
    if not known_ids:
        unknown += [f"scans/{job_id}" for job_id in sorted(scan_ids)]
    if unknown:
        raise UnusableInput(
            f"The database does not belong to {store.settings.data_dir}: it has no record of "
            f"{format_problems(unknown)}. Give the service's own settings, with its database_url.",
            code="database_mismatch",
        )


def find_missing_files(store: Store) -> list[str]:
    """Describe each result or scan that a job's row promises and `data_dir` lacks."""
    problems = []
    query = select(jobs.c.id, jobs.c.attempt, jobs.c.has_rtstruct, jobs.c.has_images)
    with store.engine.connect() as connection:
        for job in connection.execute(query):
            if job.has_rtstruct and not store.get_rtstruct_path(job.id, job.attempt).is_file():
                problems.append(f"job {job.id} lacks its result")
            if job.has_images and not any(list_files(store.get_scan_directory(job.id))):
                problems.append(f"job {job.id} lacks its images")
    return problems


def find_database_damage(connection: Connection) -> list[str]:
    """Describe the faults that SQLite finds in its pages and foreign keys."""
    is_valid = connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
    if is_valid and not connection.exec_driver_sql("PRAGMA foreign_key_check").first():
        return []
    return ["its database fails SQLite's integrity check"]


def find_damage_without_manifest(store: Store, limits: Limits) -> Iterator[str]:
    """Describe the damage that can be found in a backup that has no checksums, as in 0.3.0's."""
    with store.engine.connect() as connection:
        approved_ids = set(connection.scalars(select(approvals.c.job_id)))
        for job in connection.execute(select(jobs)):
            if job.has_rtstruct and not _is_structure_set(
                store.get_rtstruct_path(job.id, job.attempt)
            ):
                yield f"the result of job {job.id} is damaged"
            if job.id in approved_ids and not _is_structure_set(
                store.get_approved_rtstruct_path(job.id)
            ):
                yield f"the approved contour of job {job.id} is missing or damaged"
            if not job.has_images:
                continue
            scan_directory = store.get_scan_directory(job.id)
            if job.source == "http":
                is_intact = job.status not in SUCCEEDED_STATUSES or _is_listable(
                    scan_directory / UPLOAD_FILE, limits
                )
            else:  # a job with a series_key is from a release whose backups have a manifest
                is_intact = job.series_key or _matches_fingerprint(scan_directory, job.fingerprint)
            if not is_intact:
                yield f"images of job {job.id} are missing or damaged"


def _is_structure_set(path: Path) -> bool:
    try:
        read_structure_set_summary(path.read_bytes())
    except (UnusableInput, FileNotFoundError):
        return False
    return True


def _is_listable(upload: Path, limits: Limits) -> bool:
    try:
        with open_sources(upload, limits) as sources:
            return any(source.size for source in sources)
    except UnusableInput:
        return False


def _matches_fingerprint(scan_directory: Path, fingerprint: str | None) -> bool:
    """In 0.3.0 a fingerprint hashes the images' names, and each name hashes its data set."""
    content_hashes = {
        path.name: match[1]
        for path in list_files(scan_directory)
        if (match := _IMAGE_NAME.fullmatch(path.name))
    }
    if hashlib.sha256(" ".join(sorted(content_hashes)).encode()).hexdigest() != fingerprint:
        return False
    return all(
        _hash_data_set(scan_directory / name) == value for name, value in content_hashes.items()
    )


def _hash_data_set(path: Path) -> str | None:
    try:
        header = read_header(SourceFile(path.name, lambda: path.open("rb"), path.read_bytes))
    except UnusableInput:
        return None
    with path.open("rb") as file:
        file.seek(header.body_start if header else 0)
        return xxh3_128(file.read()).hexdigest()
