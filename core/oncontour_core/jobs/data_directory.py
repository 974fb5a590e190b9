"""Creating and locking `data_dir`, and file operations inside it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from oncontour_core.errors import ConfigurationError
from oncontour_core.files import copy_atomically, sync_directory
from oncontour_core.jobs.settings import StoreSettings

UPLOAD_FILE = "upload"
"""The file name of an uploaded scan in its scan directory."""

SQLITE_PATH = Path("database", "jobs.db")
PERSISTENT_DIRECTORIES = ("scans", "results", "set-aside", "approved", "waiting")
"""The subdirectories of `data_dir` whose files cannot be regenerated."""


def create_data_directory(settings: StoreSettings) -> None:
    """Create `data_dir` and its subdirectories with mode 0700, or raise `ConfigurationError`."""
    try:
        settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in (*PERSISTENT_DIRECTORIES, "uploading", "views", SQLITE_PATH.parent):
            (settings.data_dir / name).mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigurationError(
            f"data_dir cannot be used: {error}", code="data_dir_unusable"
        ) from error


@contextmanager
def lock_data_directory(settings: StoreSettings) -> Iterator[None]:
    """Hold `data_dir/gateway.lock`. Raise `ConfigurationError` if another process holds it."""
    create_data_directory(settings)
    lock = FileLock(settings.data_dir / "gateway.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise ConfigurationError(
            "data_dir: another `oncontour serve` is using it.", code="data_dir_locked"
        ) from error
    try:
        yield
    finally:
        lock.release()


def create_directory(path: Path) -> Path:
    """Create the directory `path` if it is missing, sync its parent, and return `path`."""
    if not path.is_dir():
        path.mkdir(exist_ok=True)
        sync_directory(path.parent)
    return path


def link_or_copy_file(source: Path, target: Path) -> None:
    """Create `target` as a hard link to `source`, or else as a copy."""
    try:
        os.link(source, target)
    except OSError:  # some shared volumes have no hard links
        copy_atomically(source, target)


def erase_path(path: Path) -> None:
    """Remove a directory, file or link, if it exists.

    Raises the first `OSError`, after removing every entry that can be removed.
    """
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    errors: list[BaseException] = []
    shutil.rmtree(path, onexc=lambda _function, _path, error: errors.append(error))
    if errors and path.exists():
        raise errors[0]
