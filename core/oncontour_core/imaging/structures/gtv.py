"""Which ROIs of a structure set are the clinician's GTV. Scoring and training share this rule."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Self

import numpy as np
from numpy.typing import NDArray

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Mask, make_box
from oncontour_core.imaging.structures.labels import StructureSetSummary
from oncontour_core.imaging.structures.roi import is_generated_roi_name, match_roi_names
from oncontour_core.imaging.structures.target_names import (
    TargetKind,
    TargetName,
    has_source_image_suffix,
    parse_target_name,
)

_SAME_LESION_FRACTION = 0.5
"""Two ROIs outline one lesion if they share more than this fraction of the smaller."""
_UNEDITED_DICE = 0.99


class AmbiguousGtvError(UnusableInput):
    """More than one ROI could be the GTV. The message names them."""

    code = "ambiguous_gtv"

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(f"The GTV is ambiguous: it could be {' or '.join(names)}.")


@dataclass(frozen=True)
class GtvRule:
    """A site's ROI name patterns, which take precedence over the standard names."""

    patterns: tuple[str, ...] = ()
    """Names or patterns that are tried in order. All that the first one matches are joined."""
    additional_patterns: tuple[str, ...] = ()
    """Clinicians' ROIs that match any of these are added."""
    patterns_only: bool = False
    """Whether a file in which no pattern matches has no GTV, whatever its names and types."""


@dataclass(frozen=True, eq=False)
class _Shape:
    """A mask that is not empty, with the index of its first voxel in the scan."""

    voxels: NDArray[np.bool_]
    start_zyx: NDArray[np.int_]
    voxel_count: int

    @classmethod
    def from_mask(cls, mask: Mask, grid: Grid) -> Self:
        start_zyx = np.array([side.start for side in grid.locate_crop(mask.grid)])
        return cls(mask.voxels, start_zyx, int(np.count_nonzero(mask.voxels)))

    def measure_overlap(self, other: Self) -> float:
        """The fraction of the smaller shape that is also in the larger."""
        return self._count_shared_voxels(other) / min(self.voxel_count, other.voxel_count)

    def is_copy(self, originals: Iterable[Self]) -> bool:
        return any(
            2 * self._count_shared_voxels(other) / (self.voxel_count + other.voxel_count)
            >= _UNEDITED_DICE
            for other in originals
        )

    def _count_shared_voxels(self, other: Self) -> int:
        start = np.maximum(self.start_zyx, other.start_zyx)
        stop = np.minimum(self.start_zyx + self.voxels.shape, other.start_zyx + other.voxels.shape)
        if (stop <= start).any():
            return 0
        first, second = (
            shape.voxels[make_box(start - shape.start_zyx, stop - shape.start_zyx)]
            for shape in (self, other)
        )
        return int(np.count_nonzero(first & second))


def list_gtv_candidates(summary: StructureSetSummary, rule: GtvRule) -> list[str]:
    """Return the names of the reviewed ROIs that `select_gtv` may read, in the file's order."""
    names = list(dict.fromkeys(summary.reviewed_names))
    if rule.patterns_only and not match_roi_names(names, rule.patterns):
        return []
    patterns = (*rule.patterns, *rule.additional_patterns)
    matched = {name for pattern in patterns for name in match_roi_names(names, [pattern])}
    return [name for name in names if name in matched or _may_be_gtv(name, summary)]


def select_gtv(
    summary: StructureSetSummary,
    rule: GtvRule,
    grid: Grid,
    load_mask: Callable[[str], Mask | None],
    predictions: Sequence[Mask] = (),
) -> list[str]:
    """Return the names of the ROIs whose union is the GTV; none if no candidate is contoured.

    An ROI with one of oncontour's names is taken only for a lesion that no clinician has drawn.
    `load_mask` gives the ROI of a name on a crop of the scan's `grid`, or None if it is empty.
    `predictions` are the lesions that oncontour drew on `grid`, by which a renamed copy is
    recognised. Raises `AmbiguousGtvError` where the names, types and shapes do not decide.
    """
    candidates = list_gtv_candidates(summary, rule)

    @cache
    def load_shape(name: str) -> _Shape | None:
        return _Shape.from_mask(mask, grid) if (mask := load_mask(name)) else None

    def load_shapes(names: Iterable[str]) -> dict[str, _Shape]:
        return {name: shape for name in names if (shape := load_shape(name))}

    matches = (load_shapes(match_roi_names(candidates, [pattern])) for pattern in rule.patterns)
    matched = next(filter(None, matches), {})
    selected, generated = _split_by_author(matched)
    if not selected and (matched or not rule.patterns_only):
        possible = load_shapes(name for name in candidates if _may_be_gtv(name, summary))
        clinical, all_generated = _split_by_author(possible)
        originals = [
            *all_generated.values(),
            *(_Shape.from_mask(mask, grid) for mask in predictions),
        ]
        selected = load_shapes(_select_clinical(clinical, summary, originals))
        generated = generated or all_generated
        if clinical and generated and not selected:
            raise AmbiguousGtvError([*clinical, *generated])
    selected |= _select_generated(generated, selected)
    for pattern in rule.additional_patterns if selected else ():
        selected |= _split_by_author(load_shapes(match_roi_names(candidates, [pattern])))[0]
    return list(selected)


def _split_by_author(shapes: dict[str, _Shape]) -> tuple[dict[str, _Shape], dict[str, _Shape]]:
    """Return the clinicians' ROIs, and those with oncontour's names."""
    generated = {name: shape for name, shape in shapes.items() if is_generated_roi_name(name)}
    return {name: shape for name, shape in shapes.items() if name not in generated}, generated


def _may_be_gtv(name: str, summary: StructureSetSummary) -> bool:
    kind = parse_target_name(name).kind
    if kind == TargetKind.UNKNOWN:
        return name in summary.gtv_typed_names or is_generated_roi_name(name)
    return kind != TargetKind.OTHER


def _select_clinical(
    shapes: dict[str, _Shape], summary: StructureSetSummary, originals: Sequence[_Shape]
) -> list[str]:
    """The best name for each lesion number or, if no name says GTV, the one ROI of type GTV."""
    targets = {name: parse_target_name(name) for name in shapes}
    named = {name: target for name, target in targets.items() if target.kind < TargetKind.TUMOUR}
    if not named:
        typed = [name for name in shapes if name in summary.gtv_typed_names]
        if len(typed) > 1:
            raise AmbiguousGtvError(typed)
        return typed
    selected = _select_for_each_lesion(named)
    # `GTV` beside `GTV1` and `GTV2` is their sum, and so overlaps them.
    has_sum = not named[selected[0]].lesion_number and any(
        target.lesion_number == 1 for target in named.values()
    )
    for first, second in combinations(selected[1:] if has_sum else selected, 2):
        if shapes[first].measure_overlap(shapes[second]) > _SAME_LESION_FRACTION:
            raise AmbiguousGtvError([first, second])
    unedited = [name for name in selected if shapes[name].is_copy(originals)]
    for name in (name for name in named if name not in selected):
        overlapped = [other for other in selected if shapes[name].measure_overlap(shapes[other])]
        is_redrawn = (
            not set(overlapped).isdisjoint(unedited)
            and named[name].kind != TargetKind.INTERNAL_GTV
            and not has_source_image_suffix(name)
            and not shapes[name].is_copy(originals)
        )
        if not overlapped or is_redrawn:
            raise AmbiguousGtvError([*selected, name])
    return selected


def _select_for_each_lesion(targets: dict[str, TargetName]) -> list[str]:
    """In the order of the lesion numbers. A name with no number is of lesion 1."""
    names_by_lesion = defaultdict(list)
    for name, target in targets.items():
        names_by_lesion[target.lesion_number or 1].append(name)
    selected = []
    for _, names in sorted(names_by_lesion.items()):
        best = min(targets[name] for name in names)
        if len(tied := [name for name in names if targets[name] == best]) > 1:
            raise AmbiguousGtvError(tied)
        selected += tied
    return selected


def _select_generated(
    generated: dict[str, _Shape], clinical: dict[str, _Shape]
) -> dict[str, _Shape]:
    """Return the generated lesions, if the clinician drew none or only further ones (`GTVp2`)."""
    if any(parse_target_name(name).lesion_number < 2 for name in clinical):
        return {}
    shapes = {
        name: shape
        for name, shape in generated.items()
        if not any(map(shape.measure_overlap, clinical.values()))
    }
    for first, second in combinations(shapes, 2):  # two results may both have been imported
        is_same_lesion = shapes[first].measure_overlap(shapes[second]) > _SAME_LESION_FRACTION
        if is_same_lesion and not shapes[first].is_copy([shapes[second]]):
            raise AmbiguousGtvError([first, second])
    return shapes
