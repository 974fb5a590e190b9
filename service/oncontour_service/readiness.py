"""The conditions that keep a new scan from being stored or contoured."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from oncontour_core.errors import InsufficientStorageError
from oncontour_core.jobs import workers
from oncontour_core.jobs.data_directory import PERSISTENT_DIRECTORIES
from oncontour_core.jobs.store import Store
from oncontour_service.settings import ServiceSettings


@dataclass(frozen=True)
class Outage:
    """A failed readiness probe, with the operator's remedy."""

    code: str
    title: str
    remediation: str


def find_outages(store: Store, settings: ServiceSettings) -> Iterator[Outage]:
    """Probe the data directory, the broker and the workers, and yield each one that fails.

    Raises SQLAlchemy's `OperationalError` if the database does not answer.
    """
    yield from _probe_data_directory(store)
    if settings.broker_url:
        from oncontour_worker.tasks.broker import is_broker_writable  # slow to import

        if not is_broker_writable(settings.broker_url.get_secret_value()):
            yield Outage(
                "broker_unavailable",
                "Redis is unreachable or refuses writes",
                "Scans are kept, and none is contoured. Restart Redis, or correct broker_url.",
            )
    if not workers.list_live_workers(store):
        yield Outage(
            "no_live_worker",
            "No worker is alive",
            "Scans are kept, and none is contoured. Start a worker, and read its log.",
        )


def _probe_data_directory(store: Store) -> Iterator[Outage]:
    data_directory = store.settings.data_dir
    try:
        store.check_free_space()
        for directory in (
            store.uploads_directory,
            *(data_directory / name for name in PERSISTENT_DIRECTORIES),
        ):
            _write_probe_file(directory)
    except InsufficientStorageError:
        yield Outage(
            "insufficient_storage",
            "The disk is nearly full",
            "Scans are rejected. Free some space, or lower keep_images_days.",
        )
    except OSError as error:
        yield Outage(
            "data_directory_unwritable",
            "The data directory is not writable",
            f"Scans or results cannot be stored: {error.strerror}. Check that the volume of "
            "data_dir is mounted read-write, and that the service's user owns all of it.",
        )


def _write_probe_file(directory: Path) -> None:
    # The file has no name, so that neither a backup nor the retention sweep sees it.
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"probe")
        os.fsync(file.fileno())  # a network file system reports a write error only here
