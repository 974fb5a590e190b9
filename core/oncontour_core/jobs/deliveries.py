"""Deliveries: one row for each result and destination, retried until it succeeds."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from oncontour_core.jobs import audit, queries
from oncontour_core.jobs.records import UNFINISHED_STATUSES, DeliveryStatus
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import deliveries, jobs

_OPEN_STATUSES = (DeliveryStatus.WAITING, DeliveryStatus.PENDING)


@dataclass(frozen=True)
class DueDelivery:
    """A pending delivery whose next attempt is due."""

    number: int
    job_id: str
    job_attempt: int
    route: str
    ae_title: str
    attempts: int


@dataclass(frozen=True)
class DeliveryBacklog:
    """The pending deliveries to one destination that have failed, with one of their errors."""

    route: str
    ae_title: str
    count: int
    error: str


@dataclass(frozen=True)
class DeliveryWarnings:
    """The deliveries that one destination answered with the same warning."""

    route: str
    ae_title: str
    warning: str
    result_count: int
    latest_at: float


def request_deliveries(connection: Connection, job_id: str, destinations: Sequence[str]) -> None:
    """Add a delivery to each AE title in `destinations`, or make an open one due at once."""
    queries.lock_job(connection, job_id)  # so that it cannot finish before the insert
    job = connection.execute(select(jobs.c.status, jobs.c.has_rtstruct).filter_by(id=job_id)).one()
    status = (
        DeliveryStatus.WAITING
        if job.status in UNFINISHED_STATUSES
        else _get_status_after_job(job.has_rtstruct)
    )
    for ae_title in destinations:
        existing = update(deliveries).where(
            _is_open_for_job(job_id), deliveries.c.ae_title == ae_title
        )
        if not connection.execute(existing.values(due_at=0)).rowcount:
            connection.execute(
                insert(deliveries).values(
                    job_id=job_id, ae_title=ae_title, status=status, attempts=0, due_at=0
                )
            )


def resolve_waiting_deliveries(connection: Connection, job_id: str, *, has_rtstruct: bool) -> None:
    """Set a finished job's open deliveries to `pending`, or to `nothing_to_send`."""
    connection.execute(
        update(deliveries)
        .where(_is_open_for_job(job_id))
        .values(status=_get_status_after_job(has_rtstruct))
    )


def cancel_deliveries(connection: Connection, job_id: str) -> None:
    """Set the job's open deliveries to `superseded`, so that none arrives after a later result."""
    connection.execute(
        update(deliveries).where(_is_open_for_job(job_id)).values(status=DeliveryStatus.SUPERSEDED)
    )


def list_due_deliveries(store: Store, *, max_retry_seconds: float = math.inf) -> list[DueDelivery]:
    """Return the longest-due delivery of each destination, so that none starves the others.

    A retry more than `max_retry_seconds` ahead was scheduled before the clock was set back, or
    under a larger setting. It is due at once.
    """
    now = time.time()
    is_due = ~deliveries.c.due_at.between(now, now + max_retry_seconds)
    destination = (jobs.c.route, deliveries.c.ae_title)
    ordering = (deliveries.c.due_at, deliveries.c.number)
    position = func.row_number().over(partition_by=destination, order_by=ordering)
    columns = (deliveries.c.number, jobs.c.id, jobs.c.attempt, *destination, deliveries.c.attempts)
    due = (
        select(*columns, position.label("position"))
        .select_from(deliveries.join(jobs))
        .where(deliveries.c.status == DeliveryStatus.PENDING, is_due)
        .subquery()
    )
    with store.engine.connect() as connection:
        return [
            DueDelivery(*row[:-1])
            for row in connection.execute(select(due).where(due.c.position == 1))
        ]


def list_backlogs(store: Store) -> list[DeliveryBacklog]:
    """Return the backlog of each destination that has one."""
    keys = (jobs.c.route, deliveries.c.ae_title)
    query = (
        select(*keys, func.count(), func.max(deliveries.c.error))
        .select_from(deliveries.join(jobs))
        .where(deliveries.c.status == DeliveryStatus.PENDING, deliveries.c.error.is_not(None))
        .group_by(*keys)
    )
    with store.engine.connect() as connection:
        return [DeliveryBacklog(*row) for row in connection.execute(query)]


def list_warnings(store: Store, *, since: float) -> list[DeliveryWarnings]:
    """Count the results delivered with each warning, by destination, from Unix time `since`."""
    keys = (jobs.c.route, deliveries.c.ae_title, deliveries.c.warning)
    query = (
        select(*keys, func.count(), func.max(deliveries.c.delivered_at))
        .select_from(deliveries.join(jobs))
        .where(deliveries.c.warning.is_not(None), deliveries.c.delivered_at >= since)
        .group_by(*keys)
        .order_by(*keys)
    )
    with store.engine.connect() as connection:
        return [DeliveryWarnings(*row) for row in connection.execute(query)]


def begin_attempt(store: Store, due: DueDelivery, *, retry_after_seconds: float) -> bool:
    """Count an attempt and schedule its retry, before sending, so that a crash loses nothing.

    Returns False if the delivery has changed since `due` was read.
    """
    unchanged = _is_open_for_job(due.job_id) & (deliveries.c.attempts == due.attempts)
    statement = update(deliveries).where(deliveries.c.number == due.number, unchanged)
    statement = statement.values(
        attempts=due.attempts + 1, due_at=time.time() + retry_after_seconds
    )
    with store.engine.begin() as connection:
        return bool(connection.execute(statement).rowcount)


def finish_attempt(
    store: Store, due: DueDelivery, *, error: str | None, warning: str | None = None
) -> None:
    """Record an attempt's outcome. Without `error`, the result is delivered, despite `warning`."""
    statement = update(deliveries).where(deliveries.c.number == due.number).values(error=error)
    with store.engine.begin() as connection:
        if error is None:
            statement = statement.values(
                status=DeliveryStatus.DELIVERED, delivered_at=time.time(), warning=warning
            )
            detail = f"{due.ae_title}: {warning}" if warning else due.ae_title
            audit.record_entry(connection, audit.SERVICE_ACTOR, "delivered", due.job_id, detail)
        connection.execute(statement)


def _is_open_for_job(job_id: str) -> ColumnElement[bool]:
    return (deliveries.c.job_id == job_id) & deliveries.c.status.in_(_OPEN_STATUSES)


def _get_status_after_job(has_rtstruct: bool) -> DeliveryStatus:
    return DeliveryStatus.PENDING if has_rtstruct else DeliveryStatus.NOTHING_TO_SEND
