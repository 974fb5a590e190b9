"""Slices that an export holds more than once, under one SOP Instance UID or under several."""

import hashlib
import math
from collections import defaultdict

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.decoding import decode_slices, group_by_file, rescale_into
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_core.imaging.dicom.frames import Frame, get_optional_float
from oncontour_core.imaging.dicom.slice_sorting import (
    POSITION_TOLERANCE_MM,
    compute_depths_mm,
    find_largest_stack,
)


def check_instance_uids(frames: list[Frame]) -> None:
    """Raise `UnusableInput` if one SOP Instance UID names two image planes."""
    first_by_key: dict[tuple[str, int | None], Frame] = {}
    for frame in frames:
        first = first_by_key.setdefault((frame.sop_instance_uid, frame.number), frame)
        if first is not frame and (
            not _share_origin(first, frame) or len(find_largest_stack([first, frame])) == 1
        ):
            raise _make_conflict_error(first, frame)


def group_by_position(stack: list[Frame]) -> list[list[Frame]]:
    """Return the frames at each position, with the one that represents the slice first.

    That has the lowest Instance Number, then the lowest UID, so that file names play no part.
    """
    groups: list[list[Frame]] = []
    for index in np.argsort(compute_depths_mm(stack), kind="stable"):
        if groups and _share_origin(groups[-1][0], stack[index]):
            groups[-1].append(stack[index])
        else:
            groups.append([stack[index]])
    return [sorted(group, key=_get_rank) if len(group) > 1 else group for group in groups]


def check_duplicate_pixels(groups: list[list[Frame]], *, is_ct: bool) -> None:
    """Decode the frames that share a position, and raise `UnusableInput` if their values differ."""
    repeated = [(z, frame) for z, group in enumerate(groups) if len(group) > 1 for frame in group]
    seen: dict[int, dict[bytes, Frame]] = defaultdict(dict)
    for slices in group_by_file(repeated):
        with translate_parse_errors(slices[0][1].file.source.name):
            for z, frame, pixels in decode_slices(slices):
                values = np.empty(pixels.shape, np.float32)
                rescale_into(values, pixels, frame, is_ct=is_ct)
                seen[z].setdefault(hashlib.sha256(values.data).digest(), frame)
                if len(seen[z]) > 1:
                    raise _make_conflict_error(*seen[z].values())


def _share_origin(first: Frame, second: Frame) -> bool:
    return math.dist(first.plane.origin_mm, second.plane.origin_mm) <= POSITION_TOLERANCE_MM


def _get_rank(frame: Frame) -> tuple[float, int, str]:
    number = get_optional_float([frame.file.header], "InstanceNumber")
    uid = frame.sop_instance_uid
    return math.inf if number is None else number, len(uid), uid


def _make_conflict_error(first: Frame, second: Frame) -> UnusableInput:
    names = " and ".join(sorted(frame.file.source.name for frame in (first, second)))
    if (first.sop_instance_uid, first.number) == (second.sop_instance_uid, second.number):
        return UnusableInput(
            f"Two different images have one SOP Instance UID ({names}), so a contour could not "
            "name its own. Export the series again.",
            code="duplicate_instance_uid",
        )
    return UnusableInput(
        f"Two images lie at one position ({names}), and their pixels differ. The series mixes "
        "several exports, phases, echoes or reconstructions. Export just one of them.",
        code="duplicate_position",
    )
