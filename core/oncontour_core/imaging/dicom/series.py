"""A series: one patient's slices in order, each with its own position and UID."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.dicom.duplicates import (
    check_duplicate_pixels,
    check_instance_uids,
    group_by_position,
)
from oncontour_core.imaging.dicom.files import IMAGE_CLASSES
from oncontour_core.imaging.dicom.frames import Frame
from oncontour_core.imaging.dicom.identity import PatientStudyAttributes, read_common_identity
from oncontour_core.imaging.dicom.series_selection import SeriesPattern, select_series
from oncontour_core.imaging.dicom.slice_sorting import (
    check_outlier_frames,
    find_largest_stack,
    sort_slices,
)
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_core.imaging.geometry import Grid
from oncontour_core.limits import DEFAULT_LIMITS, Limits

# PS3.3 C.11.1.1.2. "US" (unspecified) is not here, because converters write it over true HU.
_NOT_HOUNSFIELD = {"OD", "MGML", "Z_EFF", "ED", "EDW", "HU_MOD", "PCT"}


@dataclass(frozen=True, eq=False)
class Series:
    """A validated CT or MR series, sorted along its normal. `read_pixels` decodes it."""

    identity: PatientStudyAttributes
    series_instance_uid: str
    modality: str
    description: str
    frames: list[Frame]
    """One for each slice of the grid."""
    grid: Grid
    ignored_file_counts: dict[str, int]
    """The number of files of each kind that are no part of the series."""
    structure_sets: list[SourceFile]
    """The RT Structure Sets in the same export, which may refer to any series."""


def read_series(
    sources: list[SourceFile],
    *,
    modalities: Collection[str] = ("CT", "MR"),
    series_selector: str | SeriesPattern | None = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Series:
    """Select, validate and sort the scan's slices. Only duplicate slices have their pixels read.

    `series_selector` is a Series Instance UID, a series number or a description. Raises
    `UnusableInput` if a position, a value or the patient is ambiguous, or if `limits` are exceeded.
    """
    candidate, ignored = select_series(
        sources, modalities=modalities, series_selector=series_selector
    )
    ignored_counts = ignored.counts
    check_instance_uids(candidate.frames)
    stack = find_largest_stack(candidate.frames)
    groups = group_by_position(stack)
    unique = [group[0] for group in groups]
    ignored_counts["localiser"] += check_outlier_frames(candidate.frames, stack)
    copy_files = {frame.file for frame in stack} - {frame.file for frame in unique}
    ignored_counts["copy of a slice"] += len(copy_files)
    identity = read_common_identity([frame.file.header for frame in stack])
    if (voxel_count := len(unique) * math.prod(stack[0].shape_yx)) > limits.voxels:
        raise InputTooLargeError(
            f"The series has {voxel_count:,} voxels, and the limit is {limits.voxels:,}. "
            "Send a shorter scan or a coarser reconstruction.",
            code="too_many_voxels",
        )
    _check_pixel_units(stack, candidate.modality)
    check_duplicate_pixels(groups, is_ct=candidate.modality == "CT")
    frames, grid = sort_slices(unique)
    return Series(
        identity=identity,
        series_instance_uid=candidate.series_instance_uid,
        modality=candidate.modality,
        description=candidate.description,
        frames=frames,
        grid=grid,
        ignored_file_counts=dict(+ignored_counts),
        structure_sets=ignored.structure_sets,
    )


def _check_pixel_units(frames: list[Frame], modality: str) -> None:
    """CT must be in Hounsfield units, and all slices of an MR on one scale."""
    needs_rescale = modality == "CT" or any(frame.rescale not in (None, (1, 0)) for frame in frames)
    for frame in frames:
        if (frame_modality := IMAGE_CLASSES[frame.file.sop_class]) != modality:
            problem = f"is {frame_modality} in a series of {modality}"
        elif needs_rescale and frame.rescale is None:
            problem = "has no rescale slope and intercept"
        elif modality == "CT" and frame.rescale_type in _NOT_HOUNSFIELD:
            problem = f"has the rescale type {frame.rescale_type}"
        else:
            continue
        units = "Hounsfield units" if modality == "CT" else "the other slices' units"
        raise UnusableInput(
            f"{frame.file.source.name} {problem}, so its values are not known in {units}. "
            f"Export the conventional {modality} again from the scanner or the archive.",
            code="unknown_pixel_units",
        )
