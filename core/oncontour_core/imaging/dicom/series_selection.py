"""Selection of the scan among the series of an export."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
from pydicom import uid

from oncontour_core.errors import ModalityMismatchError, UnusableInput
from oncontour_core.imaging.dicom.files import (
    IMAGE_CLASSES,
    MULTI_FRAME_CLASSES,
    DicomFile,
    read_header,
    read_media_storage_class,
    translate_parse_errors,
)
from oncontour_core.imaging.dicom.frames import (
    Frame,
    get_exclusion_reason,
    get_optional_float,
    is_original,
    read_frames,
)
from oncontour_core.imaging.dicom.identity import get_raw_value, read_common_identity
from oncontour_core.imaging.dicom.parser import get_required_uid, get_tag
from oncontour_core.imaging.dicom.slice_sorting import (
    POSITION_TOLERANCE_MM,
    compute_depths_mm,
    find_largest_stack,
)
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_core.imaging.structures.roi import normalise_roi_name

_MAX_LISTED = 30
_MAX_UNPLACED_ORIGINALS = 3


class MultiplePatientsError(UnusableInput):
    """The input holds scans of several patients. The message numbers them, and names none."""

    code = "multiple_patients"
    patients: tuple[tuple[str, str], ...] = ()
    """Each Patient ID and name, in the message's order. Never for a log."""


@dataclass(frozen=True)
class SeriesPattern:
    """A model's selector for one input. Training and serving match it alike."""

    text: str

    def matches(self, names: Collection[str]) -> bool:
        """Whether any of a series' `names` fits, with wildcards, ignoring case and separators."""
        pattern = normalise_roi_name(self.text)
        return any(fnmatchcase(normalise_roi_name(name), pattern) for name in names)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class SeriesCandidate:
    """The CT or MR images under one Series Instance UID, not yet checked."""

    series_instance_uid: str
    files: list[DicomFile]

    @property
    def modality(self) -> str:
        """CT or MR, by the first file's SOP class."""
        return IMAGE_CLASSES[self.files[0].sop_class]

    @property
    def number(self) -> str:
        """The Series Number as text, or "" if absent."""
        number = get_optional_float([self.files[0].header], "SeriesNumber")
        return "" if number is None else str(int(number))

    @property
    def description(self) -> str:
        """The Series Description, or "" if absent."""
        with translate_parse_errors(self.files[0].source.name):
            return str(self.files[0].header.get("SeriesDescription") or "")

    @cached_property
    def frames(self) -> list[Frame]:
        """The frames of all files. Raises `UnusableInput` if one is damaged."""
        return [frame for file in self.files for frame in read_frames(file)]

    @property
    def may_be_volume(self) -> bool:
        """Whether it has several parallel slices, or is too damaged to rule that out."""
        try:
            return bool(
                np.ptp(compute_depths_mm(find_largest_stack(self.frames))) >= POSITION_TOLERANCE_MM
            )
        except UnusableInput:
            return not self._is_evidently_no_volume()

    def _is_evidently_no_volume(self) -> bool:
        """Judge a series whose frames cannot be read by its frame count and its positions."""
        headers = [file.header for file in self.files]
        if any(file.sop_class in MULTI_FRAME_CLASSES for file in self.files):
            return len(headers) == 1 and get_optional_float(headers, "NumberOfFrames") == 1
        positions = {get_raw_value(header, get_tag("ImagePositionPatient")) for header in headers}
        if positions != {b""}:
            return len(positions) == 1
        with translate_parse_errors(self.files[0].source.name):
            return len(headers) <= _MAX_UNPLACED_ORIGINALS or not any(map(is_original, self.files))

    @property
    def patient(self) -> tuple[str, str]:
        """The Patient ID and the name, from the first file."""
        identity = read_common_identity([self.files[0].header])
        with translate_parse_errors(self.files[0].source.name):
            patient_id, name = map(identity.get_text, ("PatientID", "PatientName"))
        return patient_id.strip(), name.strip(" ^=")

    def __str__(self) -> str:
        name = " ".join(filter(None, [self.number, self.description and f'"{self.description}"']))
        return (
            f"{self.modality} series {name or 'without a number'} "
            f"({len(self.files)} files, UID {self.series_instance_uid})"
        )


@dataclass(frozen=True)
class IgnoredFiles:
    """The number of files of each kind outside the series, and the structure sets among them."""

    counts: Counter[str]
    structure_sets: list[SourceFile]


def select_series(
    sources: list[SourceFile],
    *,
    modalities: Collection[str],
    series_selector: str | SeriesPattern | None,
) -> tuple[SeriesCandidate, IgnoredFiles]:
    """Return the one series of `modalities` that is a volume, and the other files.

    `series_selector` is a Series Instance UID, a series number or a series description. Raises
    `UnusableInput` with the code `no_images`, `series_not_found`, `modality_mismatch`,
    `not_a_volume`, `multiple_patients` or `ambiguous_series`.
    """
    candidates, ignored = _classify_files(sources)
    ignored_counts = ignored.counts
    if not candidates:
        summary = ", ".join(f"{kind} ({count})" for kind, count in ignored_counts.most_common(8))
        raise UnusableInput(
            f"The input holds no CT or MR slices. Found: {summary or 'no files'}. "
            f"Send the planning scan's DICOM images ({' or '.join(modalities)}), or a zip of them.",
            code="no_images",
        )
    eligible = _filter_eligible(
        _filter_by_selector(candidates, series_selector) if series_selector else candidates,
        modalities,
    )
    if len(eligible) > 1:
        _check_one_patient(eligible)
        raise UnusableInput(
            f"{len(eligible)} series could be contoured: {_format_candidates(eligible)}. Choose "
            "one by its UID, number or description with --series or ?series=, or send only that "
            "one.",
            code="ambiguous_series",
        )
    for other in candidates:
        if other is not eligible[0]:
            ignored_counts[f"another {other.modality} series"] += len(other.files)
    return eligible[0], ignored


def _classify_files(sources: list[SourceFile]) -> tuple[list[SeriesCandidate], IgnoredFiles]:
    ignored_counts: Counter[str] = Counter()
    series, structure_sets = defaultdict(list), []
    for source in sources:
        try:
            file = read_header(source, require_pixels=False)
        except UnusableInput:
            if not _is_irrelevant(read_media_storage_class(source)):
                raise
            ignored_counts["damaged DICOM that is no slice"] += 1
            continue
        if file is None:
            ignored_counts["not DICOM"] += 1
        elif file.sop_class not in IMAGE_CLASSES:
            is_known_class = file.sop_class.name != file.sop_class
            ignored_counts[
                file.sop_class.name.removesuffix(" Storage") if is_known_class else "other DICOM"
            ] += 1
            if file.sop_class == uid.RTStructureSetStorage:
                structure_sets.append(source)
        elif kind := get_exclusion_reason(file):
            ignored_counts[kind] += 1
        else:
            with translate_parse_errors(source.name):
                series[get_required_uid(file.header, "SeriesInstanceUID")].append(file)
    candidates = [SeriesCandidate(*item) for item in series.items()]
    return candidates, IgnoredFiles(ignored_counts, structure_sets)


def _is_irrelevant(sop_class: uid.UID | None) -> bool:
    """Return whether objects of this standard class can hold neither a slice nor a hint."""
    is_standard = sop_class is not None and sop_class.type == "SOP Class"
    return is_standard and sop_class not in (*IMAGE_CLASSES, uid.RTStructureSetStorage)


def _check_one_patient(candidates: list[SeriesCandidate]) -> None:
    by_patient = defaultdict(list)
    for candidate in candidates:
        by_patient[candidate.patient].append(candidate)
    if len(by_patient) == 1:
        return
    patients = list(by_patient)[:_MAX_LISTED]
    listed = " ".join(
        f"Patient {number} (for example {by_patient[patient][0].files[0].source.name}): "
        f"{_format_candidates(by_patient[patient])}."
        for number, patient in enumerate(patients, start=1)
    )
    error = MultiplePatientsError(
        f"The input holds scans of {len(by_patient)} patients. {listed} Send one patient's scan, "
        "or choose its UID with --series or ?series=."
    )
    error.patients = tuple(patients)
    raise error


def _filter_by_selector(
    candidates: list[SeriesCandidate], series_selector: str | SeriesPattern
) -> list[SeriesCandidate]:
    def is_match(*names: str) -> bool:
        if isinstance(series_selector, SeriesPattern):
            return series_selector.matches(names)
        return series_selector.strip() in names

    matches = [
        candidate
        for candidate in candidates
        if is_match(candidate.series_instance_uid, candidate.number, candidate.description)
    ]
    if not matches:
        raise UnusableInput(
            f"No series matches {str(series_selector)!r}. There is: "
            f"{_format_candidates(candidates)}.",
            code="series_not_found",
        )
    return matches


def _filter_eligible(
    candidates: list[SeriesCandidate], modalities: Collection[str]
) -> list[SeriesCandidate]:
    supported = [candidate for candidate in candidates if candidate.modality in modalities]
    if not supported:
        raise ModalityMismatchError(candidates[0].modality, " or ".join(modalities))
    volumes = [candidate for candidate in supported if candidate.may_be_volume]
    if not volumes:
        for candidate in supported:
            read_frames(candidate.files[0])  # damage is the more useful cause
        raise UnusableInput(
            "No series is a volume: none has parallel slices at more than one position. "
            f"There is: {_format_candidates(supported)}. Send the complete planning scan.",
            code="not_a_volume",
        )
    return volumes


def _format_candidates(candidates: list[SeriesCandidate]) -> str:
    parts = [str(candidate) for candidate in candidates[:_MAX_LISTED]]
    if (omitted_count := len(candidates) - _MAX_LISTED) > 0:
        parts.append(f"{omitted_count} more")
    return "; ".join(parts)
