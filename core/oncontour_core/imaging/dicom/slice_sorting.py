"""Validation and sorting of the frames of one series."""

from collections import Counter

import numpy as np
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.acquisitions import (
    check_numbering,
    check_one_reconstruction,
    check_step_pattern,
)
from oncontour_core.imaging.dicom.frames import Frame, get_optional_float, is_secondary
from oncontour_core.imaging.geometry import Floats, Grid, compute_unit_normal

POSITION_TOLERANCE_MM = 0.02

_MAX_OUTLIER_FRACTION = 0.1
_MAX_OUTLIERS = 3
_MAX_LOCALISER_COSINE = np.cos(np.radians(45))
_GAP_FACTOR = 1.75
# A new slice spacing must persist for 4 intervals, or it counts as missing slices.
_MEDIAN_FILTER_SIZE = 7


def find_largest_stack(frames: list[Frame]) -> list[Frame]:
    """Return the frames with the most common orientation, matrix and pixel spacing."""
    layouts = [(f.shape_yx, f.plane.directions, f.plane.spacing_yx_mm) for f in frames]
    reference = frames[layouts.index(Counter(layouts).most_common(1)[0][0])]
    return [frame for frame in frames if _describe_difference(frame, reference) is None]


def check_outlier_frames(frames: list[Frame], stack: list[Frame]) -> int:
    """Return the number of `frames` outside `stack`, all unmarked localisers or screenshots.

    Raises `UnusableInput` (`inconsistent_geometry`) for any other, since it could be a slice.
    """
    members = set(stack)
    outliers = [frame for frame in frames if frame not in members]
    distinct_count = len({(outlier.sop_instance_uid, outlier.number) for outlier in outliers})
    are_few = distinct_count <= min(_MAX_OUTLIERS, max(1, _MAX_OUTLIER_FRACTION * len(stack)))
    for outlier in outliers:
        is_rotated = abs(_get_normal(outlier) @ _get_normal(stack[0])) < _MAX_LOCALISER_COSINE
        is_screenshot = is_secondary(outlier.file) and not is_secondary(stack[0].file)
        if not (are_few and (is_rotated or is_screenshot)):
            raise UnusableInput(
                f"The images of the series differ in {_describe_difference(outlier, stack[0])} "
                f"(for example {stack[0].file.source.name} and {outlier.file.source.name}), so "
                "they are not one volume. Export a single reconstruction.",
                code="inconsistent_geometry",
            )
    return len(outliers)


def compute_depths_mm(stack: list[Frame]) -> Floats:
    """Return each frame's position along the normal of the first frame."""
    return np.array([frame.plane.origin_mm for frame in stack]) @ _get_normal(stack[0])


def sort_slices(stack: list[Frame]) -> tuple[list[Frame], Grid]:
    """Return `stack` sorted along its normal, and its grid. Only positions decide the order.

    Raises `UnusableInput` for duplicate positions, missing slices or mixed acquisitions.
    """
    ordered = [stack[index] for index in np.argsort(compute_depths_mm(stack), kind="stable")]
    steps = np.diff(compute_depths_mm(ordered))
    if len(duplicates := np.flatnonzero(steps < POSITION_TOLERANCE_MM)):
        first, second = (ordered[duplicates[0] + n].file.source.name for n in (0, 1))
        raise UnusableInput(
            f"Two images lie at one position ({first} and {second}). The series mixes several "
            "phases, echoes or reconstructions. Export just one of them.",
            code="duplicate_position",
        )
    check_one_reconstruction(ordered)
    if len(steps):
        check_numbering(ordered, steps)
        multiples = steps / steps.min()
        if not np.allclose(multiples, multiples.round(), atol=0.05):  # else slices are missing
            check_step_pattern(steps)
        _check_complete(ordered, steps)
        check_step_pattern(steps)
    origins = np.array([frame.plane.origin_mm for frame in ordered])
    step_y, step_x = ordered[0].plane.steps_yx_mm
    return ordered, Grid.from_slices(origins, step_y, step_x, ordered[0].shape_yx)


def _check_complete(ordered: list[Frame], steps: Floats) -> None:
    """Refuse a long step, unless that spacing persists or the slice thickness grows with it."""
    if len(steps) < 2:
        return
    expected_steps = ndimage.median_filter(steps, _MEDIAN_FILTER_SIZE, mode="mirror")
    if len(steps) < _MEDIAN_FILTER_SIZE:
        expected_steps[:] = np.sort(steps)[(len(steps) - 1) // 2]
    gaps = (steps > _GAP_FACTOR * expected_steps) & ~_match_steps_to_thickness(ordered, steps)
    if not gaps.any() and (gaps := _find_numbering_gaps(ordered, steps)).any():
        expected_steps[:] = steps.min()
    if gaps.any():
        missing_count = int((np.round(steps / expected_steps) - 1)[gaps].sum())
        axis = int(np.abs(_get_normal(ordered[0])).argmax())
        low, high = sorted(ordered[gaps.argmax() + n].plane.origin_mm[axis] for n in (0, 1))
        raise UnusableInput(
            f"{missing_count} {'slice is' if missing_count == 1 else 'slices are'} missing, "
            f"{'first ' if gaps.sum() > 1 else ''}"
            f"between {'xyz'[axis]} = {low:.1f} and {high:.1f} mm. "
            "Send the complete series again.",
            code="missing_slices",
        )


def _match_steps_to_thickness(ordered: list[Frame], steps: Floats) -> np.ndarray:
    thicknesses = np.array([frame.thickness_mm or 0 for frame in ordered])
    if thicknesses.min() <= 0:
        return np.zeros(len(steps), bool)
    pitch = steps / ((thicknesses[1:] + thicknesses[:-1]) / 2)
    return np.asarray(pitch <= 1.25 * np.sort(pitch)[(len(pitch) - 1) // 2])


def _find_numbering_gaps(ordered: list[Frame], steps: Floats) -> np.ndarray:
    """Return the long steps at which the instance numbers skip by the same multiple."""
    multiples = steps / steps.min()
    if multiples.max() < _GAP_FACTOR:
        return np.zeros(len(steps), bool)
    numbers = [get_optional_float([frame.file.header], "InstanceNumber") or 0 for frame in ordered]
    is_consistent = np.allclose(np.abs(np.diff(numbers)), multiples, atol=0.05)
    return np.asarray((multiples > _GAP_FACTOR) & is_consistent)


def _describe_difference(frame: Frame, other: Frame) -> str | None:
    if not frame.plane.has_same_orientation(other.plane):
        return "orientation"
    if frame.shape_yx != other.shape_yx:
        return "rows and columns"
    return None if frame.plane.has_same_sampling(other.plane) else "pixel spacing"


def _get_normal(frame: Frame) -> Floats:
    return compute_unit_normal(*frame.plane.steps_yx_mm)
