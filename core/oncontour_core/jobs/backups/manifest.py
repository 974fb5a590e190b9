"""`backup.json`: the SHA-256 of every file of a backup, its database included."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.jobs.data_directory import PERSISTENT_DIRECTORIES, SQLITE_PATH
from oncontour_core.version import VERSION

MANIFEST_FILE = "backup.json"
MODELS_DIRECTORY = "models"

Checksums = dict[str, str]
"""SHA-256 by POSIX path, relative to the backup."""

_FORMAT = 1
_MAX_PROBLEMS_SHOWN = 3


def write_manifest(backup_directory: Path, checksums: Checksums) -> None:
    """Write the manifest, with a checksum of its own list."""
    content = {
        "format": _FORMAT,
        "release": VERSION,
        "files_sha256": _hash_list(checksums),
        "files": checksums,
    }
    write_atomically(backup_directory / MANIFEST_FILE, json.dumps(content, indent=0).encode())


def verify_manifest(backup_directory: Path) -> Checksums:
    """Read every listed file, and return the list. Raise `UnusableInput` if one differs."""
    checksums, problems = _read_manifest(backup_directory), []
    for name, expected in checksums.items():
        if not (backup_directory / name).is_file():
            problems.append(f"{name} is missing")
        elif hash_file(backup_directory / name) != expected:
            problems.append(f"{name} has changed")
    check_no_problems(problems)
    return checksums


def check_no_problems(problems: Sequence[str]) -> None:
    """Raise `UnusableInput` if a backup has any `problems`."""
    if problems:
        raise UnusableInput(
            f"The backup is incomplete or damaged: {format_problems(problems)}. "
            "Copy it again, or use another backup.",
            code="backup_damaged",
        )


def format_problems(problems: Sequence[str]) -> str:
    """Join the first few `problems`, and count the others."""
    further_count = len(problems) - _MAX_PROBLEMS_SHOWN
    shown = "; ".join(problems[:_MAX_PROBLEMS_SHOWN])
    return f"{shown}; and {further_count:,} more" if further_count > 0 else shown


def hash_file(path: Path) -> str:
    """Return the file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files(directory: Path) -> Iterator[Path]:
    """Yield the regular files under `directory`, following links and skipping hidden names."""
    try:
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return
    for path in paths:
        if path.is_file():
            yield path
        else:
            yield from list_files(path)


def _read_manifest(backup_directory: Path) -> Checksums:
    try:
        content = json.loads((backup_directory / MANIFEST_FILE).read_bytes())
        if content["format"] > _FORMAT:
            raise UnusableInput(
                "The backup is from a later release. Upgrade oncontour.", code="backup_too_new"
            )
        checksums: Checksums = content["files"]
        is_valid = (
            content["files_sha256"] == _hash_list(checksums)
            and SQLITE_PATH.as_posix() in checksums
            and all(map(_is_backup_path, checksums.keys()))
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        is_valid = False
    if not is_valid:
        check_no_problems([f"{MANIFEST_FILE} has changed"])
    return checksums


def _hash_list(checksums: Checksums) -> str:
    return hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()


def _is_backup_path(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return name == SQLITE_PATH.as_posix() or (
        len(parts) > 1
        and parts[0] in (*PERSISTENT_DIRECTORIES, MODELS_DIRECTORY)
        and ".." not in parts
    )
