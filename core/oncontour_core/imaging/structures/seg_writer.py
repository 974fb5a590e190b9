"""Regions as a binary DICOM Segmentation (PS3.3 A.51), in Explicit VR Little Endian."""

from dataclasses import dataclass
from datetime import datetime

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.dataset import Dataset

from oncontour_core.imaging.dicom.encoding import (
    MANUFACTURER,
    encode_result_file,
    format_decimals,
    make_dataset,
)
from oncontour_core.imaging.dicom.frames import Frame
from oncontour_core.imaging.dicom.parser import get_tag
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.structures.provenance import SourceSeries
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.report import ModelIdentity
from oncontour_core.version import VERSION

# PS3.16: code value, coding scheme and code meaning.
_ABNORMAL_STRUCTURE = ("49755003", "SCT", "Morphologically Abnormal Structure")
_NEOPLASM = ("108369006", "SCT", "Neoplasm")
_ARTIFICIAL_INTELLIGENCE = ("123110", "DCM", "Artificial Intelligence")
_SOURCE_IMAGE = ("121322", "DCM", "Source image for image processing operation")
_SEGMENTATION = ("113076", "DCM", "Segmentation")

_MAX_LONG_STRING_LENGTH = 64


@dataclass(frozen=True, eq=False)
class _SegmentFrame:
    segment_number: int
    slice_index: int
    pixels: NDArray[np.bool_]


def encode_seg(series: Series, rois: list[Roi], model: ModelIdentity) -> bytes:
    """Encode each of `rois` as a segment, with a frame for each slice on which it has a voxel.

    If no ROI has a voxel, the file has one blank frame, because a SEG cannot have none.
    Raises `UnusableInput` if `series` lacks a study UID or a frame of reference UID.
    """
    series.identity.check_complete()
    frames = _extract_frames(rois, series.grid)
    slice_indices = sorted({frame.slice_index for frame in frames})
    sources = [series.frames[index] for index in slice_indices]
    instances = {source.sop_instance_uid: source for source in sources}.values()

    dataset = _build_general_modules(series)
    series.identity.write_to(dataset)
    dataset.ReferencedSeriesSequence = [
        make_dataset(
            SeriesInstanceUID=series.series_instance_uid,
            ReferencedInstanceSequence=[_reference_instance(source) for source in instances],
        )
    ]
    dataset.SourceImageSequence = [_reference_frame(source) for source in sources]
    dataset.SegmentSequence = [
        _describe_segment(number, roi, model) for number, roi in enumerate(rois, start=1)
    ]
    dataset.update(_build_dimension_module())
    _add_functional_groups(dataset, frames, slice_indices, series)
    dataset.update(_build_pixel_module(frames))

    return encode_result_file(dataset, uid.ExplicitVRLittleEndian)


def _extract_frames(rois: list[Roi], grid: Grid) -> list[_SegmentFrame]:
    frames = []
    for number, roi in enumerate(rois, start=1):
        voxels = union([roi], grid).voxels
        frames += [
            _SegmentFrame(number, int(index), voxels[index].copy())
            for index in np.flatnonzero(voxels.any(axis=(1, 2)))
        ]
    return frames or [_SegmentFrame(1, 0, np.zeros(grid.shape_yx, bool))]


def _build_general_modules(series: Series) -> Dataset:
    now = datetime.now().astimezone()
    date, time = now.strftime("%Y%m%d"), now.strftime("%H%M%S")
    return make_dataset(
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID=uid.generate_uid(prefix=None),
        InstanceCreationDate=date,
        InstanceCreationTime=time,
        InstanceNumber=1,
        Modality="SEG",
        SeriesInstanceUID=uid.generate_uid(prefix=None),
        SeriesNumber=901,
        SeriesDescription=SourceSeries.from_series(series).format_title(),
        Manufacturer=MANUFACTURER,
        ManufacturerModelName=MANUFACTURER,
        DeviceSerialNumber="none",
        SoftwareVersions=VERSION,
        ImageType=["DERIVED", "PRIMARY"],
        SegmentationType="BINARY",
        ContentDate=date,
        ContentTime=time,
        ContentLabel="GTV",
        ContentDescription="",
        ContentCreatorName="",
        LossyImageCompression="00",
        PresentationLUTShape="IDENTITY",
    )


def _describe_segment(number: int, roi: Roi, model: ModelIdentity) -> Dataset:
    algorithm = make_dataset(
        AlgorithmFamilyCodeSequence=_build_code_sequence(_ARTIFICIAL_INTELLIGENCE),
        AlgorithmName=model.name[:_MAX_LONG_STRING_LENGTH],
        AlgorithmVersion=model.version[:_MAX_LONG_STRING_LENGTH],
        AlgorithmParameters=f"sha256={model.sha256}",
    )
    return make_dataset(
        SegmentNumber=number,
        SegmentLabel=roi.name,
        SegmentedPropertyCategoryCodeSequence=_build_code_sequence(_ABNORMAL_STRUCTURE),
        SegmentedPropertyTypeCodeSequence=_build_code_sequence(_NEOPLASM),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=algorithm.AlgorithmName,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
    )


def _build_dimension_module() -> Dataset:
    organization_uid = uid.generate_uid(prefix=None)
    return make_dataset(
        DimensionOrganizationSequence=[make_dataset(DimensionOrganizationUID=organization_uid)],
        DimensionIndexSequence=[
            make_dataset(
                DimensionOrganizationUID=organization_uid,
                DimensionIndexPointer=get_tag(keyword),
                FunctionalGroupPointer=get_tag(group_keyword),
                DimensionDescriptionLabel=keyword,
            )
            for keyword, group_keyword in (
                ("ReferencedSegmentNumber", "SegmentIdentificationSequence"),
                ("ImagePositionPatient", "PlanePositionSequence"),
            )
        ],
    )


def _add_functional_groups(
    dataset: Dataset, frames: list[_SegmentFrame], slice_indices: list[int], series: Series
) -> None:
    plane = series.frames[0].plane
    measures = make_dataset(
        PixelSpacing=format_decimals(*plane.spacing_yx_mm),
        SliceThickness=format_decimals(np.median(series.grid.thicknesses_mm[slice_indices])),
        SpacingBetweenSlices=format_decimals(series.grid.spacing_zyx_mm[0]),
    )
    orientation = make_dataset(ImageOrientationPatient=format_decimals(*plane.directions))
    dataset.SharedFunctionalGroupsSequence = [
        make_dataset(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[measures])
    ]
    position_numbers = {index: number for number, index in enumerate(slice_indices, start=1)}
    dataset.PerFrameFunctionalGroupsSequence = [
        _describe_frame(
            frame.segment_number,
            position_numbers[frame.slice_index],
            series.frames[frame.slice_index],
        )
        for frame in frames
    ]


def _describe_frame(segment_number: int, position_number: int, source: Frame) -> Dataset:
    reference = _reference_frame(source)
    reference.SpatialLocationsPreserved = "YES"
    reference.PurposeOfReferenceCodeSequence = _build_code_sequence(_SOURCE_IMAGE)
    derivation = make_dataset(
        SourceImageSequence=[reference], DerivationCodeSequence=_build_code_sequence(_SEGMENTATION)
    )
    position = make_dataset(ImagePositionPatient=format_decimals(*source.plane.origin_mm))
    return make_dataset(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[make_dataset(DimensionIndexValues=[segment_number, position_number])],
        PlanePositionSequence=[position],
        SegmentIdentificationSequence=[make_dataset(ReferencedSegmentNumber=segment_number)],
    )


def _build_pixel_module(frames: list[_SegmentFrame]) -> Dataset:
    pixels = np.stack([frame.pixels for frame in frames])
    dataset = make_dataset(
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        NumberOfFrames=len(pixels),
        Rows=pixels.shape[1],
        Columns=pixels.shape[2],
        BitsAllocated=1,
        BitsStored=1,
        HighBit=0,
        PixelRepresentation=0,
    )
    # PS3.5 8.1.1: least significant bit first, with no padding between frames.
    dataset.add_new("PixelData", "OB", np.packbits(pixels, bitorder="little").tobytes())
    return dataset


def _reference_instance(source: Frame) -> Dataset:
    return make_dataset(
        ReferencedSOPClassUID=source.file.sop_class,
        ReferencedSOPInstanceUID=source.sop_instance_uid,
    )


def _reference_frame(source: Frame) -> Dataset:
    reference = _reference_instance(source)
    if source.number:
        reference.ReferencedFrameNumber = source.number
    return reference


def _build_code_sequence(code: tuple[str, str, str]) -> list[Dataset]:
    value, scheme, meaning = code
    return [make_dataset(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]
