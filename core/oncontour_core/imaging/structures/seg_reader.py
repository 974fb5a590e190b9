"""The frames of a DICOM Segmentation (PS3.3 A.51) as a mask, each at its own position.

Dimension indices, image references and frame order play no part, since writers get them wrong.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.dataset import Dataset

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.dicom.decoding import check_syntax, decode_frames
from oncontour_core.imaging.dicom.frames import (
    ImagePlane,
    get_frame_attributes,
    get_int,
    get_optional_float,
    read_plane,
)
from oncontour_core.imaging.dicom.parser import get_tag, get_value, read_sequence_items
from oncontour_core.imaging.dicom.slice_sorting import POSITION_TOLERANCE_MM
from oncontour_core.imaging.geometry import Floats, Grid, Mask, compute_unit_normal, is_box_empty
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.limits import DEFAULT_LIMITS

_SLICE_TOLERANCE = 0.25  # slices
_STEP_TOLERANCE = 0.1  # relative
_GAP_FACTOR = 1.5  # steps: a longer interval holds omitted empty frames


@dataclass(frozen=True, eq=False)
class _Frame:
    plane: ImagePlane
    segment_number: int | None
    """None in a label map, whose pixel values are the segment numbers."""
    stated_steps_mm: tuple[float, ...]
    """Slice Thickness and Spacing Between Slices, where present."""


def read_segments(dataset: Dataset, segment_numbers: Collection[int], grid: Grid) -> Mask:
    """Return the union of the segments on `grid`. Call it within `translate_parse_errors`.

    A frame that lies on a slice of `grid` fills that slice alone. A segmentation with a grid of its
    own is resampled. Raises `UnusableInput` if the frames' extent along their normal is unknown.
    """
    frames = _read_frames(dataset)
    shape_yx = get_int(dataset, "Rows"), get_int(dataset, "Columns")
    if min(shape_yx) < 1:
        raise ValueError("it has no rows or no columns")
    if (voxel_count := len(frames) * math.prod(shape_yx)) > 16 * DEFAULT_LIMITS.voxels:
        raise InputTooLargeError(
            f"The segmentation has {voxel_count:,} pixels. Export fewer segments.",
            code="too_many_voxels",
        )
    voxels = np.zeros(grid.shape_zyx, bool)
    slice_indices = _match_slices(frames, shape_yx, grid)
    stacks: dict[int | None, list[tuple[Floats, NDArray[np.bool_]]]] = defaultdict(list)
    for index, pixels in _select_pixels(dataset, frames, shape_yx, segment_numbers):
        plane = frames[index].plane
        if slice_indices is None:
            stacks[frames[index].segment_number].append((plane.origin_mm, pixels))
        elif 0 <= (z := slice_indices[index]) < len(voxels):
            target = grid.crop(np.s_[z : z + 1, :, :])
            step_y, step_x = plane.steps_yx_mm
            source = Grid(plane.origin_mm[None], target.thicknesses_mm, step_y, step_x, shape_yx)
            voxels[z] |= resample_mask(Mask(pixels[None], source), target).voxels[0]
    for stack in stacks.values():
        mask = _stack_frames(stack, frames[0].plane, _find_step_mm(frames))
        box = grid.compute_enclosing_box(mask.grid.compute_corners_mm(), margin=1)
        if not is_box_empty(box):
            voxels[box] |= resample_mask(mask, grid.crop(box)).voxels
    return Mask(voxels, grid)


def _read_frames(dataset: Dataset) -> list[_Frame]:
    segments = read_sequence_items(dataset, "SegmentSequence")
    is_label_map = get_value(dataset, "SegmentationType") == "LABELMAP"
    frames = []
    for attributes in get_frame_attributes(dataset, "SegmentIdentificationSequence"):
        number = get_optional_float(attributes, "ReferencedSegmentNumber")
        if number is None and not is_label_map:
            if len(segments) != 1:
                raise ValueError("a frame has no ReferencedSegmentNumber")
            number = get_int(segments[0], "SegmentNumber")
        keywords = ("SliceThickness", "SpacingBetweenSlices")
        steps = [abs(get_optional_float(attributes, keyword) or 0) for keyword in keywords]
        frames.append(
            _Frame(
                plane=read_plane(attributes),
                segment_number=None if is_label_map or number is None else int(number),
                stated_steps_mm=tuple(step for step in steps if step >= POSITION_TOLERANCE_MM),
            )
        )
    first = frames[0].plane
    if not all(
        first.has_same_orientation(f.plane) and first.has_same_sampling(f.plane) for f in frames
    ):
        raise ValueError("its frames differ in orientation or pixel spacing")
    return frames


def _match_slices(frames: list[_Frame], shape_yx: tuple[int, int], grid: Grid) -> list[int] | None:
    """Return each frame's slice index, or None if the frames form a grid of their own."""
    origins = np.array([frame.plane.origin_mm for frame in frames])
    extent = frames[0].plane.steps_yx_mm * np.subtract(shape_yx, 1)[:, None]
    corners = origins[:, None] + [np.zeros(3), *extent, extent.sum(axis=0)]
    z = grid.patient_to_index(corners)[..., 0]
    indices = np.round(z.mean(axis=1))
    if np.abs(z - indices[:, None]).max() > _SLICE_TOLERANCE:
        return None
    # Frames on every n-th slice are either a coarser grid or separate thin structures.
    stated, step = frames[0].stated_steps_mm, _measure_step_mm(frames)
    is_coarser = (
        bool(stated)
        and math.isclose(min(stated), step, rel_tol=_STEP_TOLERANCE)
        and bool((np.diff(np.unique(indices)) > 1).all())
    )
    return None if is_coarser else [int(index) for index in indices]


def _measure_step_mm(frames: list[_Frame]) -> float:
    """Return the least distance between frame planes; infinite if there is only one."""
    normal = compute_unit_normal(*frames[0].plane.steps_yx_mm)
    steps = np.diff(np.sort([frame.plane.origin_mm @ normal for frame in frames]))
    return float(steps[steps >= POSITION_TOLERANCE_MM].min(initial=np.inf))


def _find_step_mm(frames: list[_Frame]) -> float:
    """The positions decide. Empty frames are omitted, so the stated values bound the result."""
    if not (stated := frames[0].stated_steps_mm):
        raise UnusableInput(
            "The segmentation's frames do not lie on the images' slices, and it states no "
            "SliceThickness. Export it on the grid of the images.",
            code="unknown_slice_thickness",
        )
    step = _measure_step_mm(frames)
    return step if step <= max(stated) * (1 + _STEP_TOLERANCE) else max(stated)


def _stack_frames(
    stack: list[tuple[Floats, NDArray[np.bool_]]], plane: ImagePlane, step_mm: float
) -> Mask:
    """Order (origin, pixels) pairs along the normal, with an empty frame on each side of a run."""
    step_y, step_x = plane.steps_yx_mm
    normal = compute_unit_normal(step_y, step_x)
    stack = sorted(stack, key=lambda frame: float(frame[0] @ normal))
    empty, step = np.zeros_like(stack[0][1]), normal * step_mm
    padded = [(stack[0][0] - step, empty), stack[0]]
    for origin, pixels in stack[1:]:
        previous = padded[-1][0]
        distance = float((origin - previous) @ normal) / step_mm
        if distance * step_mm < POSITION_TOLERANCE_MM:
            raise ValueError("two frames of one segment lie at one position")
        if distance > _GAP_FACTOR + 1:
            padded += [(previous + step, empty), (origin - step, empty)]
        elif distance > _GAP_FACTOR:
            padded.append(((previous + origin) / 2, empty))
        padded.append((origin, pixels))
    padded.append((stack[-1][0] + step, empty))
    origins, planes = (np.array(column) for column in zip(*padded, strict=True))
    return Mask(planes, Grid.from_slices(origins, step_y, step_x, planes.shape[1:]))


def _select_pixels(
    dataset: Dataset,
    frames: list[_Frame],
    shape_yx: tuple[int, int],
    segment_numbers: Collection[int],
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Yield the index and the pixels of each frame that holds a part of the segments."""
    maximum = 1.0
    if get_value(dataset, "SegmentationType") == "FRACTIONAL":
        maximum = get_int(dataset, "MaximumFractionalValue")
    if maximum < 1:
        raise ValueError("its MaximumFractionalValue is 0")
    for index, values in enumerate(_decode_pixels(dataset, len(frames), shape_yx)):
        if (number := frames[index].segment_number) is None:
            pixels = np.isin(values, list(segment_numbers))
        elif number in segment_numbers:
            pixels = values >= maximum / 2
        else:
            continue
        if pixels.any():
            yield index, pixels


def _decode_pixels(
    dataset: Dataset, frame_count: int, shape_yx: tuple[int, int]
) -> Iterator[NDArray[Any]]:
    syntax, bits = dataset.file_meta.TransferSyntaxUID, get_int(dataset, "BitsAllocated")
    check_syntax(syntax, "The segmentation")
    element = dataset.get_item(get_tag("PixelData"), keep_deferred=True)
    if element is None or not element.value:
        raise ValueError("it ends before its pixels")
    if bits not in (1, 8, 16):
        raise ValueError(f"its BitsAllocated is {bits}")
    if bits == 1 and not syntax.is_compressed:
        return _unpack_bits(element.value, frame_count, shape_yx)
    return decode_frames(
        memoryview(element.value),
        syntax,
        (frame_count, *shape_yx),
        bits_allocated=max(bits, 8),
        bits_stored=max(bits, 8),
        pixel_representation=0,
        pixel_vr=element.VR or "OW",
    )


def _unpack_bits(
    data: bytes, frame_count: int, shape_yx: tuple[int, int]
) -> Iterator[NDArray[np.uint8]]:
    """Frames follow each other bit by bit (PS3.5 8.1.1), but some writers pad each to a byte."""
    size = math.prod(shape_yx)
    for stride in (size, math.ceil(size / 8) * 8):
        if 0 <= len(data) - math.ceil(frame_count * stride / 8) < 2:
            break
    else:
        raise ValueError(f"its {len(data):,} bytes of pixels are not {frame_count} frames")
    packed = np.frombuffer(data, np.uint8)
    for index in range(frame_count):
        start, offset = divmod(index * stride, 8)
        bits = np.unpackbits(packed[start : start + size // 8 + 2], bitorder="little")
        yield bits[offset : offset + size].reshape(shape_yx)
