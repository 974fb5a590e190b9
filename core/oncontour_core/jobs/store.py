"""The database and the data directory that the gateway, the node and the workers share."""

import shutil
import uuid
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from sqlalchemy import URL, Engine, make_url

from oncontour_core.errors import InsufficientStorageError
from oncontour_core.jobs.data_directory import (
    SQLITE_PATH,
    create_data_directory,
    lock_data_directory,
)
from oncontour_core.jobs.database import open_database
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.limits import GIB


@dataclass(frozen=True)
class Store:
    """The database engine and the paths in `data_dir`. Leaving its context closes the engine."""

    settings: StoreSettings
    engine: Engine
    unerased_paths: set[Path] = field(default_factory=set, compare=False)
    """The paths that this process failed to erase, and will retry."""

    @classmethod
    def open(cls, settings: StoreSettings) -> Self:
        """Create what is missing of `data_dir`, and open and migrate the database."""
        create_data_directory(settings)
        return cls(settings, open_database(get_database_url(settings)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.dispose()

    def acquire_exclusive_lock(self) -> AbstractContextManager[None]:
        """Hold the lock of `lock_data_directory`."""
        return lock_data_directory(self.settings)

    @property
    def uploads_directory(self) -> Path:
        """Files that are being received."""
        return self.settings.data_dir / "uploading"

    @property
    def ignored_objects_directory(self) -> Path:
        """Received objects that no job uses."""
        return self.settings.data_dir / "set-aside"

    @property
    def pending_approvals_directory(self) -> Path:
        """Approved structure sets that came before their result."""
        return self.settings.data_dir / "waiting"

    @property
    def scans_directory(self) -> Path:
        """The parent of all scan directories."""
        return self.settings.data_dir / "scans"

    def get_scan_directory(self, job_id: str) -> Path:
        """Return the directory with the images of a job or an incoming series."""
        return self.scans_directory / job_id

    def get_results_directory(self, job_id: str) -> Path:
        """Return the directory with the job's result files."""
        return self.settings.data_dir / "results" / job_id

    def get_rtstruct_path(self, job_id: str, attempt: int) -> Path:
        """Return one attempt's result path, so that a stale attempt overwrites no later one."""
        return self.get_results_directory(job_id) / f"rtstruct-{attempt}.dcm"

    def get_grid_path(self, job_id: str) -> Path:
        """Return the path of the job's saved grid."""
        return self.get_results_directory(job_id) / "grid.npz"

    def get_approved_rtstruct_path(self, job_id: str) -> Path:
        """Return the path of the job's approved structure set."""
        return self.get_results_directory(job_id) / "approved.dcm"

    def get_training_case_directory(self, job_id: str) -> Path:
        """Return the directory where the job's images and approved GTV are kept for training."""
        return self.settings.data_dir / "approved" / job_id

    def get_job_directories(self, job_id: str) -> list[Path]:
        """Return every directory that may hold files of the job."""
        return [
            self.get_scan_directory(job_id),
            self.get_results_directory(job_id),
            self.get_training_case_directory(job_id),
            self.view_cache_directory / job_id,
        ]

    @property
    def view_cache_directory(self) -> Path:
        """Decoded scans for the viewer, in one directory for each job."""
        return self.settings.data_dir / "views"

    @property
    def free_bytes(self) -> int:
        """The free space on the volume of `data_dir`."""
        return shutil.disk_usage(self.settings.data_dir).free

    def check_free_space(self, size_bytes: int = 0) -> None:
        """Raise `InsufficientStorageError` if `size_bytes` more would breach `min_free_gib`."""
        if self.free_bytes - size_bytes < self.settings.min_free_gib * GIB:
            raise InsufficientStorageError(
                "The service's disk is nearly full. Send the scan again once it has room."
            )


def get_database_url(settings: StoreSettings) -> URL:
    """Return `database_url`, or else the URL of the SQLite file in `data_dir`."""
    if settings.database_url:
        return make_url(settings.database_url.get_secret_value())
    return URL.create("sqlite", database=str(settings.data_dir / SQLITE_PATH))


def generate_id() -> str:
    """Return a random ID of 32 hexadecimal digits."""
    return uuid.uuid4().hex
