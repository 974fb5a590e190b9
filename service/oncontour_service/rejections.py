"""Rejected callers: counted, logged, and kept in memory for the alerts."""

import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from oncontour_core.logs import get_logger
from oncontour_service import metrics

_log = get_logger(__name__)

_MAX_RECENT_COUNT = 50

Cause = Literal["address", "tls", "calling_title", "called_title", "busy", "key", "origin"]

_PORT_AND_EVENT_BY_CAUSE: dict[Cause, tuple[str, str]] = {
    "address": ("dicom", "connection_rejected"),
    "tls": ("dicom", "connection_rejected"),
    "calling_title": ("dicom", "association_rejected"),
    "called_title": ("dicom", "association_rejected"),
    "busy": ("dicom", "association_rejected"),
    "key": ("http", "request_rejected"),
    "origin": ("http", "request_rejected"),
}


@dataclass(frozen=True)
class Rejection:
    """A refused connection or request. `calling` and `called` are the AE titles, if known."""

    cause: Cause
    address: str
    calling: str = ""
    called: str = ""


_lock = threading.Lock()
_last_seen_at: dict[Rejection, datetime] = {}


def record_rejection(rejection: Rejection, **log_fields: object) -> None:
    """Count the rejection, log it with `log_fields`, and keep it for `list_recent_rejections`."""
    port, event = _PORT_AND_EVENT_BY_CAUSE[rejection.cause]
    metrics.REJECTION_COUNTER.labels(port).inc()
    _log.warning(event, **{key: text for key, text in vars(rejection).items() if text} | log_fields)
    with _lock:
        _last_seen_at.pop(rejection, None)
        _last_seen_at[rejection] = datetime.now(UTC)
        if len(_last_seen_at) > _MAX_RECENT_COUNT:
            del _last_seen_at[next(iter(_last_seen_at))]


def list_recent_rejections() -> list[tuple[Rejection, datetime]]:
    """Return the latest distinct rejections since startup with their times, newest first."""
    with _lock:
        return list(reversed(_last_seen_at.items()))
