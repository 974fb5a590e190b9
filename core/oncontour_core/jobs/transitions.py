"""Job state transitions. Each is a compare-and-set, so a duplicate message changes nothing.

from                      to        by
(nothing)                 queued    submit
queued                    running   claim, which counts an attempt
running                   running   renew
running                   queued    release; LeaseMonitor, once the lease has expired
running, or queued again  finished  publish, unless another attempt has begun
"""

import time
from collections.abc import Sequence
from dataclasses import fields

from sqlalchemy import ColumnElement, Connection, insert, select, update

from oncontour_core.files import write_atomically
from oncontour_core.jobs import audit, deliveries, inputs, queries, supersession, tables
from oncontour_core.jobs.data_directory import create_directory, erase_path
from oncontour_core.jobs.records import (
    UNFINISHED_STATUSES,
    DeliveryStatus,
    JobParameters,
    JobRow,
)
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import jobs
from oncontour_core.report import Report, Status


def insert_queued_job(
    connection: Connection,
    parameters: JobParameters,
    *,
    sender: str,
    destinations: Sequence[str] = (),
    series_summary: SeriesSummary | None = None,
    is_provisional: bool = False,
) -> None:
    """Insert a job with its input, deliveries and audit entry. Only `submit_job` calls this.

    If `is_provisional`, the job supersedes `parameters.supersedes` only once it has a contour.
    """
    job_id, series_uid, now = parameters.id, parameters.series_instance_uid, time.time()
    connection.execute(
        insert(jobs).values(
            **{field.name: getattr(parameters, field.name) for field in fields(JobParameters)},
            **(series_summary.to_columns() if series_summary else {}),
            sender=sender,
            status=Status.QUEUED,
            attempt=0,
            due_at=now,
            created_at=now,
            has_rtstruct=False,
            has_images=True,
        )
    )
    if series_uid:
        inputs.save_inputs(connection, job_id, [inputs.JobInput("planning", series_uid)])
    deliveries.request_deliveries(connection, job_id, destinations)
    if parameters.supersedes:
        supersession.supersede_earlier_jobs(connection, parameters, is_provisional=is_provisional)
    audit.record_entry(connection, sender, "sent", job_id, series_uid or "")


def claim_job(store: Store, job_id: str, *, lease_seconds: float) -> JobRow | None:
    """Start an attempt. Return None if the job has ended, is gone, or is another worker's."""
    statement = (
        update(jobs)
        .where(jobs.c.id == job_id, jobs.c.status == Status.QUEUED)
        .values(
            status=Status.RUNNING,
            attempt=jobs.c.attempt + 1,
            due_at=time.time() + lease_seconds,
            lease_seconds=lease_seconds,
        )
    )
    with store.engine.begin() as connection:
        row = connection.execute(statement.returning(jobs)).one_or_none()
    return JobRow(**tables.get_row_values(jobs, row)) if row else None


def renew_lease(store: Store, job: JobRow, *, lease_seconds: float) -> None:
    """Extend the lease to `lease_seconds` from now, if this attempt is still running."""
    with store.engine.begin() as connection:
        connection.execute(
            update(jobs).where(_is_running_attempt(job)).values(due_at=time.time() + lease_seconds)
        )


def release_job(store: Store, job: JobRow) -> None:
    """Return the job to the queue, if this attempt is still running."""
    with store.engine.begin() as connection:
        connection.execute(
            update(jobs).where(_is_running_attempt(job)).values(status=Status.QUEUED, due_at=0)
        )


def publish_result(
    store: Store,
    job: JobRow,
    report: Report,
    rtstruct: bytes | None,
    series_summary: SeriesSummary | None = None,
) -> bool:
    """Store the outcome of the job's attempt, and make its deliveries due.

    Returns False, and keeps nothing, if a later attempt has started or the job was deleted. Safe to
    repeat after an error, since a commit that raised may still have succeeded.
    """
    path = store.get_rtstruct_path(job.id, job.attempt)
    if rtstruct:
        create_directory(path.parent)
        write_atomically(path, rtstruct)
    statement = update(jobs).where(_is_latest_attempt(job), jobs.c.status.in_(UNFINISHED_STATUSES))
    if series_summary:
        statement = statement.values(series_summary.to_columns())
    if report.scan:
        statement = statement.values(series_instance_uid=report.scan.series_instance_uid)
    statement = statement.values(
        status=report.status,
        model_name=job.model_name,
        ended_at=max(time.time(), job.created_at),  # this host's clock may be behind
        report=report.model_dump(mode="json"),
        verdict=report.qa and report.qa.verdict,
        has_rtstruct=bool(rtstruct),
    )
    with store.engine.begin() as connection:
        queries.lock_job(connection, job.supersedes)  # first, as in `insert_queued_job`
        if connection.execute(statement).rowcount:
            if report_inputs := inputs.list_report_inputs(report):
                inputs.save_inputs(connection, job.id, report_inputs)
            supersession.resolve_provisional_job(connection, job.id, report.status)
            if not _may_be_truncated(connection, job, report):
                deliveries.resolve_waiting_deliveries(
                    connection, job.id, has_rtstruct=bool(rtstruct)
                )
        latest_attempt = connection.scalar(select(jobs.c.attempt).where(jobs.c.id == job.id))
    if latest_attempt is None:
        erase_path(path.parent)
    else:  # an interrupted attempt may have left its file
        for stale_attempt in range(1, latest_attempt):
            store.get_rtstruct_path(job.id, stale_attempt).unlink(missing_ok=True)
    return bool(latest_attempt == job.attempt)


def list_held_jobs(store: Store) -> list[JobRow]:
    """Return the finished jobs whose deliveries `publish_result` left waiting for more slices."""
    waiting = select(tables.deliveries.c.job_id).filter_by(status=DeliveryStatus.WAITING)
    query = select(jobs).where(jobs.c.id.in_(waiting), jobs.c.status.not_in(UNFINISHED_STATUSES))
    return queries.load_rows(store, query)


def release_deliveries(store: Store, job: JobRow) -> None:
    """Make the waiting deliveries of a held `job` due."""
    with store.engine.begin() as connection:
        deliveries.resolve_waiting_deliveries(connection, job.id, has_rtstruct=job.has_rtstruct)


def _may_be_truncated(connection: Connection, job: JobRow, report: Report) -> bool:
    """Return whether the pixels of newly received images suggest that more will follow."""
    if not (report.qa and any(reason.code == "lungs_cut_off" for reason in report.qa.reasons)):
        return False
    earlier_fingerprint = select(jobs.c.fingerprint).where(jobs.c.id == job.supersedes)
    return bool(job.fingerprint != connection.scalar(earlier_fingerprint))


def _is_latest_attempt(job: JobRow) -> ColumnElement[bool]:
    return (jobs.c.id == job.id) & (jobs.c.attempt == job.attempt)


def _is_running_attempt(job: JobRow) -> ColumnElement[bool]:
    return _is_latest_attempt(job) & (jobs.c.status == Status.RUNNING)
