"""The files in a directory or a zip, within the limits. Nothing is extracted under its own name."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NoReturn

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.dicom import zips
from oncontour_core.limits import DEFAULT_LIMITS, Limits, format_bytes

_MAX_DIRECTORY_BYTES = 32 * 2**20


@dataclass(frozen=True)
class SourceFile:
    """A file on disk or in a zip. `open` streams it, and `read` returns all of it."""

    name: str
    """Relative to the input path, for messages."""
    open: Callable[[], IO[bytes]]
    read: Callable[[], bytes]
    size: int = 0
    """The bytes that `read` allocates; 0 if the content is already in memory."""

    def read_at_most(self, limit: int) -> bytes:
        """Return the content. Raises `InputTooLargeError` if `size` exceeds `limit` bytes."""
        if self.size > limit:
            raise InputTooLargeError(
                f"{self.name} has {format_bytes(self.size)}, and such a file may have "
                f"{format_bytes(limit)}. Export it again, with less in it.",
                code="file_too_large",
            )
        return self.read()


@contextmanager
def open_sources(
    paths: Path | tuple[Path, ...], limits: Limits = DEFAULT_LIMITS
) -> Iterator[list[SourceFile]]:
    """Yield every file under `paths`, each a directory, a zip or a single file.

    Zip members are readable only within the block. Raises `UnusableInput` for an unreadable path or
    a damaged zip, and `InputTooLargeError` if `limits` are exceeded.
    """
    with ExitStack() as stack:
        collector = _SourceCollector(limits, stack)
        try:
            for path in paths if isinstance(paths, tuple) else [paths]:
                if path.is_dir():
                    collector.add_directory(path)
                else:
                    collector.add_file(path, path.name)
        except OSError as error:
            if error.filename is None:  # a system failure, such as a full disk
                raise
            raise UnusableInput(
                f"{error.filename} cannot be read: {error.strerror}.", code="file_unreadable"
            ) from error
        yield collector.files


class _SourceCollector:
    def __init__(self, limits: Limits, stack: ExitStack) -> None:
        self.files: list[SourceFile] = []
        self._limits = limits
        self._stack = stack
        self._file_count = 0
        self._total_bytes = 0
        self._directory_bytes_left = _MAX_DIRECTORY_BYTES

    def add_directory(self, directory: Path) -> None:
        for parent, subdirectories, names in os.walk(directory, onerror=_raise_error):
            subdirectories.sort()
            for path in (Path(parent, name) for name in sorted(names)):
                if path.is_file():
                    self.add_file(path, path.relative_to(directory).as_posix())

    def add_file(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            is_zip = file.read(4) in zips.SIGNATURES
        if is_zip and _may_be_export_zip(name):
            self._count_file(0)
            self._add_zip(io.FileIO(path), name, prefix="", depth=1)
        else:
            self._count_file(size := path.stat().st_size)
            self.files.append(SourceFile(name, lambda: path.open("rb"), path.read_bytes, size))

    def _add_zip(self, raw: Any, name: str, *, prefix: str, depth: int) -> None:
        if depth > self._limits.nesting:
            raise InputTooLargeError(
                f"Zips are nested more than {self._limits.nesting} deep. Send the innermost one.",
                code="zip_too_deep",
            )
        file = self._stack.enter_context(zips.ZipReader(raw))
        file.remaining_bytes = self._directory_bytes_left
        with zips.translate_zip_errors(name):
            archive = self._stack.enter_context(zipfile.ZipFile(file))
        self._directory_bytes_left, file.remaining_bytes = file.remaining_bytes, None
        zips.check_directory(archive, file, name)
        members = [
            m for m in archive.infolist() if m.file_size or not m.filename.endswith(("/", "\\"))
        ]
        for member in members:
            self._count_file(member.file_size)
        for member in members:
            zips.check_readable(member, name)
            member_name = prefix + member.filename.replace(
                "\\", "/"
            )  # as some Windows tools write it
            if member_name.lower().endswith(".zip") and _may_be_export_zip(member_name):
                unpacked = self._unpack(archive, member, name)
                self._add_zip(unpacked, member_name, prefix=f"{member_name}/", depth=depth + 1)
            else:
                open_member = partial(zips.open_member, archive, member)
                read_member = partial(zips.read_member, archive, member)
                self.files.append(
                    SourceFile(member_name, open_member, read_member, member.file_size)
                )

    def _unpack(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str) -> BinaryIO:
        unpacked = self._stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        with zips.translate_zip_errors(name), zips.open_member(archive, member) as packed:
            shutil.copyfileobj(packed, unpacked)
        return unpacked

    def _count_file(self, size: int) -> None:
        self._file_count += 1
        self._total_bytes += size
        limits = self._limits
        if self._file_count > limits.files:
            code, problem = "too_many_files", f"has more than {limits.files:,} files"
        elif size > limits.file_bytes:
            code = "file_too_large"
            problem = f"has a file of more than {format_bytes(limits.file_bytes)}"
        elif self._total_bytes > limits.unpacked_bytes:
            code = "unpacked_too_large"
            problem = f"unpacks to more than {format_bytes(limits.unpacked_bytes)}"
        else:
            return
        raise InputTooLargeError(
            f"The input {problem}, which is the limit. Send only the one series.", code=code
        )


def _may_be_export_zip(name: str) -> bool:
    """Exclude zips that are Office documents, Java viewers or macOS AppleDouble files."""
    base = name.rpartition("/")[2].lower()
    return not base.startswith("._") and not base.endswith((".docx", ".xlsx", ".pptx", ".jar"))


def _raise_error(error: OSError) -> NoReturn:
    raise error
