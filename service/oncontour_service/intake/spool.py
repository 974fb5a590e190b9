"""Writing a file as it arrives, within a size limit and the free disk space."""

import os
from contextlib import suppress
from pathlib import Path

from oncontour_core.errors import InputTooLargeError
from oncontour_core.jobs.store import Store
from oncontour_core.limits import format_bytes

_FLUSH_INTERVAL_BYTES = 8 * 2**20


class Spool:
    """A new file at `path`. Raises `InsufficientStorageError` if the disk is nearly full."""

    def __init__(self, store: Store, path: Path, *, limit_bytes: int) -> None:
        store.check_free_space()
        self.path = path
        self.size = 0
        self._store = store
        self._limit_bytes = limit_bytes
        self._flushed_bytes = 0
        self._file = path.open("xb")

    def write(self, chunk: bytes | memoryview) -> None:
        """Append `chunk`. Raises `InputTooLargeError` or `InsufficientStorageError`."""
        self.size += len(chunk)
        if self.size > self._limit_bytes:
            raise InputTooLargeError(
                f"The file is larger than {format_bytes(self._limit_bytes)}, which is the limit.",
                code="file_too_large",
            )
        self._file.write(chunk)
        if self.size > self._flushed_bytes + _FLUSH_INTERVAL_BYTES:
            self._store.check_free_space()
            self.flush()

    def flush(self) -> None:
        """Flush the buffer, and start writeback with `POSIX_FADV_DONTNEED` to shorten `sync`."""
        self._file.flush()
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), self._flushed_bytes, 0, os.POSIX_FADV_DONTNEED)
        self._flushed_bytes = self.size

    def sync(self) -> None:
        """Write the file to disk, and close it."""
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def discard(self) -> None:
        """Close the file, and delete it unless it has been moved."""
        with suppress(OSError):  # what is still buffered may not fit on the disk
            self._file.close()
        self.path.unlink(missing_ok=True)
