"""The directory in which a backup is built, and the removal of those that were abandoned."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from oncontour_core.files import create_directory_atomically
from oncontour_core.jobs.data_directory import SQLITE_PATH, erase_path

STAGING_SUFFIX = ".partial"

_PREFIX = "oncontour-backup-"
_LOCK_SUFFIX = ".lock"
_OWN_NAME = re.compile(rf"{_PREFIX}[0-9a-f]{{32}}\.(partial|lock)")
_HIDDEN_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")  # as 0.3.0 named it


@contextmanager
def stage_backup(backup_directory: Path) -> Iterator[Path]:
    """Yield a private directory that becomes `backup_directory` if the block ends without error."""
    path = backup_directory.absolute().with_name(_PREFIX + uuid.uuid4().hex + STAGING_SUFFIX)
    with (
        _hold_lock(path),
        create_directory_atomically(backup_directory, staging_name=path.name) as directory,
    ):
        directory.chmod(0o700)
        yield directory


def erase_abandoned_backups(parent: Path) -> None:
    """Erase the staging directories in `parent` whose process has ended."""
    for path in list(parent.glob("*")):
        # Another user's cannot be erased, and must not stop this backup.
        with suppress(Timeout, PermissionError):
            if _OWN_NAME.fullmatch(path.name):
                with _hold_lock(path):
                    erase_path(path.with_suffix(STAGING_SUFFIX))
            elif _HIDDEN_NAME.fullmatch(path.name) and (path / SQLITE_PATH).is_file():
                erase_path(path)


@contextmanager
def _hold_lock(staging_directory: Path) -> Iterator[None]:
    path = staging_directory.with_suffix(_LOCK_SUFFIX)
    with FileLock(path, blocking=False):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
