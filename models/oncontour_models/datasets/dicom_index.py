"""The series and structure sets in an export of any layout, from one pass over its headers."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import (
    IMAGE_CLASSES,
    DicomFile,
    read_header,
    translate_parse_errors,
)
from oncontour_core.imaging.dicom.frames import get_exclusion_reason, get_optional_float
from oncontour_core.imaging.dicom.sources import SourceFile, open_sources
from oncontour_core.imaging.structures.labels import (
    LABEL_CLASSES,
    StructureSetSummary,
    read_structure_set_summary,
)
from oncontour_models.datasets.entries import CaseInventory, SeriesFiles


@dataclass(eq=False)
class IndexedSeries:
    """The identifiers and files of one image series."""

    uid: str
    patient_id: str
    study_uid: str
    frame_of_reference_uid: str
    modality: str
    description: str
    number: str
    paths: dict[Path, None] = field(default_factory=dict)
    """Files or zips, each once and in order."""

    @property
    def selector_names(self) -> list[str]:
        """What a series selector is matched against."""
        return [self.description, self.common_directory.name, self.uid, self.number]

    @property
    def files(self) -> SeriesFiles:
        return SeriesFiles(tuple(self.paths), self.uid)

    @property
    def common_directory(self) -> Path:
        return Path(os.path.commonpath(list(self.paths)))


@dataclass(frozen=True)
class IndexedLabelFile:
    """An RT Structure Set or a Segmentation: `member` of `path`, which may be a zip."""

    path: Path
    member: str
    summary: StructureSetSummary


@dataclass
class DicomIndex:
    """The series of an export by UID, and its label files."""

    series: dict[str, IndexedSeries] = field(default_factory=dict)
    labels: dict[str, IndexedLabelFile] = field(default_factory=dict)
    """By SOP Instance UID, so that a file that was exported twice counts once."""


def index_dicom(paths: list[Path], root: Path, inventory: CaseInventory) -> DicomIndex:
    """Index the DICOM files and zips in `paths`. No header is kept in memory.

    An unreadable file is added to `inventory.excluded`, by its path relative to `root`.
    """
    index = DicomIndex()
    for path in paths:
        name = path.relative_to(root).as_posix()
        try:
            with open_sources(path) as sources:
                for source in sources:
                    try:
                        _index_file(index, path, source)
                    except UnusableInput as error:  # the zip's later members are still read
                        inventory.excluded.append((name, str(error)))
        except UnusableInput as error:
            inventory.excluded.append((name, str(error)))
    return index


def _index_file(index: DicomIndex, path: Path, source: SourceFile) -> None:
    if (file := read_header(source, require_pixels=False)) is None:
        return
    if file.sop_class in LABEL_CLASSES:
        with translate_parse_errors(source.name):
            summary = read_structure_set_summary(source.read())
        index.labels[summary.sop_instance_uid] = IndexedLabelFile(path, source.name, summary)
    elif file.sop_class in IMAGE_CLASSES and not get_exclusion_reason(file):
        uid = _get_text(file, "SeriesInstanceUID")
        if uid not in index.series:
            index.series[uid] = IndexedSeries(
                uid,
                patient_id=_get_text(file, "PatientID"),
                study_uid=_get_text(file, "StudyInstanceUID"),
                frame_of_reference_uid=_get_text(file, "FrameOfReferenceUID"),
                modality=IMAGE_CLASSES[file.sop_class],
                description=_get_text(file, "SeriesDescription"),
                number=_get_series_number(file),
            )
        index.series[uid].paths[path] = None


def _get_series_number(file: DicomFile) -> str:
    number = get_optional_float([file.header], "SeriesNumber")
    return "" if number is None else str(int(number))


def _get_text(file: DicomFile, keyword: str) -> str:
    with translate_parse_errors(file.source.name):
        return str(file.header.get(keyword) or "").strip()
