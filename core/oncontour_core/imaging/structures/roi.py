"""Regions of interest, the names that results give them (AAPM TG-263), and name matching."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from oncontour_core.imaging.geometry import Grid, Mask

NONE_FOUND_ROI_NAME = "AI_NONE_FOUND"
NONE_FOUND_CHECK_ROI_NAME = "AI_NONE_CHECK"
REFUSED_ROI_NAME = "AI_REFUSED"
FAILED_ROI_NAME = "AI_FAILED"

_SEPARATORS = r"[\s_.\-^]"
_GENERATED_NAME = re.compile(
    # A planning system may replace the caret, and numbers a name that it imports twice.
    rf"({_SEPARATORS}AI(_CHECK)?|^AI_(NONE_FOUND|NONE_CHECK|REFUSED|FAILED|HINT))"
    rf"({_SEPARATORS}?\(?\d{{1,2}}\)?)?$",
    re.IGNORECASE,
)


def format_lesion_name(structure: str, number: int, *, needs_review: bool) -> str:
    """Return the ROI name of lesion `number` (from 1): `GTVp^AI`, `GTVp2^AI_CHECK` and so on."""
    return f"{structure}{number if number > 1 else ''}^AI{'_CHECK' if needs_review else ''}"


def normalise_roi_name(name: str) -> str:
    """Return `name` case-folded and without separators, except within a pattern's brackets."""
    return re.sub(rf"{_SEPARATORS}(?![^\[]*\])", "", name).casefold()


def match_roi_names(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    """Return the `names` that match the first glob of `patterns` that matches any.

    Case and separators are ignored, and a name always matches itself.
    """
    for pattern in map(normalise_roi_name, patterns):
        if matches := [
            name
            for name in names
            if normalise_roi_name(name) == pattern or fnmatchcase(normalise_roi_name(name), pattern)
        ]:
            return matches
    return []


def complete_roi_name(names: Collection[str], prefix: str) -> str | None:
    """Return the name that is `prefix` plus further words, or None unless there is exactly one."""
    completions = {
        normalise_roi_name(name): name
        for name in names
        for separator in re.finditer(_SEPARATORS, name)
        if normalise_roi_name(name[: separator.start()]) == normalise_roi_name(prefix)
    }
    return next(iter(completions.values())) if len(completions) == 1 else None


def is_generated_roi_name(name: str) -> bool:
    """Return whether `name` is one that oncontour writes, even after import and export."""
    return bool(_GENERATED_NAME.search(name))


@dataclass(frozen=True, eq=False)
class Roi:
    """A named region of interest, as a mask."""

    name: str
    mask: Mask | None
    """On a crop of the series' grid. None where the region is empty."""
    description: str = ""
    interpreted_type: str = "GTV"
    """The RT ROI Interpreted Type to write, such as GTV, CTV, PTV or ORGAN."""


def union(rois: list[Roi], grid: Grid) -> Mask:
    """Return the union of `rois` on the whole of `grid`, which their masks are crops of."""
    voxels = np.zeros(grid.shape_zyx, bool)
    for roi in rois:
        if roi.mask is not None:
            voxels[grid.locate_crop(roi.mask.grid)] |= roi.mask.voxels
    return Mask(voxels, grid)
