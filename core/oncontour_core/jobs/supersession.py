"""Which result of a series is current, and how a result refers to earlier ones.

A job supersedes its predecessor when it is submitted. A provisional job, which reruns a possibly
valid result with prompts, does so only once it has a contour. Otherwise the predecessor remains
current and supersedes it.
"""

from collections.abc import Iterator

import pydicom
from pydicom.errors import InvalidDicomError
from sqlalchemy import Connection, and_, exists, func, select, update

from oncontour_core.imaging.structures.provenance import Lineage, Predecessor, Revision
from oncontour_core.jobs import audit, deliveries, queries, tables
from oncontour_core.jobs.records import UNFINISHED_STATUSES, DeliveryStatus, JobParameters, JobRow
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import jobs
from oncontour_core.report import Status

EMPTY_HINT_RESULT_MESSAGE = (
    "Its hint gave no contour, so the earlier result stands and nothing was sent. "
    "Place the point in the tumour, and try again."
)


def may_have_contour(job: JobRow) -> bool:
    """Return whether `job` has a contour, or may yet get one."""
    return job.status in (Status.CONTOURED, *UNFINISHED_STATUSES)


def supersede_job(connection: Connection, job_id: str, *, superseded_by: str) -> None:
    """Mark a job as superseded, unless it already is, and withdraw its open deliveries."""
    current = update(jobs).where(jobs.c.id == job_id, jobs.c.superseded_by.is_(None))
    connection.execute(current.values(superseded_by=superseded_by))
    deliveries.cancel_deliveries(connection, job_id)


def supersede_earlier_jobs(
    connection: Connection, job: JobParameters, *, is_provisional: bool
) -> None:
    """At submission: supersede any provisional rerun of the predecessor, and then that itself."""
    queries.lock_job(connection, job.supersedes)
    is_superseded = and_(
        jobs.c.series_instance_uid == job.series_instance_uid,  # for its index
        jobs.c.supersedes == job.supersedes,
        jobs.c.id != job.id,
    )
    if not is_provisional:
        is_superseded |= jobs.c.id == job.supersedes
    for job_id in connection.scalars(select(jobs.c.id).where(is_superseded)).all():
        supersede_job(connection, job_id, superseded_by=job.id)


def has_pending_rerun(store: Store, job: JobRow) -> bool:
    """Return whether an unfinished job may yet supersede `job`."""
    pending = exists().where(jobs.c.status.in_(UNFINISHED_STATUSES), jobs.c.supersedes == job.id)
    with store.engine.connect() as connection:
        return bool(connection.scalar(select(pending)))


def get_next_revision(store: Store, job: JobRow) -> int:
    """Return the revision of a job that supersedes `job`, above that of any discarded rerun."""
    query = select(func.max(jobs.c.revision)).where(
        jobs.c.series_instance_uid == job.series_instance_uid,
        (jobs.c.id == job.id) | (jobs.c.superseded_by == job.id) | (jobs.c.supersedes == job.id),
    )
    with store.engine.connect() as connection:
        return (connection.scalar(query) or job.revision) + 1


def resolve_provisional_job(connection: Connection, job_id: str, status: Status) -> None:
    """If the job is provisional, decide from its final `status` which result is current."""
    job = connection.execute(select(jobs).filter_by(id=job_id)).one()
    is_predecessor_current = exists().where(
        jobs.c.id == job.supersedes, jobs.c.superseded_by.is_(None)
    )
    if (
        job.superseded_by
        or not job.supersedes
        or not connection.scalar(select(is_predecessor_current))
    ):
        return
    if status == Status.CONTOURED:
        supersede_job(connection, job.supersedes, superseded_by=job_id)
    else:
        connection.execute(update(jobs).filter_by(id=job_id).values(supersedes=None))
        supersede_job(connection, job_id, superseded_by=job.supersedes)
        audit.record_entry(
            connection,
            job.sender,
            "not_used",
            job_id,
            EMPTY_HINT_RESULT_MESSAGE,
            code="empty_hint_result",
        )


def load_lineage(store: Store, job: JobRow) -> Lineage:
    """Return the lineage of `job`.

    Its predecessor is the newest earlier file that was delivered, or else the newest that exists.
    """
    earlier_jobs = list(_iterate_predecessors(store, job))
    jobs_with_file = [earlier for earlier in earlier_jobs if earlier.has_rtstruct]
    with store.engine.connect() as connection:
        query = select(tables.deliveries.c.job_id).where(
            tables.deliveries.c.job_id.in_([earlier.id for earlier in jobs_with_file]),
            tables.deliveries.c.status == DeliveryStatus.DELIVERED,
        )
        delivered_ids = set(connection.scalars(query))
    jobs_with_file.sort(key=lambda earlier: earlier.id not in delivered_ids)
    predecessor = _read_predecessor(store, jobs_with_file[0]) if jobs_with_file else None
    return Lineage(
        Revision(job.revision, bool(job.supersedes), predecessor),
        is_provisional=bool(earlier_jobs) and earlier_jobs[0].superseded_by is None,
        earlier_length_mm=max(map(_get_scan_length_mm, earlier_jobs), default=0),
    )


def list_superseded_deliveries(store: Store, *, since: float) -> list[tuple[JobRow, str]]:
    """Return each delivered result, and its destination's AE title, that must be deleted there.

    `since` is the earliest creation time of the superseding job, in seconds since 1970.
    """
    later, delivery_table = jobs.alias("later"), tables.deliveries
    query = (
        select(jobs.c.id, delivery_table.c.ae_title)
        .select_from(jobs.join(delivery_table).join(later, later.c.id == jobs.c.superseded_by))
        .where(delivery_table.c.status == DeliveryStatus.DELIVERED, later.c.created_at >= since)
        .group_by(jobs.c.id, jobs.c.number, delivery_table.c.ae_title)
        .order_by(jobs.c.number.desc())
    )
    with store.engine.connect() as connection:
        rows = connection.execute(query).all()
    return [(job, title) for job_id, title in rows if (job := queries.find_row(store, job_id))]


def _iterate_predecessors(store: Store, job: JobRow) -> Iterator[JobRow]:
    while job.supersedes and (earlier := queries.find_row(store, job.supersedes)):
        yield (job := earlier)


def _read_predecessor(store: Store, job: JobRow) -> Predecessor | None:
    path = store.get_rtstruct_path(job.id, job.attempt)
    try:
        dataset = pydicom.dcmread(path, specific_tags=["SOPInstanceUID", "StructureSetLabel"])
        return Predecessor(str(dataset.SOPInstanceUID), str(dataset.StructureSetLabel))
    except (FileNotFoundError, InvalidDicomError, AttributeError):  # deleted or damaged
        return None


def _get_scan_length_mm(job: JobRow) -> float:
    scan = (job.report or {}).get("scan") or {}
    return float(scan.get("length_mm") or 0)
