"""Reading an RT Structure Set (PS3.3 C.8.8.5 and C.8.8.6): contours, masks and `AI_HINT`."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.valuerep import STR_VR

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.contours import fill_outlines
from oncontour_core.imaging.dicom import parser
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_core.imaging.dicom.frames import MAX_COORDINATE_MM, get_optional_float
from oncontour_core.imaging.dicom.parser import get_tag, get_value, read_object, read_sequence_items
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Floats, Grid, Mask, is_box_empty
from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_core.imaging.structures.roi import Roi, normalise_roi_name

STRUCTURE_SET_NAME = "The structure set"
XOR_CONTOUR_TYPE = "CLOSEDPLANAR_XOR"
# INTERPOLATED_PLANAR is not standard, but some planning systems write it.
CLOSED_CONTOUR_TYPES = ("CLOSED_PLANAR", XOR_CONTOUR_TYPE, "INTERPOLATED_PLANAR")

_OPEN_CONTOUR_TYPES = ("POINT", "OPEN_PLANAR", "OPEN_NONPLANAR")

_PARALLEL_TOLERANCE = 0.25  # slices
_COPLANAR_TOLERANCE = 0.1  # slices


HINT_ROI_NAME = "AI_HINT"

_MAX_BYTES = 2**29


@dataclass(frozen=True, eq=False)
class RoiItem:
    """One ROI of a structure set, with its contours not yet decoded."""

    name: str
    description: str
    frame_of_reference_uid: str
    _roi_contour: Dataset
    _numbering_error: str = ""
    """Why its contours cannot be identified. It is raised only if they are read."""

    def read_contours(self) -> Iterator[tuple[str, Floats]]:
        """Yield the type and (n, 3) points in mm of each contour, or raise `ValueError`."""
        if self._numbering_error:
            raise ValueError(self._numbering_error)
        for contour in read_sequence_items(self._roi_contour, "ContourSequence"):
            contour_type = str(get_value(contour, "ContourGeometricType")).upper()
            if contour and contour_type not in CLOSED_CONTOUR_TYPES + _OPEN_CONTOUR_TYPES:
                raise ValueError("a contour's ContourGeometricType is none of the standard's")
            if len(points := _decode_points_mm(contour)):
                yield contour_type, points

    def count_coordinates(self) -> int:
        """Return the number of values in its Contour Data, three a point, without decoding them."""
        elements = (
            contour.get_item(get_tag("ContourData"), keep_deferred=True)
            for contour in read_sequence_items(self._roi_contour, "ContourSequence")
        )
        return sum(
            element.value.count(b"\\") + 1
            for element in elements
            if element is not None and element.value
        )


def list_roi_items(dataset: Dataset) -> list[RoiItem]:
    """Return every ROI. A flaw in one of them is raised only when its contours are read."""
    rois = _group_by_number(dataset, "StructureSetROISequence", "ROINumber")
    roi_contours = _group_by_number(dataset, "ROIContourSequence", "ReferencedROINumber")
    has_unassigned_contours = any(
        number is None or number not in rois or len(items) > 1
        for number, items in roi_contours.items()
    )

    def find_numbering_error(number: float | None) -> str:
        if number is None:
            return "a region has no ROINumber"
        if len(rois[number]) > 1:
            return "two regions have one ROINumber"
        if len(roi_contours.get(number, ())) > 1:
            return "two regions have one ReferencedROINumber"
        if number not in roi_contours and has_unassigned_contours:
            return "its regions and its contours are numbered differently"
        return ""

    return [
        RoiItem(
            name=get_text(roi, "ROIName"),
            description=get_optional_text(roi, "ROIDescription"),
            frame_of_reference_uid=str(get_value(roi, "ReferencedFrameOfReferenceUID") or ""),
            _roi_contour=roi_contours.get(number, [Dataset()])[0],
            _numbering_error=find_numbering_error(number),
        )
        for number, items in rois.items()
        for roi in items
    ]


def list_referenced_series(dataset: Dataset) -> Iterator[tuple[str, str]]:
    """Yield (frame of reference UID, series UID) for each series that `dataset` references."""
    for frame in read_sequence_items(dataset, "ReferencedFrameOfReferenceSequence"):
        for study in read_sequence_items(frame, "RTReferencedStudySequence"):
            for series in read_sequence_items(study, "RTReferencedSeriesSequence"):
                if series_uid := get_value(series, "SeriesInstanceUID"):
                    yield str(get_value(frame, "FrameOfReferenceUID") or ""), str(series_uid)


def get_text(dataset: Dataset, keyword: str) -> str:
    """Return a text attribute, "" if absent. Raises `ValueError` if its VR is not a string."""
    if (value := dataset.get(keyword)) and dataset[keyword].VR not in STR_VR:
        raise ValueError(f"its {keyword} is no text")
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value or "")


def get_optional_text(dataset: Dataset, keyword: str) -> str:
    """Return the text of a descriptive attribute, or "" if it is absent or undecodable."""
    try:
        with translate_parse_errors(STRUCTURE_SET_NAME):
            return get_text(dataset, keyword)
    except UnusableInput:
        return ""


def _group_by_number(
    dataset: Dataset, sequence: str, keyword: str
) -> dict[float | None, list[Dataset]]:
    """The key is None for items whose number is absent or garbled."""
    if sequence not in dataset:
        raise ValueError(f"it has no {sequence}")
    groups = defaultdict(list)
    for item in read_sequence_items(dataset, sequence):
        groups[get_optional_float([item], keyword)].append(item)
    return dict(groups)


def _decode_points_mm(contour: Dataset) -> Floats:
    """From the raw bytes, which is fast, and right also where a long element was stored as UN."""
    element = contour.get_item(get_tag("ContourData"), keep_deferred=True)
    if element is None or not element.value:
        if get_optional_float([contour], "NumberOfContourPoints"):
            raise ValueError("a contour has lost its ContourData")
        return np.empty((0, 3))
    try:
        points = np.array(element.value.strip(b" \0").split(b"\\"), float).reshape(-1, 3)
    except ValueError:
        points = np.array([np.nan])
    if not (np.abs(points) < MAX_COORDINATE_MM).all():
        raise ValueError("a contour's points are not triples of plausible numbers")
    return points


@dataclass(frozen=True, eq=False)
class RoiContours:
    """The closed contours of one ROI, each (n, 3) in patient mm. Points and lines are omitted."""

    name: str
    description: str
    frame_of_reference_uid: str
    outlines_mm: list[Floats]
    xor: bool


def read_contours(content: bytes, *, names: Collection[str] | None = None) -> list[RoiContours]:
    """Parse an RT Structure Set, and return the contours of all ROIs or of those in `names`.

    Raises `UnusableInput` if the file is damaged or lacks one of `names`.
    """
    with translate_parse_errors(STRUCTURE_SET_NAME):
        return decode_contours(read_object(content, STRUCTURE_SET_NAME), names)


def read_rois(content: bytes, series: Series, *, names: Collection[str] | None = None) -> list[Roi]:
    """Parse an RT Structure Set, and return all ROIs or those in `names` on the grid of `series`.

    Raises `UnusableInput` as `read_contours` and `rasterise_rois` do.
    """
    return rasterise_rois(read_contours(content, names=names), series)


def decode_contours(dataset: Dataset, names: Collection[str] | None) -> list[RoiContours]:
    """As `read_contours`, for a parsed file. Call it within `translate_parse_errors`."""
    if dataset.get("SOPClassUID") != uid.RTStructureSetStorage:
        raise UnusableInput("The file is not an RT Structure Set.", code="not_a_structure_set")
    items = list_roi_items(dataset)
    if missing := set(names or ()) - {item.name for item in items}:
        raise UnusableInput(
            f"The structure set has no {', '.join(sorted(missing))}. "
            f"It has: {', '.join(item.name for item in items)}.",
            code="roi_not_found",
        )
    return [_decode_roi(item) for item in items if names is None or item.name in names]


def rasterise_rois(regions: list[RoiContours], series: Series) -> list[Roi]:
    """Return `regions` as masks on crops of the grid of `series`.

    Contours are assigned to slices by position, because image references are often broken.
    Raises `UnusableInput` for another frame of reference, or contours oblique to the slices.
    """
    rois = []
    for region in regions:
        if region.frame_of_reference_uid != series.identity.get_uid("FrameOfReferenceUID"):
            raise UnusableInput(
                f"{region.name} was drawn in another frame of reference than the images'. "
                "Use the scan that the structure set belongs to.",
                code="frame_of_reference_mismatch",
            )
        rois.append(Roi(region.name, rasterise_contours(region, series.grid), region.description))
    return rois


def rasterise_contours(region: RoiContours, grid: Grid) -> Mask | None:
    """Return the mask of `region` on a crop of `grid`, or None if it holds no voxel centre.

    Raises `UnusableInput` (`oblique_contours`) if a contour is not parallel to the slices.
    """
    if not region.outlines_mm:
        return None
    box = grid.compute_enclosing_box(np.concatenate(region.outlines_mm))
    if is_box_empty(box):
        return None
    crop = grid.crop(box)
    voxels = np.zeros(crop.shape_zyx, bool)
    for z, outlines in _group_by_slice(region, grid):
        if box[0].start <= z < box[0].stop:
            shifted = [outline - (box[1].start, box[2].start) for outline in outlines]
            voxels[z - box[0].start] = fill_outlines(shifted, crop.shape_yx, xor=region.xor)
    return Mask(voxels, crop) if voxels.any() else None


def _group_by_slice(region: RoiContours, grid: Grid) -> Iterator[tuple[int, list[Floats]]]:
    """Yield each slice's index and (y, x) outlines. Of several planes, the nearest is used."""
    outlines_by_slice = defaultdict(list)
    for outline in region.outlines_mm:
        index = grid.patient_to_index(outline)
        if np.ptp(index[:, 0]) > _PARALLEL_TOLERANCE:
            raise UnusableInput(
                f"The contours of {region.name} are not parallel to the slices. "
                "Use the series that they were drawn on.",
                code="oblique_contours",
            )
        z = float(index[:, 0].mean())
        outlines_by_slice[round(z)].append((z - round(z), index[:, 1:]))
    for z, outlines in outlines_by_slice.items():
        nearest = min((offset for offset, _ in outlines), key=abs)
        yield (
            z,
            [
                outline
                for offset, outline in outlines
                if abs(offset - nearest) < _COPLANAR_TOLERANCE
            ],
        )


def _decode_roi(region: RoiItem) -> RoiContours:
    closed = [
        (contour_type, points)
        for contour_type, points in region.read_contours()
        if contour_type in CLOSED_CONTOUR_TYPES
    ]
    return RoiContours(
        name=region.name,
        description=region.description,
        frame_of_reference_uid=region.frame_of_reference_uid,
        outlines_mm=[points for _, points in closed if len(points) >= 3],
        xor=any(contour_type == XOR_CONTOUR_TYPE for contour_type, _ in closed),
    )


def find_exported_hint(series: Series) -> LocationPrompt | None:
    """Return the `AI_HINT` in the structure sets that were exported with `series`, or None.

    Raises `UnusableInput` if it is damaged, ambiguous or has another Patient ID.
    """
    frame, hints = series.identity.get_uid("FrameOfReferenceUID"), set()
    for source in series.structure_sets:
        with translate_parse_errors(source.name):
            if not _may_contain_hint(content := source.read_at_most(_MAX_BYTES), source.name):
                continue
            dataset = read_object(content, source.name)
            if hint := decode_hint(dataset, frame):
                _check_patient(dataset, series, source.name)
                hints.add(hint)
    if len(hints) > 1:
        raise UnusableInput(
            f"{len(hints)} structure sets place {HINT_ROI_NAME} differently. Send one.",
            code="conflicting_hints",
        )
    return next(iter(hints), None)


def _may_contain_hint(content: bytes, name: str) -> bool:
    """Search the raw bytes, so that a file without a hint is not parsed and raises no error."""
    _, syntax, start = parser.read_file_meta(content)
    body = parser.open_body(content, start, syntax, name).getvalue()
    return bool(re.search(rb"ai[\s_.\-^]{0,8}hint", body.lower()))


def decode_hint(dataset: Dataset, frame_of_reference_uid: str) -> LocationPrompt | None:
    """Return the point or bounding box of `AI_HINT` in a frame of reference, or None.

    Call it within `translate_parse_errors`. Raises `UnusableInput` if there are several points.
    """
    parts = [
        points
        for region in list_roi_items(dataset)
        if normalise_roi_name(region.name) == normalise_roi_name(HINT_ROI_NAME)
        and region.frame_of_reference_uid == frame_of_reference_uid
        for _, points in region.read_contours()
    ]
    if len(parts) > 1 and any(len(points) == 1 for points in parts):
        raise UnusableInput(
            f"{HINT_ROI_NAME} has several points. Keep the one in the tumour.",
            code="ambiguous_hint",
        )
    return LocationPrompt.from_points(np.concatenate(parts)) if parts else None


def _check_patient(dataset: Dataset, series: Series, name: str) -> None:
    """Anonymisers can give several patients one Frame of Reference UID."""
    ids = get_text(dataset, "PatientID").strip(), series.identity.get_text("PatientID").strip()
    if all(ids) and ids[0] != ids[1]:
        raise UnusableInput(
            f"{name} places {HINT_ROI_NAME} for another Patient ID than the images'. "
            "Export the scan with its own structure set.",
            code="hint_patient_mismatch",
        )
