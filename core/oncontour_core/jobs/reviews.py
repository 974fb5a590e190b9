"""Clinicians' ratings of results, and the agreement of results with approved contours."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args

from sqlalchemy import Connection, Select, exists, func, insert, select, update

from oncontour_core.jobs import audit
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, UNFINISHED_STATUSES, Approval, Rating
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import approvals, jobs

_MAX_UNCOMMITTED_JOBS = 100


def save_rating(store: Store, job_id: str, actor: str, rating: Rating, comment: str) -> None:
    """Set the job's rating and comment, with an audit entry for `actor`."""
    with store.engine.begin() as connection:
        statement = update(jobs).where(jobs.c.id == job_id).values(rating=rating, comment=comment)
        connection.execute(statement)
        audit.record_entry(connection, actor, "rated", job_id, rating)


def count_ratings(store: Store) -> dict[str, dict[Rating, int]]:
    """Return the number of jobs with each rating, by model name."""
    keys = (jobs.c.rating, jobs.c.model_name)
    query = select(*keys, func.count()).where(jobs.c.rating.in_(get_args(Rating))).group_by(*keys)
    counts: dict[str, dict[Rating, int]] = defaultdict(dict)
    with store.engine.connect() as connection:
        for rating, model_name, count in connection.execute(query):
            counts[model_name][rating] = count
    return counts


@dataclass(frozen=True)
class Cohort:
    """Results that one control chart may hold."""

    model_sha256: str
    hinted: bool


def save_approval(connection: Connection, approval: Approval) -> None:
    """Insert or replace the approval of a job. A replaced one keeps its position in the charts."""
    values = approval.model_dump() | {"received_at": approval.received_at.timestamp()}
    existing = update(approvals).where(approvals.c.job_id == approval.job_id).values(values)
    if not connection.execute(existing).rowcount:
        connection.execute(insert(approvals).values(values))


def get_approvals_by_job(store: Store, job_ids: list[str]) -> dict[str, Approval]:
    """Return the approvals of `job_ids`, by job ID."""
    with store.engine.connect() as connection:
        rows = connection.execute(select(approvals).where(approvals.c.job_id.in_(job_ids)))
        return {row.job_id: Approval.model_validate(row) for row in rows}


def find_first_open_job_number(store: Store) -> int:
    """Return a job number below which every job has ended."""
    with store.engine.connect() as connection:
        last_number = connection.scalar(select(func.max(jobs.c.number))) or 0
        unfinished = select(func.min(jobs.c.number)).where(jobs.c.status.in_(UNFINISHED_STATUSES))
        first_unfinished = connection.scalar(unfinished)
    # PostgreSQL may commit a job after others that have higher numbers.
    return int(min(first_unfinished or last_number, last_number - _MAX_UNCOMMITTED_JOBS))


def list_jobs_lacking_approval(store: Store, first_number: int) -> list[str]:
    """Return the results from `first_number` on with no approval, whose scan had one before."""
    earlier = jobs.alias()
    was_approved = exists().where(
        earlier.c.series_instance_uid == jobs.c.series_instance_uid,
        earlier.c.patient_id == jobs.c.patient_id,
        earlier.c.number < jobs.c.number,
        approvals.c.job_id == earlier.c.id,
    )
    query = select(jobs.c.id, jobs.c.status).where(
        jobs.c.number >= first_number,
        ~exists().where(approvals.c.job_id == jobs.c.id),
        was_approved,
    )
    with store.engine.connect() as connection:
        rows = connection.execute(query.order_by(jobs.c.number))
        return [row.id for row in rows if row.status in SUCCEEDED_STATUSES]


def list_charted_numbers(store: Store) -> dict[Cohort, list[int]]:
    """Return each cohort's approval numbers, one for each scan. The latest cohort comes first."""
    query = _select_charted(approvals.c.model_sha256, approvals.c.hinted, approvals.c.number)
    numbers = defaultdict(list)
    with store.engine.connect() as connection:
        for model_sha256, hinted, number in connection.execute(query):
            numbers[Cohort(model_sha256, hinted)].append(number)
    return dict(sorted(numbers.items(), key=lambda item: -max(item[1])))


def load_approvals(store: Store, numbers: list[int]) -> list[Approval]:
    """Return the approvals of `numbers` in that order, without any that were deleted since."""
    with store.engine.connect() as connection:
        rows = connection.execute(select(approvals).where(approvals.c.number.in_(numbers)))
        by_number = {row.number: Approval.model_validate(row) for row in rows}
    return [by_number[number] for number in numbers if number in by_number]


JOB_COLUMNS = ("patient_id", "patient_name", "series_instance_uid", "verdict", "rating", "comment")


def iterate_approvals_with_jobs(store: Store) -> Iterator[dict[str, Any]]:
    """Yield each charted approval with the `JOB_COLUMNS` of its job."""
    query = _select_charted(approvals, *(jobs.c[name] for name in JOB_COLUMNS))
    with store.engine.connect().execution_options(yield_per=1000) as connection:
        yield from map(dict, connection.execute(query).mappings())


def _select_charted(*columns: Any) -> Select[*tuple[Any, ...]]:
    """In a cohort a scan counts once: by its latest job, at the index of its first approval."""
    scans = (
        select(
            func.max(jobs.c.number).label("job_number"),
            func.min(approvals.c.number).label("position"),
        )
        .join_from(approvals, jobs)
        .group_by(
            jobs.c.patient_id,
            func.coalesce(jobs.c.series_instance_uid, jobs.c.id),
            approvals.c.model_sha256,
            approvals.c.hinted,
        )
        .subquery()
    )
    return (
        select(*columns)
        .select_from(scans)
        .join(jobs, jobs.c.number == scans.c.job_number)
        .join(approvals, approvals.c.job_id == jobs.c.id)
        .order_by(scans.c.position)
    )
