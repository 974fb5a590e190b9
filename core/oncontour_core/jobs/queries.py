"""Reading and locking jobs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from sqlalchemy import Connection, Select, exists, func, select, update

from oncontour_core.imaging.prompts import format_near
from oncontour_core.jobs import reviews
from oncontour_core.jobs.records import (
    UNFINISHED_STATUSES,
    Delivery,
    DeliveryStatus,
    Job,
    JobRow,
    Source,
)
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import deliveries, get_row_values, job_inputs, jobs
from oncontour_core.report import Status

Text = Annotated[str, Field(max_length=256, pattern=r"^[^\x00]*$")]


class Paging(BaseModel):
    """The size and the start of a page."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    limit: Annotated[int, Field(ge=1, le=500)] = 50
    before: Annotated[int, Field(ge=1, lt=2**53)] | None = None
    """The `next` of the previous page."""


class JobFilter(Paging):
    """Conditions that a listed job must all meet."""

    status: Status | None = None
    source: Source | None = None
    route: Text | None = None
    patient_id: Text | None = None
    series_instance_uid: Text | None = None
    verdict: Literal["pass", "check"] | None = None
    delivery: DeliveryStatus | None = None
    search: Text | None = None
    """Words that are all in the patient's name, the patient's ID or the series' description."""
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


def lock_job(connection: Connection, job_id: str | None) -> None:
    """Lock the row of `job_id`, if there is one, until the transaction ends."""
    connection.execute(update(jobs).filter_by(id=job_id).values(attempt=jobs.c.attempt))


def find_row(store: Store, job_id: str) -> JobRow | None:
    """Return the job with `job_id`, or None."""
    return next(iter(load_rows(store, select(jobs).where(jobs.c.id == job_id))), None)


def list_series_jobs(store: Store, route: str, series_instance_uid: str) -> list[JobRow]:
    """Return the route's jobs under this UID, newest first. They may be of several patients."""
    query = select(jobs).where(
        jobs.c.route == route, jobs.c.series_instance_uid == series_instance_uid
    )
    return load_rows(store, query.order_by(jobs.c.number.desc()))


def list_patient_jobs(store: Store, patient_id: str) -> list[JobRow]:
    """Return the jobs with `patient_id`, newest first."""
    rows = load_rows(store, select(jobs).where(jobs.c.patient_id == patient_id))
    return sorted(rows, key=lambda row: -row.number)


def list_rows(store: Store, job_filter: JobFilter) -> list[JobRow]:
    """Return one page of the jobs that match `job_filter`, newest first."""
    equalities = job_filter.model_dump(
        include=set(jobs.c.keys()) - {"series_instance_uid"}, exclude_none=True
    )
    query = select(jobs.c.number).filter_by(**equalities)
    if words := re.findall(r"[^\s,^]+", (job_filter.search or "").casefold()):
        query = query.where(*(jobs.c.search_text.contains(word, autoescape=True) for word in words))
    if job_filter.series_instance_uid is not None:
        with_input = select(job_inputs.c.job_id).filter_by(
            series_uid=job_filter.series_instance_uid
        )
        query = query.where(jobs.c.id.in_(with_input))
    if job_filter.delivery:
        with_delivery = select(deliveries.c.job_id).where(
            deliveries.c.status == job_filter.delivery
        )
        query = query.where(jobs.c.id.in_(with_delivery))
    if job_filter.before:
        query = query.where(jobs.c.number < job_filter.before)
    if job_filter.since:
        query = query.where(jobs.c.created_at >= job_filter.since.timestamp())
    if job_filter.until:
        query = query.where(jobs.c.created_at < job_filter.until.timestamp())
    page = query.order_by(jobs.c.number.desc()).limit(job_filter.limit).correlate(None)
    return load_rows(
        store, select(jobs).where(jobs.c.number.in_(page)).order_by(jobs.c.number.desc())
    )


def count_unfinished_jobs(store: Store) -> int:
    """Return the number of queued and running jobs."""
    with store.engine.connect() as connection:
        return (
            connection.scalar(select(func.count()).where(jobs.c.status.in_(UNFINISHED_STATUSES)))
            or 0
        )


def has_unfinished_jobs(store: Store, *, created_before: float) -> bool:
    """Return whether a queued or running job was created before the Unix time `created_before`."""
    has_job = exists().where(
        jobs.c.status.in_(UNFINISHED_STATUSES), jobs.c.created_at < created_before
    )
    with store.engine.connect() as connection:
        return bool(connection.scalar(select(has_job)))


def build_jobs(store: Store, rows: Sequence[JobRow]) -> list[Job]:
    """Return `rows` as users see them, with their reports, deliveries and approvals."""
    job_ids = [row.id for row in rows]
    approvals_by_job = reviews.get_approvals_by_job(store, job_ids)
    query = select(deliveries).where(deliveries.c.job_id.in_(job_ids))
    deliveries_by_job = defaultdict(list)
    with store.engine.connect() as connection:
        for delivery in connection.execute(query.order_by(deliveries.c.number)):
            deliveries_by_job[delivery.job_id].append(Delivery.model_validate(delivery))
    return [
        Job.model_validate(
            {**vars(row), **(row.report or {}), "attempts": row.attempt}
            | {"near": format_near(row.prompts)}
            | {"deliveries": deliveries_by_job[row.id], "approval": approvals_by_job.get(row.id)}
        )
        for row in rows
    ]


def load_rows(store: Store, query: Select[*tuple[object, ...]]) -> list[JobRow]:
    """Run `query`, which selects all columns of `jobs`, and return its rows."""
    with store.engine.connect() as connection:
        return [JobRow(**get_row_values(jobs, row)) for row in connection.execute(query)]
