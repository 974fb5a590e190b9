"""One interface for the in-process queue and the Celery queue."""

import queue
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from oncontour_core.concurrency import run_periodically
from oncontour_core.jobs.store import Store
from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.worker import Worker


@contextmanager
def open_queue(
    store: Store, settings: WorkerSettings, preloaded_models: list[str]
) -> Iterator[Callable[[str], None]]:
    """Yield a non-blocking `enqueue_job(job_id)`. Threads run the jobs or publish them to Redis."""
    job_ids: queue.SimpleQueue[str] = queue.SimpleQueue()
    pending_ids: set[str] = set()  # deduplicates requeued jobs while the broker hangs

    def enqueue_job(job_id: str) -> None:
        if job_id not in pending_ids:
            pending_ids.add(job_id)
            job_ids.put(job_id)

    def handle_next_job(handler: Callable[[str], None]) -> None:
        with suppress(queue.Empty):
            job_id = job_ids.get(timeout=0.2)
            pending_ids.discard(job_id)
            handler(job_id)

    with ExitStack() as stack:
        workers, handlers = [], []
        if settings.broker_url:
            from oncontour_worker.tasks.celery_queue import create_celery_sender  # slow to import

            handlers.append(create_celery_sender(settings.broker_url.get_secret_value()))
        else:
            workers = [
                Worker(store, settings, preloaded_models) for _ in range(settings.concurrency)
            ]
        for worker in workers:
            stack.enter_context(worker.start_supervision())
            handlers.append(worker.run_job)
        for handler in handlers:
            stack.enter_context(
                run_periodically("queue", partial(handle_next_job, handler), interval_seconds=0)
            )
        for worker in workers:
            stack.callback(worker.cancel_retries)
        yield enqueue_job
