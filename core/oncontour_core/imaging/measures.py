"""Overlap and distance metrics between a contour and a reference, on any grid."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from oncontour_core.imaging.contours import Pixels, trace_rings
from oncontour_core.imaging.geometry import Floats, Mask, compute_bounding_box

SURFACE_TOLERANCES_MM = (1.0, 2.0, 3.0)
PATH_TOLERANCE_MM = 1.0

_ROUNDING_MM = 1e-6
_GRID_TOLERANCE_MM = 0.01


@dataclass(frozen=True)
class SegmentationMetrics:
    """Two empty masks agree fully. If only one is empty, overlaps are 0 and distances infinite."""

    dice: float
    hd95_mm: float
    """The larger of the two directed 95th percentiles of surface distance."""
    hd95_mean_mm: float
    """Their mean, which the TransResSEUnet2.5D paper reports as HD95."""
    assd_mm: float
    surface_dice: dict[float, float]
    """By tolerance in millimetres."""
    added_path_length_mm: float
    """The length of reference outline, slice by slice, that would have to be drawn anew."""
    volume_difference_cc: float
    """Positive where the contour is larger than the reference."""


def compute_dice(contour: Mask, reference: Mask) -> float:
    """Return the volumetric Dice score, 1 for two empty masks. Raises as `compare` does."""
    _check_same_grid(contour, reference)
    total = contour.volume_cc + reference.volume_cc
    intersection_cc = Mask(contour.voxels & reference.voxels, reference.grid).volume_cc
    return 2 * intersection_cc / total if total else 1.0


def compare(contour: Mask, reference: Mask) -> SegmentationMetrics:
    """Return the metrics of `contour` against `reference`.

    Raises `ValueError` if the masks are on different grids.
    """
    dice = compute_dice(contour, reference)
    if (union := contour.voxels | reference.voxels).any():
        box = compute_bounding_box(union)
        contour, reference = contour.crop(box), reference.crop(box)
    forward_mm, backward_mm = _compute_surface_distances_mm(contour, reference)
    distances_mm = np.concatenate([forward_mm, backward_mm])
    percentiles = [
        float(np.percentile(d, 95)) if d[0] < math.inf else math.inf
        for d in (forward_mm, backward_mm)
    ]
    return SegmentationMetrics(
        dice=dice,
        hd95_mm=max(percentiles),
        hd95_mean_mm=sum(percentiles) / 2,
        assd_mm=float(distances_mm.mean()),
        surface_dice={
            mm: float((distances_mm <= mm + _ROUNDING_MM).mean()) for mm in SURFACE_TOLERANCES_MM
        },
        added_path_length_mm=_compute_added_path_length_mm(contour, reference),
        volume_difference_cc=contour.volume_cc - reference.volume_cc,
    )


def extract_surface_points_mm(mask: Mask) -> Floats:
    """Return (n, 3): the centres of the voxels that share a face with the background."""
    return mask.grid.index_to_patient(
        np.argwhere(mask.voxels & ~ndimage.binary_erosion(mask.voxels))
    )


def _compute_surface_distances_mm(contour: Mask, reference: Mask) -> tuple[Floats, Floats]:
    if not (contour.voxels.any() and reference.voxels.any()):
        distance = np.array([math.inf if contour.voxels.any() or reference.voxels.any() else 0.0])
        return distance, distance
    contour_points, reference_points = (
        extract_surface_points_mm(contour),
        extract_surface_points_mm(reference),
    )
    return np.asarray(KDTree(reference_points).query(contour_points)[0]), np.asarray(
        KDTree(contour_points).query(reference_points)[0]
    )


def _compute_added_path_length_mm(contour: Mask, reference: Mask) -> float:
    """After Vaassen et al., Phys Imaging Radiat Oncol 2020."""
    steps = np.array([reference.grid.step_y_mm, reference.grid.step_x_mm])
    total = 0.0
    for contour_pixels, reference_pixels in zip(contour.voxels, reference.voxels, strict=True):
        midpoints, lengths = _compute_segments_mm(reference_pixels, steps)
        contour_midpoints, _ = _compute_segments_mm(contour_pixels, steps)
        if len(contour_midpoints) and len(midpoints):
            lengths = lengths[
                KDTree(contour_midpoints).query(midpoints)[0] > PATH_TOLERANCE_MM + _ROUNDING_MM
            ]
        total += lengths.sum()
    return float(total)


def _compute_segments_mm(pixels: Pixels, steps_yx_mm: Floats) -> tuple[Floats, Floats]:
    """Return the midpoint and the length of each segment of a slice's outlines."""
    rings = [ring @ steps_yx_mm for region in trace_rings(pixels) for ring in region]
    starts = np.concatenate([np.empty((0, 3)), *rings])
    ends = np.concatenate([np.empty((0, 3)), *(np.roll(ring, -1, axis=0) for ring in rings)])
    return (starts + ends) / 2, np.linalg.norm(ends - starts, axis=1)


def _check_same_grid(first: Mask, second: Mask) -> None:
    if not first.grid.is_close_to(second.grid, tolerance_mm=_GRID_TOLERANCE_MM):
        raise ValueError("The masks are on different grids. Resample one of them first.")
