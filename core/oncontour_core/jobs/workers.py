"""Worker heartbeats."""

import socket
import time
from dataclasses import dataclass

from sqlalchemy import ColumnElement, delete, func, insert, select

from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import workers


@dataclass(frozen=True)
class LiveWorker:
    """A worker whose heartbeat has not expired."""

    id: str
    host: str | None
    device: str


def record_heartbeat(store: Store, worker_id: str, device: str, *, ttl_seconds: float) -> None:
    """Record that the worker is alive for `ttl_seconds`, and delete expired heartbeats."""
    now = time.time()
    with store.engine.begin() as connection:
        stale = (workers.c.id == worker_id) | ~_is_alive(now)
        connection.execute(delete(workers).where(stale))
        connection.execute(
            insert(workers).values(
                id=worker_id,
                host=socket.gethostname(),
                device=device,
                heartbeat_at=now,
                expires_at=now + ttl_seconds,
            )
        )


def list_live_workers(store: Store) -> list[LiveWorker]:
    """Return the live workers, sorted by ID."""
    query = select(workers.c.id, workers.c.host, workers.c.device).order_by(workers.c.id)
    with store.engine.connect() as connection:
        rows = connection.execute(query.where(_is_alive(time.time())))
        return [LiveWorker(*row) for row in rows]


def _is_alive(now: float) -> ColumnElement[bool]:
    """A heartbeat counts within one lease of `now`, on either side.

    Machines' clocks may differ by that much. A heartbeat further in the future was recorded before
    the clock was set back, and would hide its worker's death for the length of that step.
    """
    heartbeat_at = func.coalesce(workers.c.heartbeat_at, now)
    lease_seconds = workers.c.expires_at - heartbeat_at
    return (workers.c.expires_at > now) & (heartbeat_at - lease_seconds < now)
