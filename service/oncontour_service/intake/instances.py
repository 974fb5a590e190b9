"""Identifying a received object, and naming its file."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_128, xxh3_128_hexdigest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import IMAGE_CLASSES, read_header, translate_parse_errors
from oncontour_core.imaging.dicom.frames import get_exclusion_reason
from oncontour_core.imaging.dicom.parser import is_usable_uid
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_service.intake.series_keys import SeriesOwner
from oncontour_service.settings import Route

DESCRIPTION_MISMATCH_REASON = "the route's series_description does not match"

MISSING_MARKER_SUFFIX = ".owed"  # an empty file beside the slices, which survives a restart

_MAX_DESCRIPTION_LENGTH = 256


@dataclass(frozen=True)
class Instance:
    """The identity of a received object."""

    sop_class_uid: str
    sop_instance_uid: str
    study_instance_uid: str
    series_instance_uid: str
    exclusion_reason: str | None
    """None only for a slice that the route accepts, so a returned result starts no job."""
    file_name: str
    """A hash of the UID, a dash, and a hash of the data set. No text of the sender's is in it."""
    owner: SeriesOwner


def identify_instance(open_file: Callable[[], Any], route: Route) -> Instance:
    """Parse and hash the object that `open_file` opens. Raises `UnusableInput` if it is invalid."""
    name = "The object"
    file = read_header(SourceFile(name, open_file, bytes), require_pixels=False)
    if file is None:
        raise UnusableInput(f"{name} is not DICOM.", code="not_dicom")
    with translate_parse_errors(name):
        owner = SeriesOwner.from_header(file.header)
        sop_uid, study_uid, series_uid, description = (
            str(file.header.get(keyword) or "")
            for keyword in (
                "SOPInstanceUID",
                "StudyInstanceUID",
                "SeriesInstanceUID",
                "SeriesDescription",
            )
        )
    if file.sop_class not in IMAGE_CLASSES:
        exclusion_reason: str | None = "no CT or MR image"
    elif not route.accepts_description(description[:_MAX_DESCRIPTION_LENGTH]):
        exclusion_reason = DESCRIPTION_MISMATCH_REASON
    else:
        exclusion_reason = get_exclusion_reason(file)
    if not exclusion_reason:
        with translate_parse_errors(name):
            file.check_has_pixels()
    if not exclusion_reason and not (is_usable_uid(sop_uid) and is_usable_uid(series_uid)):
        raise UnusableInput(
            "The image has no usable SOP Instance UID or Series Instance UID.", code="missing_uid"
        )
    uid_hash = xxh3_128_hexdigest(sop_uid.encode())
    with open_file() as content:
        content.seek(file.body_start)
        content_hash = hashlib.file_digest(content, xxh3_128).hexdigest()
    series_uid = series_uid if is_usable_uid(series_uid) else ""
    return Instance(
        file.sop_class,
        sop_uid,
        study_uid,
        series_uid,
        exclusion_reason,
        f"{uid_hash}-{content_hash}.dcm",
        owner,
    )


def list_image_paths(directory: Path) -> list[Path]:
    """Return the received images in `directory`, sorted, without hidden files."""
    return sorted(directory.glob("[!.]*.dcm"))


def list_missing_uid_hashes(directory: Path) -> set[str]:
    """Return the UID hashes of the slices that were rejected and have not been sent again."""
    return {path.stem for path in directory.glob(f"[!.]*{MISSING_MARKER_SUFFIX}")}


def get_uid_hash(file_name: str) -> str:
    """Return the hash of the SOP Instance UID in an `Instance.file_name`."""
    return file_name.partition("-")[0]
