"""Waiting for jobs to end, with one polling query for all waiters."""

import asyncio
import time
from contextlib import suppress

from anyio import to_thread
from sqlalchemy.exc import SQLAlchemyError

from oncontour_core.jobs.monitoring import filter_unfinished_jobs
from oncontour_core.jobs.store import Store

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.015, 0.25
_BACKOFF_FRACTION = 0.01
"""The polling interval, as a fraction of the time since the set of waiters changed."""


class JobCompletionWaiter:
    """Polls the database while any job is awaited. Use it on the event loop only."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._events: dict[str, asyncio.Event] = {}
        self._poller: asyncio.Task[None] | None = None

    async def wait_for_job(self, job_id: str) -> None:
        """Return once the job has ended or is deleted. A database outage only delays it."""
        event = self._events[job_id] = asyncio.Event()
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll_jobs())
        try:
            await event.wait()
        finally:
            del self._events[job_id]

    async def _poll_jobs(self) -> None:
        previous_events: dict[str, asyncio.Event] = {}
        while events := dict(self._events):
            if events != previous_events:
                previous_events, changed_at = events, time.monotonic()
            with suppress(SQLAlchemyError):
                unfinished = await to_thread.run_sync(filter_unfinished_jobs, self._store, events)
                for job_id in events.keys() - unfinished:
                    events[job_id].set()
            interval = _BACKOFF_FRACTION * (time.monotonic() - changed_at)
            await asyncio.sleep(min(max(interval, _MIN_INTERVAL_SECONDS), _MAX_INTERVAL_SECONDS))
