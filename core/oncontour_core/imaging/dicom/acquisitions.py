"""Detects a series whose slices come from several acquisitions or exports of one region."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import IMAGE_CLASSES
from oncontour_core.imaging.dicom.frames import Frame, get_optional_float
from oncontour_core.imaging.dicom.identity import get_raw_value
from oncontour_core.imaging.dicom.parser import get_tag
from oncontour_core.imaging.geometry import Floats

_ROUNDING_MM = 0.18  # positions with one decimal move an oblique step by up to 0.1 * sqrt(3)
_MAX_PASSES = 4
_MIN_PASS_SLICES = 3
_MIN_PERIODS = 3
_OVERLAP_FACTOR = 1.5  # thickness over step, from which alternate slices cover the region alone


def check_one_reconstruction(frames: list[Frame]) -> None:
    """Raise `UnusableInput` if the slices state different series numbers or kernels."""
    headers = [file.header for file in {frame.file for frame in frames}]
    numbers = {get_optional_float([header], "SeriesNumber") for header in headers} - {None}
    tag = get_tag("ConvolutionKernel")
    kernels = {get_raw_value(header, tag).strip().upper() for header in headers} - {b""}
    for name, count in (("SeriesNumber", len(numbers)), ("ConvolutionKernel", len(kernels))):
        if count > 1:
            raise UnusableInput(
                f"The slices have {count} values for {name}, so the series is spliced from "
                "several exports or reconstructions. Export just one of them.",
                code="mixed_reconstructions",
            )


def check_numbering(ordered: list[Frame], steps_mm: Floats) -> None:
    """Raise `UnusableInput` if acquisition or instance numbers show passes over one region.

    `ordered` is sorted along the normal, and `steps_mm` holds the distances between its frames.
    Acquisitions that follow each other are one volume. So are those that alternate by design, as
    in multi-slice MR, whose slices are evenly spaced and do not overlap.
    """
    acquisitions = _get_numbers(ordered, "AcquisitionNumber")
    acquisition_recurrences = _count_recurrences(
        [number for number in acquisitions if number is not None]
    )
    instance_recurrences = _count_recurrences(_label_passes(ordered))
    thickness_mm = np.median([frame.thickness_mm or 0 for frame in ordered])
    is_contiguous = (
        np.ptp(steps_mm) <= _ROUNDING_MM and thickness_mm <= _OVERLAP_FACTOR * steps_mm.mean()
    )
    is_ct = IMAGE_CLASSES[ordered[0].file.sop_class] == "CT"
    alternates = acquisition_recurrences >= len(ordered) // 2 - 1
    if acquisition_recurrences and (
        not (is_contiguous and alternates) or (is_ct and instance_recurrences >= _MIN_PASS_SLICES)
    ):
        raise _make_error("AcquisitionNumber goes back and forth along the scan")
    if instance_recurrences >= _MIN_PASS_SLICES and not is_contiguous:
        raise _make_error("InstanceNumber passes over one region more than once")


def check_step_pattern(steps_mm: Floats) -> None:
    """Raise `UnusableInput` if unequal steps repeat in a cycle, as those of offset passes do."""
    for period in range(2, _MAX_PASSES + 1):
        if len(steps_mm) < period * _MIN_PERIODS:
            break
        windows = np.lib.stride_tricks.sliding_window_view(steps_mm, period * _MIN_PERIODS)
        cycles = windows.reshape(-1, _MIN_PERIODS, period)
        repeats = np.ptp(cycles, axis=1).max(axis=1) <= _ROUNDING_MM
        varies = np.ptp(cycles, axis=2).min(axis=1) > _ROUNDING_MM
        is_cycle = repeats & varies
        # Jitter in the table position forms a short cycle by chance, but not a lasting one.
        is_marked = np.ptp(windows, axis=1) > 0.25 * windows.mean(axis=1)
        if (is_cycle & is_marked).any() or is_cycle.mean() > 0.5:
            cycle = " and ".join(f"{step:.2f}" for step in cycles[is_cycle.argmax(), 0])
            raise _make_error(f"the steps alternate between {cycle} mm")


def _label_passes(ordered: list[Frame]) -> list[int]:
    """Return each frame's pass according to the instance numbers; empty if they show none."""
    numbers = _get_numbers(ordered, "InstanceNumber")
    if None in numbers or ordered[0].number is not None:
        return []
    counts: Counter[float | None] = Counter()
    labels = []
    for number in numbers:  # passes that each count from 1
        labels.append(counts[number])
        counts[number] += 1
    if len(counts) == len(numbers):  # one count through all passes: each reversal starts a pass
        order = np.argsort(np.array(numbers, float))
        start, direction, label = 0, 0, 0
        for rank, move in enumerate(np.sign(np.diff(order)), start=1):
            if rank - start > 1 and move != direction:
                start, label = rank, label + 1
            direction, labels[order[rank]] = move, label
    sizes = Counter(labels)
    is_plausible = len(sizes) <= _MAX_PASSES and min(sizes.values()) >= _MIN_PASS_SLICES
    return labels if is_plausible else []


def _get_numbers(frames: list[Frame], keyword: str) -> list[float | None]:
    return [get_optional_float([frame.file.header], keyword) for frame in frames]


def _count_recurrences(labels: Sequence[float]) -> int:
    """Count how often a label comes back after another one."""
    return len(list(groupby(labels))) - len(set(labels))


def _make_error(evidence: str) -> UnusableInput:
    return UnusableInput(
        f"The series interleaves or splices several acquisitions: {evidence}. The patient may "
        "have moved between them. Export a single acquisition.",
        code="mixed_acquisitions",
    )
