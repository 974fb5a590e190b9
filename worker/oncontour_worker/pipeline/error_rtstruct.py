"""The structure set that tells the planning system that a job was refused or failed."""

from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import IMAGE_CLASSES, read_header, translate_parse_errors
from oncontour_core.imaging.dicom.identity import read_common_identity
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.structures import roi
from oncontour_core.imaging.structures.provenance import SourceSeries
from oncontour_core.imaging.structures.rtstruct_writer import (
    ImageReference,
    StructureSetReferences,
    encode_error_rtstruct,
)
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.supersession import load_lineage
from oncontour_core.limits import Limits
from oncontour_core.report import Report, Status


def encode_job_error_rtstruct(store: Store, job: JobRow, report: Report) -> bytes | None:
    """Return the structure set for a refused or failed `job`.

    Return None unless every image agrees on patient, study, series and frame of reference.
    """
    if job.rejection_code == "patient_mismatch":
        return None
    name = roi.REFUSED_ROI_NAME if report.status == Status.REFUSED else roi.FAILED_ROI_NAME
    revision = load_lineage(store, job).get_revision(has_contour=False)
    try:
        references = _read_references(store.get_scan_directory(job.id), store.settings.limits)
        return encode_error_rtstruct(references, name, report.message or "", revision=revision)
    except UnusableInput:
        return None


def _read_references(path: Path, limits: Limits) -> StructureSetReferences:
    with open_sources(path, limits) as sources, translate_parse_errors("The series"):
        files = [
            file
            for source in sources
            if (file := read_header(source)) and file.sop_class in IMAGE_CLASSES
        ]
        (_,) = {str(file.header.SeriesInstanceUID) for file in files}  # raises unless they agree
        images = {
            ImageReference(file.sop_class, str(file.header.SOPInstanceUID)): None for file in files
        }
        return StructureSetReferences(
            read_common_identity([file.header for file in files]),
            SourceSeries.from_header(files[0].header),
            list(images),
        )
