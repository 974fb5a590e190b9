"""Regions as an RT Structure Set (PS3.3 A.19), in Implicit VR Little Endian."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from oncontour_core.imaging.contours import trace_outlines
from oncontour_core.imaging.dicom.encoding import (
    MANUFACTURER,
    encode_item,
    encode_result_file,
    encode_text,
    make_dataset,
    set_encoded_sequence,
)
from oncontour_core.imaging.dicom.frames import Frame
from oncontour_core.imaging.dicom.identity import PatientStudyAttributes
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.structures.provenance import (
    FIRST_REVISION,
    Revision,
    SourceSeries,
    to_ascii,
)
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.report import ModelIdentity
from oncontour_core.version import VERSION

COLOURS = ((255, 60, 60), (255, 200, 0), (0, 220, 255), (120, 255, 80), (255, 100, 255))

_DETACHED_STUDY_MANAGEMENT = "1.2.840.10008.3.1.2.3.1"  # retired, and what IHE-RO asks for here
_MAX_NAME_LENGTH = 16
_MAX_SHORT_TEXT_LENGTH = 1024


@dataclass(frozen=True)
class ImageReference:
    """An image that a structure set references. Only a multi-frame image has `frame_number`."""

    sop_class_uid: str
    sop_instance_uid: str
    frame_number: int | None = None


@dataclass(frozen=True)
class StructureSetReferences:
    """The patient, series and images of a structure set. A refused series has these too."""

    identity: PatientStudyAttributes
    source: SourceSeries
    images: list[ImageReference]


def encode_rtstruct(
    series: Series,
    rois: list[Roi],
    model: ModelIdentity,
    *,
    description: str = "",
    revision: Revision = FIRST_REVISION,
) -> bytes:
    """Return the DICOM file of `rois` on `series`. Raise `ValueError` for invalid ROI names."""
    source = SourceSeries.from_series(series)
    references = StructureSetReferences(
        series.identity, source, [_make_image_reference(frame) for frame in series.frames]
    )
    contours = [b"".join(_encode_contours(roi.mask, series)) if roi.mask else b"" for roi in rois]
    return _encode_structure_set(
        references, rois, contours, _build_general_modules(source, model, description, revision)
    )


def encode_error_rtstruct(
    references: StructureSetReferences, name: str, text: str, *, revision: Revision = FIRST_REVISION
) -> bytes:
    """Return a file with one empty ROI, whose `name` and `text` say why there is no contour."""
    modules = _build_general_modules(references.source, None, text, revision)
    return _encode_structure_set(references, [Roi(name, None, text)], [b""], modules)


def _encode_structure_set(
    references: StructureSetReferences,
    rois: list[Roi],
    contours: list[bytes],
    dataset: Dataset,
) -> bytes:
    names = [roi.name for roi in rois]
    if len(set(names)) < len(names) or not all(0 < len(name) <= _MAX_NAME_LENGTH for name in names):
        raise ValueError(
            f"ROI names must be unique and have 1 to {_MAX_NAME_LENGTH} characters: {names}"
        )
    references.identity.check_complete()
    references.identity.write_to(dataset)
    dataset.ReferencedFrameOfReferenceSequence = [_build_frame_of_reference(references)]
    dataset.StructureSetROISequence = [
        make_dataset(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
            ROIName=roi.name,
            ROIDescription=_format_short_text(roi.description),
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        for number, roi in enumerate(rois, start=1)
    ]
    dataset.ROIContourSequence = [
        make_dataset(
            ROIDisplayColor=list(COLOURS[(number - 1) % len(COLOURS)]),
            ReferencedROINumber=number,
        )
        for number in range(1, len(rois) + 1)
    ]
    for roi_contour, items in zip(dataset.ROIContourSequence, contours, strict=True):
        if items:  # it may be absent, but not empty
            set_encoded_sequence(roi_contour, "ContourSequence", items)
    dataset.RTROIObservationsSequence = [
        make_dataset(
            ObservationNumber=number,
            ReferencedROINumber=number,
            RTROIInterpretedType=roi.interpreted_type,
            ROIInterpreter="",
        )
        for number, roi in enumerate(rois, start=1)
    ]
    return encode_result_file(dataset, uid.ImplicitVRLittleEndian)


def _build_general_modules(
    source: SourceSeries, model: ModelIdentity | None, description: str, revision: Revision
) -> Dataset:
    now = datetime.now().astimezone()
    date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    versions = [VERSION]
    sentences = [revision.describe(), source.describe(), description]
    if model:  # last, since Software Versions has it too if the description is truncated
        sentences.append(f"Model {model.name} {model.version}, sha256 {model.sha256}.")
        versions += [model.name, model.version, model.sha256]
    title = source.format_title(revision.number)
    dataset = make_dataset(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        SeriesNumber=900,
        SeriesDate=date,
        SeriesTime=time,
        SeriesDescription=title,
        OperatorsName="",
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=MANUFACTURER,
        SoftwareVersions=versions,
        InstanceNumber=1,
        StructureSetLabel=source.format_label(revision.number),
        StructureSetName=title,
        StructureSetDescription=_format_short_text(" ".join(filter(None, sentences))),
        StructureSetDate=date,
        StructureSetTime=time,
        ApprovalStatus="UNAPPROVED",
    )
    if revision.predecessor:
        dataset.PredecessorStructureSetSequence = [
            make_dataset(
                ReferencedSOPClassUID=uid.RTStructureSetStorage,
                ReferencedSOPInstanceUID=revision.predecessor.sop_instance_uid,
            )
        ]
    return dataset


def _build_frame_of_reference(references: StructureSetReferences) -> Dataset:
    series = make_dataset(SeriesInstanceUID=references.source.series_instance_uid)
    set_encoded_sequence(
        series, "ContourImageSequence", b"".join(map(_encode_image_item, references.images))
    )
    study = make_dataset(
        ReferencedSOPClassUID=_DETACHED_STUDY_MANAGEMENT,
        ReferencedSOPInstanceUID=references.identity.get_uid("StudyInstanceUID"),
        RTReferencedSeriesSequence=[series],
    )
    return make_dataset(
        FrameOfReferenceUID=references.identity.get_uid("FrameOfReferenceUID"),
        RTReferencedStudySequence=[study],
    )


def _encode_contours(mask: Mask, series: Series) -> Iterator[bytes]:
    corners = np.round(series.grid.patient_to_index(mask.grid.origins_mm))
    for pixels, corner in zip(mask.voxels, corners, strict=True):
        frame = series.frames[int(corner[0])]
        for outline in trace_outlines(pixels):
            # By this image's own vectors, whose rounding may differ from its neighbours'.
            points = frame.plane.origin_mm + (outline + corner[1:]) @ frame.plane.steps_yx_mm
            yield encode_item(
                ContourImageSequence=_encode_image_item(_make_image_reference(frame)),
                ContourGeometricType=encode_text("CLOSED_PLANAR"),
                NumberOfContourPoints=encode_text(str(len(points))),
                ContourData=encode_text("\\".join(map(repr, np.round(points, 4).ravel().tolist()))),
            )


def _make_image_reference(frame: Frame) -> ImageReference:
    return ImageReference(frame.file.sop_class, frame.sop_instance_uid, frame.number)


def _encode_image_item(image: ImageReference) -> bytes:
    return encode_item(
        ReferencedSOPClassUID=encode_text(image.sop_class_uid, b"\0"),
        ReferencedSOPInstanceUID=encode_text(image.sop_instance_uid, b"\0"),
        **(
            {"ReferencedFrameNumber": encode_text(str(image.frame_number))}
            if image.frame_number
            else {}
        ),
    )


def _format_short_text(text: str) -> str:
    return to_ascii(text)[:_MAX_SHORT_TEXT_LENGTH]
