"""JSON lines on standard error, with no patient's identity in them."""

import logging
import sys
import threading
import traceback
from pathlib import Path

import structlog
from structlog.typing import EventDict

get_logger = structlog.stdlib.get_logger


def configure_logs() -> None:
    """Send all logs, warnings and thread crashes to standard error as JSON lines."""
    handler = logging.StreamHandler(sys.stderr)
    shared_processors: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        _redact_exception,
    ]
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared_processors, processor=structlog.processors.JSONRenderer()
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    threading.excepthook = _log_crash
    for name in ("oncontour", "oncontour_service", "oncontour_worker", "oncontour_core"):
        logging.getLogger(name).setLevel(logging.INFO)
    for name in ("pynetdicom", "python_multipart"):  # their messages quote received data
        logging.getLogger(name).propagate = False
        logging.getLogger(name).addHandler(logging.NullHandler())
    structlog.configure(
        processors=[*shared_processors, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )


def _log_crash(crash: threading.ExceptHookArgs) -> None:
    error = (crash.exc_type, crash.exc_value, crash.exc_traceback)
    get_logger(__name__).error("thread_crashed", exc_info=error)


def _redact_exception(_logger: object, _method: str, event: EventDict) -> EventDict:
    """Replace an exception by its type and stack, since its message may quote patient data."""
    info = event.pop("exc_info", None)
    error = info[1] if isinstance(info, tuple) else sys.exception() if info else None
    if error:
        frames = traceback.extract_tb(error.__traceback__)
        event["error"] = type(error).__name__
        event["where"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        if isinstance(error, OSError):
            event["errno"] = error.errno
    return event
