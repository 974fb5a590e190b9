"""Atomic writes of files and directories: after a crash, either all of one exists or none."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from oncontour_core.errors import UnusableInput


@contextmanager
def replace_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that is synced and replaces `path` when the block ends without error."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
        sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file at `path` with `content`."""
    with replace_atomically(path) as file:
        file.write(content)


def copy_atomically(source: Path, target: Path) -> None:
    """Replace the file at `target` with a copy of `source`."""
    with source.open("rb") as source_file, replace_atomically(target) as target_file:
        shutil.copyfileobj(source_file, target_file)


def check_directory_unused(directory: Path) -> None:
    """Raise `UnusableInput` (`output_exists`) unless `directory` is absent or empty."""
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UnusableInput(
            f"{directory} exists. Choose another name, or remove it.", code="output_exists"
        )


@contextmanager
def create_directory_atomically(path: Path, *, staging_name: str | None = None) -> Iterator[Path]:
    """Yield a directory beside `path` that becomes `path` when the block ends without error.

    Its name is `staging_name`, or else a hidden one. Raises `UnusableInput` if `path` is in use.
    """
    check_directory_unused(path)
    staging_directory = path.absolute().with_name(staging_name or f".{uuid.uuid4().hex}.partial")
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
        if path.exists():
            path.rmdir()
        staging_directory.rename(path)
        sync_directory(staging_directory.parent)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to disk. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
