"""Received objects that no job uses: `set-aside/DAY/PATIENT_KEY_NAME`, with the day in UTC."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import read_header, translate_parse_errors
from oncontour_core.imaging.dicom.identity import read_common_identity
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.retention_clock import DAY_SECONDS
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.store import Store

_KEY_LENGTH = 32
_KEY_PREFIX = re.compile(rf"([0-9a-f]{{{_KEY_LENGTH}}})_")


def compute_patient_key(patient_id: str, patient_name: str) -> str:
    """Return a hash of `patient_id`, or of `patient_name` if the ID is empty, for file names."""
    text = f"id {patient_id}" if patient_id else f"name {patient_name.rstrip(' ^')}"
    return hashlib.sha256(text.encode()).hexdigest()[:_KEY_LENGTH]


def prepare_path(store: Store, source: Path, file_name: str) -> Path:
    """Create today's directory, and return the path in it for the DICOM file `source`."""
    day = datetime.fromtimestamp(time.time(), UTC).date().isoformat()
    key = _read_patient_key(source)
    return create_directory(store.ignored_objects_directory / day) / (
        f"{key}_{file_name}" if key else file_name
    )


def find_patient_files(directory: Path, patient_key: str) -> list[Path]:
    """Return the patient's DICOM files under `directory`. A name without a key costs a read."""
    paths = []
    for path in directory.rglob("*.dcm"):
        prefix = _KEY_PREFIX.match(path.name)
        if (prefix[1] if prefix else _read_patient_key(path)) == patient_key:
            paths.append(path)
    return paths


def find_days_outside(store: Store, start: float, end: float) -> Iterator[Path]:
    """Yield the directories of the days that lie wholly outside the timestamps `start` to `end`."""
    for path in store.ignored_objects_directory.iterdir():
        try:
            day = date.fromisoformat(path.name)
        except ValueError:
            continue
        midnight = datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()
        if midnight + DAY_SECONDS <= start or midnight > end:
            yield path


def _read_patient_key(path: Path) -> str | None:
    """Return None if `path` is missing or is not a readable DICOM file."""
    with suppress(UnusableInput), translate_parse_errors("The object"):
        if file := read_header(SourceFile("The object", lambda: path.open("rb"), path.read_bytes)):
            summary = SeriesSummary.from_identity(read_common_identity([file.header]), "")
            return compute_patient_key(summary.patient_id, summary.patient_name)
    return None
