"""Queries that are polled: for metrics, and for callers that wait for a job."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, Table, bindparam, func, select

from oncontour_core.jobs.records import UNFINISHED_STATUSES, DeliveryStatus
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import deliveries, jobs
from oncontour_core.report import Status

_SELECT_UNFINISHED = select(jobs.c.id).where(
    jobs.c.id.in_(bindparam("job_ids")), jobs.c.status.in_(UNFINISHED_STATUSES)
)


@dataclass(frozen=True)
class QueueStatistics:
    """The counts are by status, and include those with a count of zero."""

    job_counts: dict[str, int]
    delivery_counts: dict[str, int]
    oldest_queued_at: float | None
    """Seconds since the epoch, or None if no job is queued."""
    stage_seconds: dict[str, list[float]]
    """The durations of each stage in the recent jobs."""


def filter_unfinished_jobs(store: Store, job_ids: Iterable[str]) -> set[str]:
    """Return those of `job_ids` that are queued or running."""
    with store.engine.connect() as connection:
        return set(connection.scalars(_SELECT_UNFINISHED, {"job_ids": list(job_ids)}))


def read_queue_statistics(store: Store, *, recent_job_count: int) -> QueueStatistics:
    """Return the statistics, with the stage durations of the last `recent_job_count` jobs."""
    oldest_queued = select(func.min(jobs.c.created_at)).where(jobs.c.status == Status.QUEUED)
    recent_reports = select(jobs.c.report).order_by(jobs.c.number.desc()).limit(recent_job_count)
    stage_seconds = defaultdict(list)
    with store.engine.connect() as connection:
        for report in filter(None, connection.scalars(recent_reports)):
            for stage, seconds in report["timing"].items():
                stage_seconds[stage].append(seconds)
        return QueueStatistics(
            job_counts=_count_by_status(connection, jobs, Status),
            delivery_counts=_count_by_status(connection, deliveries, DeliveryStatus),
            oldest_queued_at=connection.scalar(oldest_queued),
            stage_seconds=dict(stage_seconds),
        )


def _count_by_status(
    connection: Connection, table: Table, statuses: Iterable[str]
) -> dict[str, int]:
    query = select(table.c.status, func.count()).group_by(table.c.status)
    return dict.fromkeys(map(str, statuses), 0) | dict(connection.execute(query).all())
