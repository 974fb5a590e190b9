"""Delivers results to their routes' destinations, and retries until each is accepted."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from oncontour_core.concurrency import run_periodically
from oncontour_core.jobs import deliveries
from oncontour_core.jobs.deliveries import DueDelivery
from oncontour_core.jobs.store import Store
from oncontour_core.logs import get_logger
from oncontour_service.node import scu
from oncontour_service.settings import ServiceSettings

_log = get_logger(__name__)

_POLL_INTERVAL_SECONDS = 0.1
_MAX_BACKOFF_EXPONENT = 20


@contextmanager
def run_delivery_threads(store: Store, settings: ServiceSettings) -> Iterator[None]:
    """Send due deliveries in the background, with exponential backoff, until the block ends.

    Each destination has its own thread, so that one that hangs delays no other.
    """
    threads: dict[tuple[str, str], threading.Thread] = {}
    max_retry_seconds = settings.dicom.max_retry_seconds

    def start_due_deliveries() -> None:
        busy_keys = {key for key, thread in threads.items() if thread.is_alive()}
        for delivery in deliveries.list_due_deliveries(store, max_retry_seconds=max_retry_seconds):
            key = (delivery.route, delivery.ae_title)
            backoff_seconds = min(
                2.0 ** min(delivery.attempts, _MAX_BACKOFF_EXPONENT), max_retry_seconds
            )
            if key not in busy_keys and deliveries.begin_attempt(
                store, delivery, retry_after_seconds=backoff_seconds
            ):
                threads[key] = threading.Thread(
                    target=_attempt_delivery, args=(store, settings, delivery), daemon=True
                )
                threads[key].start()

    with run_periodically(
        "delivery", start_due_deliveries, interval_seconds=_POLL_INTERVAL_SECONDS
    ):
        yield


def _attempt_delivery(store: Store, settings: ServiceSettings, delivery: DueDelivery) -> None:
    """Send one result to its destination as the settings now give it, and record the outcome."""
    try:
        outcome = scu.DeliveryOutcome(error="The route no longer has this destination.")
        if destination := settings.find_destination(delivery.route, delivery.ae_title):
            path = store.get_rtstruct_path(delivery.job_id, delivery.job_attempt)
            outcome = scu.send_c_store(path, delivery.route, destination, settings.dicom)
        deliveries.finish_attempt(store, delivery, error=outcome.error, warning=outcome.warning)
    except Exception:
        _log.exception("delivery_crashed", job=delivery.job_id, destination=delivery.ae_title)
    else:
        fields = {"job": delivery.job_id, "destination": delivery.ae_title}
        if outcome.warning:
            _log.warning("delivered", **fields, cause=None, warning=outcome.warning)
        else:
            event = "delivery_failed" if outcome.error else "delivered"
            _log.info(event, **fields, cause=outcome.error)
