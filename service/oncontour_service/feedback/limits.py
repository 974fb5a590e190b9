"""The bounds on the memory that structure sets take: for each file, and for all at once."""

import traceback
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Box, Grid, Mask
from oncontour_core.imaging.structures.labels import StructureSet
from oncontour_core.imaging.structures.reading import RoiContours

MAX_POINTS = 2_000_000
MAX_OUTLINES_PER_SLICE = 100
MAX_OUTLINE_PIXELS = 200_000
"""The length of one outline. Filling it takes memory for each row that it crosses."""
MAX_BOX_VOXELS = 2**27
MAX_SURFACE_VOXELS = 2_000_000

_executor = ThreadPoolExecutor(1, "structure-sets")


class NotScoredError(UnusableInput):
    """A structure set is not scored. The message quotes none of it, so it may be audited."""


def submit_serially[T](task: Callable[[], T]) -> Future[T]:
    """Run `task` on the one thread that holds structure sets in memory, in order of submission.

    `task` must read its file itself, so that a queued task holds no content, and must not wait
    for another task.
    """

    def run_task() -> T:
        try:
            return task()
        except Exception as error:
            cause: BaseException | None = error
            while cause:  # a traceback would keep the file and its arrays alive
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise

    return _executor.submit(run_task)


def check_point_count(structure_set: StructureSet, names: Collection[str]) -> None:
    """Raise `NotScoredError` if the ROIs of `names` have more than `MAX_POINTS`. Decodes none."""
    if structure_set.count_points(names) > MAX_POINTS:
        raise NotScoredError(
            f"A structure set's GTVs, or its AI_HINT, may have {MAX_POINTS:,} points in all. "
            "Remove the specks, and send it again.",
            code="too_many_points",
        )


def check_outlines(regions: Sequence[RoiContours], grid: Grid) -> None:
    """Raise `NotScoredError` if the outlines are too many or too long to fill on `grid`."""
    outline_counts: Counter[int] = Counter()
    for outline_mm in (outline for region in regions for outline in region.outlines_mm):
        indices = grid.patient_to_index(outline_mm)
        outline_counts[slice_index := round(indices[0, 0])] += 1
        length_pixels = np.abs(np.diff(indices[:, 1:], axis=0)).max(axis=1).sum()
        if outline_counts[slice_index] > MAX_OUTLINES_PER_SLICE:
            raise NotScoredError(
                f"A GTV may have {MAX_OUTLINES_PER_SLICE} outlines on a slice. "
                "Remove its specks, and send it again.",
                code="too_many_outlines",
            )
        if length_pixels > MAX_OUTLINE_PIXELS:
            raise NotScoredError(
                f"A GTV's outline may be {MAX_OUTLINE_PIXELS:,} pixels long. "
                "Smooth it, and send it again.",
                code="outline_too_long",
            )


def check_boxes(boxes: Sequence[Box]) -> None:
    """Raise `NotScoredError` if `boxes` hold more than `MAX_BOX_VOXELS` together."""
    voxel_count = sum(
        int(np.prod([axis_slice.stop - axis_slice.start for axis_slice in box])) for box in boxes
    )
    if voxel_count > MAX_BOX_VOXELS:
        raise NotScoredError(
            f"The boxes around the contours hold {voxel_count:,} voxels, and the limit is "
            f"{MAX_BOX_VOXELS:,}. Remove the GTV's stray specks, and send it again.",
            code="gtv_extent_too_large",
        )


def check_surface(mask: Mask) -> None:
    """Raise `NotScoredError` if more than `MAX_SURFACE_VOXELS` of `mask` are on its surface."""
    voxel_count = np.count_nonzero(mask.voxels)
    if voxel_count <= MAX_SURFACE_VOXELS:
        return
    if voxel_count - np.count_nonzero(ndimage.binary_erosion(mask.voxels)) > MAX_SURFACE_VOXELS:
        raise NotScoredError(
            f"A GTV may have {MAX_SURFACE_VOXELS:,} voxels on its surface. "
            "Check that the region is the tumour, and send it again.",
            code="gtv_surface_too_large",
        )
