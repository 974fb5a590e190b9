"""Periodic background tasks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from oncontour_core.logs import get_logger

_log = get_logger(__name__)

_ERROR_BACKOFF_SECONDS = 2


@contextmanager
def run_periodically(
    name: str, task: Callable[[], object], *, interval_seconds: float
) -> Iterator[None]:
    """Run `task` repeatedly on a thread called `name`, with `interval_seconds` between runs.

    An exception is logged and the task runs again. Leaving the block waits for the current run.
    """
    stop = threading.Event()

    def run_loop() -> None:
        while not stop.is_set():
            try:
                task()
            except Exception:
                _log.exception("chore_failed", chore=name)
                stop.wait(_ERROR_BACKOFF_SECONDS)
            stop.wait(interval_seconds)

    thread = threading.Thread(target=run_loop, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
