"""One image plane, whether it is a file of its own or a frame of an enhanced image."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from oncontour_core.imaging.dicom.files import (
    MULTI_FRAME_CLASSES,
    DicomFile,
    translate_parse_errors,
)
from oncontour_core.imaging.dicom.parser import get_required_uid, get_value, read_sequence_items
from oncontour_core.imaging.geometry import Floats

_DIRECTION_TOLERANCE = 1e-3
_SPACING_TOLERANCE_MM = 1e-3
_ORTHONORMAL_TOLERANCE = 0.002  # allows three decimals, which move a pixel by under 0.5 mm
MAX_COORDINATE_MM = 1e5
_RESCALE_KEYWORDS = ("RescaleSlope", "RescaleIntercept")
_MACROS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
)
_LOCALISER_TYPES = {"LOCALIZER", "LOCALISER", "SCOUT", "TOPOGRAM"}
_SCREENSHOT_TYPES = {"SCREEN SAVE", "DOSE_INFO", "CT_SOM5 PROT"}


@dataclass(frozen=True, eq=False)
class ImagePlane:
    """The position, orientation and pixel spacing of one image (PS3.3 C.7.6.2)."""

    origin_mm: Floats
    directions: tuple[float, ...]
    """Along a row, then along a column, as in Image Orientation (Patient)."""
    spacing_yx_mm: tuple[float, ...]

    @property
    def steps_yx_mm(self) -> Floats:
        """(2, 3): the vectors from one row and from one column to the next."""
        along_x, along_y = np.reshape(self.directions, (2, 3))
        return np.array([along_y * self.spacing_yx_mm[0], along_x * self.spacing_yx_mm[1]])

    def has_same_orientation(self, other: "ImagePlane") -> bool:
        """Return whether the direction cosines agree within 0.001."""
        return _are_close(self.directions, other.directions, _DIRECTION_TOLERANCE)

    def has_same_sampling(self, other: "ImagePlane") -> bool:
        """Return whether the pixel spacings agree within 0.001 mm."""
        return _are_close(self.spacing_yx_mm, other.spacing_yx_mm, _SPACING_TOLERANCE_MM)


@dataclass(frozen=True, eq=False)
class Frame:
    """The geometry and rescale of one image in `file`."""

    file: DicomFile
    sop_instance_uid: str
    number: int | None
    """From 1, in a multi-frame image."""
    shape_yx: tuple[int, int]
    plane: ImagePlane
    thickness_mm: float | None
    rescale: tuple[float, float] | None
    """Slope and intercept."""
    rescale_type: str


def get_exclusion_reason(file: DicomFile) -> str | None:
    """Return the kind of a CT or MR object that is no slice of a volume, or None for a slice."""
    with translate_parse_errors(file.source.name):
        image_type = _get_image_type(file.header)
        if image_type & _LOCALISER_TYPES:
            return "localiser"
        may_be_screenshot = "SECONDARY" in image_type or (
            "DERIVED" in image_type and "AXIAL" not in image_type
        )
        lacks_position = (
            may_be_screenshot
            and file.has_pixels
            and not get_value(file.header, "ImagePositionPatient")
        )
        if (
            image_type & _SCREENSHOT_TYPES
            or (lacks_position and file.sop_class not in MULTI_FRAME_CLASSES)
            or get_value(file.header, "SamplesPerPixel") == 3
        ):
            return "screenshot or report"
        return None


def is_original(file: DicomFile) -> bool:
    """Return whether ImageType says that the pixels come straight from a scanner."""
    return "ORIGINAL" in _get_image_type(file.header)


def is_secondary(file: DicomFile) -> bool:
    """Return whether ImageType says that the image was created after the examination."""
    return "SECONDARY" in _get_image_type(file.header)


def read_frames(file: DicomFile) -> list[Frame]:
    """Return the frames of a CT or MR file. Raises `UnusableInput` if it is damaged."""
    with translate_parse_errors(file.source.name):
        file.check_has_pixels()
        if file.sop_class not in MULTI_FRAME_CLASSES:
            return [_read_frame(file, None, [file.header])]
        return [
            _read_frame(file, number, attributes)
            for number, attributes in enumerate(get_frame_attributes(file.header), start=1)
        ]


def get_frame_attributes(header: Dataset, *further_macros: str) -> list[list[Dataset]]:
    """Return, for each frame of a multi-frame object, the data sets to look its attributes up in.

    They are its own functional groups (PS3.3 C.7.6.16.2), the shared ones, and `header`.
    Raises `ValueError` if the groups do not match NumberOfFrames.
    """

    def get_macros(groups: list[Dataset]) -> list[Dataset]:
        keywords = (*_MACROS, *further_macros)
        return [
            item for group in groups for key in keywords for item in read_sequence_items(group, key)
        ]

    shared = get_macros(read_sequence_items(header, "SharedFunctionalGroupsSequence"))
    if not (groups := read_sequence_items(header, "PerFrameFunctionalGroupsSequence")):
        raise ValueError("it has no PerFrameFunctionalGroupsSequence")
    if len(groups) != get_int(header, "NumberOfFrames"):
        raise ValueError("it describes another number of frames than it holds")
    return [[*get_macros([group]), *shared, header] for group in groups]


def read_plane(attributes: list[Dataset]) -> ImagePlane:
    """Return the image plane. Raises `ValueError` if it is absent or implausible."""
    plane = ImagePlane(
        np.array(_get_floats(attributes, "ImagePositionPatient", 3)),
        _get_floats(attributes, "ImageOrientationPatient", 6),
        _get_floats(attributes, "PixelSpacing", 2),
    )
    if not _is_orthonormal(plane.directions):
        raise ValueError("its ImageOrientationPatient is not two perpendicular unit vectors")
    if min(plane.spacing_yx_mm) <= 0:
        raise ValueError("its PixelSpacing is not positive")
    return plane


def _read_frame(file: DicomFile, number: int | None, attributes: list[Dataset]) -> Frame:
    plane = read_plane(attributes)
    rows, columns = (get_int(file.header, keyword) for keyword in ("Rows", "Columns"))
    if min(rows, columns) < 1:
        raise ValueError("it has no rows or no columns")
    return Frame(
        file=file,
        sop_instance_uid=get_required_uid(file.header, "SOPInstanceUID"),
        number=number,
        shape_yx=(rows, columns),
        plane=plane,
        thickness_mm=get_optional_float(attributes, "SliceThickness"),
        rescale=_read_rescale(attributes),
        rescale_type=str(_find_value(attributes, "RescaleType") or ""),
    )


@lru_cache(64)
def _is_orthonormal(directions: tuple[float, ...]) -> bool:
    vectors = np.reshape(directions, (2, 3))
    return bool(np.abs(vectors @ vectors.T - np.eye(2)).max() <= _ORTHONORMAL_TOLERANCE)


def _read_rescale(attributes: list[Dataset]) -> tuple[float, float] | None:
    slope, intercept = (_find_value(attributes, keyword) for keyword in _RESCALE_KEYWORDS)
    if (not slope or intercept is None) and (slope or 1, intercept or 0) == (1, 0):
        return None
    (slope,), (intercept,) = (_get_floats(attributes, keyword, 1) for keyword in _RESCALE_KEYWORDS)
    if not slope:
        raise ValueError("its RescaleSlope is 0")
    return slope, intercept


def get_int(header: Dataset, keyword: str) -> int:
    """Return a required attribute. Raises `ValueError` unless it is exactly one integer."""
    if not isinstance(value := _get_required_value([header], keyword), int):
        raise ValueError(f"its {keyword} is not one whole number")
    return int(value)


def get_optional_float(attributes: list[Dataset], keyword: str) -> float | None:
    """Return the first value of `keyword` in `attributes`, or None if absent or invalid."""
    try:
        return _get_floats(attributes, keyword, 1)[0]
    except ValueError:
        return None


def _get_floats(attributes: list[Dataset], keyword: str, count: int) -> tuple[float, ...]:
    value = _get_required_value(attributes, keyword)
    try:
        numbers = tuple(map(float, value if isinstance(value, MultiValue | list) else [value]))
    except (ValueError, TypeError, OverflowError):
        numbers = ()
    if len(numbers) != count or not all(abs(number) < MAX_COORDINATE_MM for number in numbers):
        raise ValueError(f"its {keyword} is not {count} plausible numbers")
    return numbers


def _get_required_value(attributes: list[Dataset], keyword: str) -> Any:
    if (value := _find_value(attributes, keyword)) is None:
        raise ValueError(f"it has no {keyword}")
    return value


def _find_value(attributes: list[Dataset], keyword: str) -> Any:
    for dataset in attributes:
        if (value := get_value(dataset, keyword)) is not None:
            return value
    return None


def _get_image_type(header: Dataset) -> set[str]:
    value = get_value(header, "ImageType")
    terms = value if isinstance(value, MultiValue) else [value]
    return {str(term).strip().upper() for term in terms}


def _are_close(first: tuple[float, ...], second: tuple[float, ...], tolerance: float) -> bool:
    return all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))
