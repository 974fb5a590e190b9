"""Finding lost jobs without comparing wall clocks, which may be stepped or differ between hosts."""

import time
from collections.abc import Callable

from sqlalchemy import select, update

from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import jobs
from oncontour_core.report import Status

_MAX_QUEUED_JOBS_CHECKED = 20  # so that a long queue is not flooded with messages

_JobState = tuple[str, str, int, float]  # ID, status, attempt and due_at


class LeaseMonitor:
    """Detects lost jobs by their rows, which every claim, renewal and enqueueing changes."""

    def __init__(
        self, store: Store, *, timeout_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`timeout_seconds` applies to a queued job. A running one has its worker's lease."""
        self._store = store
        self._timeout_seconds = timeout_seconds
        self._clock = clock
        self._first_seen: dict[_JobState, float] = {}

    def requeue_stale_jobs(self) -> list[str]:
        """Requeue the jobs that have not changed in time, and return their IDs for a new message.

        A job that its worker has released is returned at once. Call this periodically.
        """
        columns = (jobs.c.id, jobs.c.status, jobs.c.attempt, jobs.c.due_at)
        query = select(*columns, jobs.c.lease_seconds).order_by(jobs.c.number)
        queue_head = query.where(jobs.c.status == Status.QUEUED).limit(_MAX_QUEUED_JOBS_CHECKED)
        first_seen, stale_ids = {}, []
        with self._store.engine.begin() as connection:
            rows = [
                *connection.execute(query.where(jobs.c.status == Status.RUNNING)),
                *connection.execute(queue_head),
            ]
            now = self._clock()
            for row in rows:
                state = (row.id, row.status, row.attempt, row.due_at)
                first_seen[state] = self._first_seen.get(state, now)
                lease_seconds = row.lease_seconds if row.status == Status.RUNNING else None
                timeout_seconds = self._timeout_seconds if lease_seconds is None else lease_seconds
                if row.due_at and now - first_seen[state] < timeout_seconds:
                    continue
                unchanged = [column == value for column, value in zip(columns, state, strict=True)]
                requeue = update(jobs).values(status=Status.QUEUED, due_at=time.time())
                if connection.execute(requeue.where(*unchanged)).rowcount:
                    stale_ids.append(row.id)
        self._first_seen = first_seen
        return stale_ids
