"""An RT Structure Set or a Segmentation, read as the labels of a series."""

import io
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.encoding import MANUFACTURER
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_core.imaging.dicom.frames import get_optional_float
from oncontour_core.imaging.dicom.parser import get_required_uid, read_object, read_sequence_items
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_core.imaging.structures.reading import (
    STRUCTURE_SET_NAME,
    RoiContours,
    decode_contours,
    decode_hint,
    get_optional_text,
    get_text,
    list_referenced_series,
    list_roi_items,
    rasterise_rois,
)
from oncontour_core.imaging.structures.roi import is_generated_roi_name, union
from oncontour_core.imaging.structures.seg_reader import read_segments

LABEL_CLASSES = (uid.RTStructureSetStorage, uid.SegmentationStorage, "1.2.840.10008.5.1.4.1.1.66.7")


@dataclass(frozen=True)
class StructureSetSummary:
    """The attributes that match a file to a scan and identify its GTV, without contours."""

    sop_instance_uid: str
    patient_id: str
    names: tuple[str, ...]
    series_instance_uids: frozenset[str]
    frame_of_reference_uids: frozenset[str]
    approval: str
    is_generated: bool
    is_structure_set: bool
    gtv_typed_names: frozenset[str] = frozenset()
    """The names of the ROIs whose RT ROI Interpreted Type is GTV."""

    @property
    def reviewed_names(self) -> tuple[str, ...]:
        """The ROI names, without oncontour's own unless the file is approved."""
        if self.approval == "APPROVED":
            return self.names
        if self.is_generated or self.approval == "REJECTED":
            return ()
        return tuple(name for name in self.names if not is_generated_roi_name(name))


@dataclass(frozen=True, eq=False, repr=False)
class StructureSet:
    """An RT Structure Set or a Segmentation, parsed once. Contours are decoded on demand.

    Every method raises `UnusableInput` if the part of the file that it reads is damaged.
    """

    content: bytes
    _dataset: Dataset

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parse the bytes of a DICOM file."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            return cls(content, read_object(content, STRUCTURE_SET_NAME))

    @cached_property
    def summary(self) -> StructureSetSummary:
        """The identifiers, ROI names and approval status."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            return _summarise(self._dataset)

    def count_points(self, names: Collection[str]) -> int:
        """Return the number of contour points of the ROIs in `names`, without decoding them."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            items = [item for item in list_roi_items(self._dataset) if item.name in names]
            return math.ceil(sum(item.count_coordinates() for item in items) / 3)

    def read_contours(self, *, names: Collection[str] | None = None) -> list[RoiContours]:
        """Return the contours of all ROIs, or of those in `names`, which must exist."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            return decode_contours(self._dataset, names)

    def read_hint(self, frame_of_reference_uid: str) -> LocationPrompt | None:
        """Return the point or bounding box of `AI_HINT` in a frame of reference, or None."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            return decode_hint(self._dataset, frame_of_reference_uid)

    def read_label(self, series: Series, names: Collection[str]) -> Mask:
        """Return the union of the ROIs or segments in `names`, on the grid of `series`."""
        dataset = self._dataset
        with translate_parse_errors(STRUCTURE_SET_NAME):
            if get_required_uid(dataset, "SOPClassUID") == uid.RTStructureSetStorage:
                return union(rasterise_rois(decode_contours(dataset, names), series), series.grid)
            if dataset.get("FrameOfReferenceUID") != series.identity.get_uid("FrameOfReferenceUID"):
                raise UnusableInput(
                    "The segmentation is in another frame of reference than the images.",
                    code="frame_of_reference_mismatch",
                )
            segments = _list_segments(dataset)
            numbers = {number for number, name in segments if name in names}
            if any(number in numbers and name not in names for number, name in segments):
                raise ValueError("two segments have one SegmentNumber")
            return read_segments(dataset, numbers, series.grid)

    def encode_subset(self, names: Collection[str]) -> bytes:
        """Return the RT Structure Set's file with only the ROIs in `names`."""
        with translate_parse_errors(STRUCTURE_SET_NAME):
            dataset = pydicom.dcmread(io.BytesIO(self.content), force=True)  # a mutable copy
            rois = [roi for roi in dataset.StructureSetROISequence if roi.get("ROIName") in names]
            numbers = {int(roi.ROINumber) for roi in rois}
            dataset.StructureSetROISequence = rois
            for keyword in ("ROIContourSequence", "RTROIObservationsSequence"):
                items = dataset.get(keyword) or []
                kept = [item for item in items if int(item.ReferencedROINumber) in numbers]
                setattr(dataset, keyword, kept)
            dataset.save_as(file := io.BytesIO())
        return file.getvalue()


def read_structure_set_summary(content: bytes) -> StructureSetSummary:
    """Parse a file and return its `StructureSet.summary`, for callers that need nothing else."""
    return StructureSet.parse(content).summary


def read_label(content: bytes, series: Series, names: Collection[str]) -> Mask:
    """Parse a file and return `StructureSet.read_label`, for callers that need one label."""
    return StructureSet.parse(content).read_label(series, names)


def _summarise(dataset: Dataset) -> StructureSetSummary:
    rois = read_sequence_items(dataset, "StructureSetROISequence")
    frames = [get_text(roi, "ReferencedFrameOfReferenceUID") for roi in rois]
    frames.append(get_text(dataset, "FrameOfReferenceUID"))
    series = [series for _, series in list_referenced_series(dataset)]
    for item in read_sequence_items(dataset, "ReferencedSeriesSequence"):
        series.append(get_text(item, "SeriesInstanceUID"))
    return StructureSetSummary(
        sop_instance_uid=get_required_uid(dataset, "SOPInstanceUID"),
        patient_id=get_text(dataset, "PatientID").strip(),
        names=(
            *(get_text(roi, "ROIName") for roi in rois),
            *(name for _, name in _list_segments(dataset)),
        ),
        series_instance_uids=frozenset(filter(None, series)),
        frame_of_reference_uids=frozenset(filter(None, frames)),
        approval=_read_approval_status(dataset),
        is_generated=dataset.get("Manufacturer") == MANUFACTURER,
        is_structure_set=get_required_uid(dataset, "SOPClassUID") == uid.RTStructureSetStorage,
        gtv_typed_names=_find_gtv_typed_names(dataset, rois),
    )


def _read_approval_status(dataset: Dataset) -> str:
    """Return the status. An invalid one raises `ValueError`, as it may have been REJECTED."""
    # Validate the preceding sequence: with a corrupt length, it can contain the status.
    read_sequence_items(dataset, "RTROIObservationsSequence")
    status = get_text(dataset, "ApprovalStatus").upper()
    if status not in ("", "APPROVED", "UNAPPROVED", "REJECTED"):
        raise ValueError("its ApprovalStatus is none of the standard's")
    return status


def _find_gtv_typed_names(dataset: Dataset, rois: list[Dataset]) -> frozenset[str]:
    numbers = {
        get_optional_float([observation], "ReferencedROINumber")
        for observation in read_sequence_items(dataset, "RTROIObservationsSequence")
        if get_optional_text(observation, "RTROIInterpretedType").strip().upper() == "GTV"
    } - {None}
    return frozenset(
        get_text(roi, "ROIName")
        for roi in rois
        if get_optional_float([roi], "ROINumber") in numbers
    )


def _list_segments(dataset: Dataset) -> list[tuple[int, str]]:
    """Return each segment's number and label, without a label map's background."""
    return [
        (int(number), get_text(segment, "SegmentLabel"))
        for segment in read_sequence_items(dataset, "SegmentSequence")
        if (number := get_optional_float([segment], "SegmentNumber"))
    ]
