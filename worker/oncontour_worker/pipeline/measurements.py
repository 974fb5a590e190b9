"""The measurements of a lesion and of a scan, for the report."""

from typing import Literal

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask
from oncontour_core.imaging.measures import extract_surface_points_mm
from oncontour_core.report import Dropped, InputSeries, Lesion, Scan, Structure
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.postprocessing import Finding

_MAX_MIDLINE_DISTANCE_MM = 10


def describe_lesion(finding: Finding, anatomy: Anatomy) -> Lesion:
    """Return the side, volume, centre and confidence of `finding`."""
    centre_mm = finding.mask.centre_mm
    x, y, z = np.round(centre_mm, 1).tolist()
    return Lesion(
        side=_find_side(centre_mm, anatomy),
        volume_cc=round(finding.mask.volume_cc, 2),
        centre_mm=(x, y, z),
        confidence=round(finding.confidence, 3),
    )


def describe_dropped_lesion(finding: Finding, anatomy: Anatomy) -> Dropped:
    """Return the measurements of a dropped `finding`, with its reason."""
    return Dropped(**dict(describe_lesion(finding, anatomy)), reason=finding.drop_reason or "")


def describe_structure(name: str, lesion: Lesion, mask: Mask, scan: Image) -> Structure:
    """Return `lesion` with its ROI `name`, and the diameter and mean intensity of `mask`."""
    values = scan.voxels[scan.grid.locate_crop(mask.grid)][mask.voxels]
    return Structure(
        **dict(lesion),
        name=name,
        longest_diameter_mm=round(_measure_longest_diameter_mm(mask), 1),
        mean_intensity=round(float(values.mean()), 1),
    )


def describe_scan(series: Series) -> Scan:
    """Return the report's description of `series`."""
    z, y, x = np.round(series.grid.spacing_zyx_mm, 4).tolist()
    return Scan(
        patient_id=series.identity.get_text("PatientID"),
        patient_name=series.identity.get_text("PatientName"),
        study_instance_uid=series.identity.get_uid("StudyInstanceUID"),
        series_instance_uid=series.series_instance_uid,
        description=series.description,
        modality=series.modality,
        shape_zyx=series.grid.shape_zyx,
        spacing_zyx_mm=(z, y, x),
        length_mm=round(measure_length_mm(series.grid), 1),
        set_aside=series.ignored_file_counts,
    )


def describe_input(name: str, series: Series) -> InputSeries:
    """Return the report's entry for the model input `name`, read from `series`."""
    return InputSeries(
        name=name,
        modality=series.modality,
        series_instance_uid=series.series_instance_uid,
        description=series.description,
    )


def measure_length_mm(grid: Grid) -> float:
    """Return the distance from the first slice to the last, along their normal."""
    return float(np.ptp(grid.origins_mm @ grid.normal))


def _find_side(centre_mm: Floats, anatomy: Anatomy) -> Literal["left", "right", "midline"]:
    """Compare with the body's centre in that slice, since the origin of x is arbitrary."""
    body = anatomy.body
    z = int(np.clip(round(body.grid.patient_to_index(centre_mm)[0]), 0, len(body.voxels) - 1))
    body_slice = body.crop(np.s_[z : z + 1, :, :]) if body.voxels[z].any() else body
    offset_x_mm = centre_mm[0] - body_slice.centre_mm[0]
    if abs(offset_x_mm) <= _MAX_MIDLINE_DISTANCE_MM:
        return "midline"
    return "left" if offset_x_mm > 0 else "right"


def _measure_longest_diameter_mm(mask: Mask) -> float:
    """Return the distance between the farthest voxel centres, plus one pixel."""
    points = extract_surface_points_mm(mask)
    if len(points) > 100:
        points = points[ConvexHull(points, qhull_options="QJ").vertices]  # QJ: it may be flat
    return float(pdist(points).max(initial=0) + mask.grid.spacing_zyx_mm[1:].min())
