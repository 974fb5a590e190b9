"""Evidence in the headers that a series lacks slices, short of a gap that the reader refuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from oncontour_core.imaging.dicom.frames import Frame, get_optional_float
from oncontour_core.imaging.geometry import Floats, compute_unit_normal

DEPTH_TOLERANCE_MM = 0.1
"""Exports round positions to as little as one decimal."""

_GAP_FACTOR = 1.75
_MAX_OVERLAP_FACTOR = 3.5  # slice thickness over step, in an overlapping reconstruction
_MAX_STRIDE = 4  # of the instance numbers, where the slice thickness is unknown
_MAX_FIRST_NUMBER = 2  # a localiser may be instance 1
_NUMBER_BLOCK = 100  # some archives number each series from 101, 1001 or 2000


@dataclass(frozen=True, slots=True)
class SlicePosition:
    """Where one slice lies in its series."""

    depth_mm: float
    """Along the slice's normal."""
    thickness_mm: float | None
    instance_number: float | None
    """None for a frame of a multi-frame image."""

    @classmethod
    def from_frame(cls, frame: Frame) -> Self:
        """Read the position from `frame`'s header."""
        depth_mm = float(frame.plane.origin_mm @ compute_unit_normal(*frame.plane.steps_yx_mm))
        number = None if frame.number else get_optional_float([frame.file.header], "InstanceNumber")
        thickness_mm = frame.thickness_mm if (frame.thickness_mm or 0) > 0 else None
        return cls(depth_mm, thickness_mm, number)


def describe_sparse_slices(positions: Sequence[SlicePosition]) -> str | None:
    """Return a sentence of evidence that slices are missing between `positions`, or None."""
    ordered = sorted(positions, key=lambda position: position.depth_mm)
    steps_mm = np.diff([position.depth_mm for position in ordered])
    if not len(steps_mm):
        return None
    thicknesses_mm = np.array([position.thickness_mm for position in ordered], float)
    covered_mm = np.maximum(thicknesses_mm[1:], thicknesses_mm[:-1])  # NaN where unknown
    if (is_sparse := steps_mm >= _GAP_FACTOR * covered_mm).any():
        index = is_sparse.argmax()
        return f"Slices of {covered_mm[index]:g} mm thickness lie {steps_mm[index]:.3g} mm apart."
    numbers = np.array([position.instance_number for position in ordered], float)
    if skipped_count := _count_skipped_numbers(numbers, steps_mm, covered_mm):
        return f"{skipped_count} instance numbers between the slices are absent."
    return None


def describe_late_start(positions: Sequence[SlicePosition]) -> str | None:
    """Return a sentence of evidence that the series' first slices are missing, or None."""
    numbers = {position.instance_number for position in positions}
    first_number = min((number or 0 for number in numbers), default=0)
    is_block_start = first_number % _NUMBER_BLOCK in (0, 1)
    if len(numbers) < len(positions) or first_number <= _MAX_FIRST_NUMBER or is_block_start:
        return None
    return f"The instance numbers start at {first_number:g}."


def may_lack_slices(positions: Sequence[SlicePosition]) -> bool:
    """Return whether further slices are likely: there is only one, a gap, or other evidence."""
    steps_mm = np.diff(np.sort([position.depth_mm for position in positions]))
    if not len(steps_mm := steps_mm[steps_mm > DEPTH_TOLERANCE_MM]):
        return True
    # Against both neighbours, since a scan may change its step once and for all.
    padded_mm = np.pad(steps_mm, 1, mode="reflect")
    has_gap = (steps_mm > _GAP_FACTOR * np.maximum(padded_mm[2:], padded_mm[:-2])).any()
    return bool(has_gap or describe_sparse_slices(positions) or describe_late_start(positions))


def _count_skipped_numbers(numbers: Floats, steps_mm: Floats, thicknesses_mm: Floats) -> int:
    """Count absent instance numbers, if the positions have a gap for each of them."""
    strides = np.diff(numbers) * np.sign(numbers[-1] - numbers[0])
    if not (strides >= 1).all():  # also where a number is NaN
        return 0
    full_steps_mm = steps_mm / strides
    if not np.allclose(full_steps_mm, np.median(full_steps_mm), rtol=0.15):
        return 0
    if np.isnan(thicknesses_mm).any():
        is_plausible = strides.min() <= _MAX_STRIDE
    else:
        is_plausible = np.median(thicknesses_mm / full_steps_mm) <= _MAX_OVERLAP_FACTOR
    return int((strides - 1).sum()) if is_plausible else 0
