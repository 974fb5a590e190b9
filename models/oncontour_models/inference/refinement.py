"""The refiner's outline of each candidate, location or corrected lesion, in its own window."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from oncontour_core.imaging.geometry import Floats, Image, Mask, compute_bounding_box
from oncontour_core.imaging.prompts import BoxPrompt, LocationPrompt, Prompt
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.postprocessing import (
    ConnectedComponent,
    Finding,
    compute_confidence,
    compute_rank_score,
    find_components,
    get_drop_reason,
    measure_dice,
    measure_overlap_cc,
    select_component,
)
from oncontour_models.inference.preprocessing import NormalisedScan
from oncontour_models.inference.refiner import Refiner, RefinerWindow

ComponentSelector = Callable[[Image], list[ConnectedComponent]]
"""From a window's log-odds to the components that make up the lesion."""

_CONTEXT_MM = 8  # on each side of a lesion
_GROWTH_MM = 15  # added to each side of a lesion that leaves its window
_MAX_ZOOM = 2.5
_MAX_WINDOW_COUNT = 3
_MIN_COVERED_FRACTION = 0.5
_FULL_SUPPORT_DICE = 0.7  # between the stages, whose grids and edges differ even on a true lesion


def outline_lesion(
    refiner: Refiner,
    scan: NormalisedScan,
    extent_mm: Floats,
    select: ComponentSelector,
    prompts: Sequence[Prompt] = (),
) -> list[ConnectedComponent]:
    """Return the components that `select` takes from a window around the (n, 3) `extent_mm`.

    A lesion that is wider than the window, or truncated, gets a coarser one. Each component's
    `agreement` is its Dice between the plain and the mirrored pass, where the task has mirrors.
    """
    for _ in range(_MAX_WINDOW_COUNT):
        low, high = extent_mm.min(axis=0), extent_mm.max(axis=0)
        window = refiner.extract_window(
            scan, (low + high) / 2, _choose_zoom(refiner, high - low), prompts
        )
        unmirrored = refiner.predict(window)
        components = select(unmirrored)
        truncated = [
            component.mask for component in components if _is_truncated(component.mask, window)
        ]
        if not truncated:
            break
        extent_mm = np.vstack([mask.compute_extent_mm(margin_mm=_GROWTH_MM) for mask in truncated])
    if not components or not refiner.task.mirrors:
        return components
    mirrored = refiner.predict(window, mirrored=True)
    mirrored_components = select(mirrored)
    overlap_cc = sum(
        measure_overlap_cc(first.mask, second.mask)
        for first in components
        for second in mirrored_components
    )
    total_cc = sum(component.mask.volume_cc for component in components + mirrored_components)
    agreement = min(2 * overlap_cc / total_cc, 1)
    averaged = select(Image((unmirrored.voxels + mirrored.voxels) / 2, window.grid))
    return [replace(component, agreement=agreement) for component in averaged]


def refine_candidates(
    refiner: Refiner,
    scan: NormalisedScan,
    candidates: list[ConnectedComponent],
    anatomy: Anatomy,
    task: Task,
) -> tuple[list[ConnectedComponent], list[Finding]]:
    """Return the refiner's components for the detector's `candidates`, and the dropped candidates.

    `task` is the detector's. A component's `agreement` includes that between the two stages.
    """
    (structure,) = task.structures
    settings = task.get_clean_up(structure)
    components: list[ConnectedComponent] = []
    dropped, remaining_count = [], task.refiner.max_candidates if task.refiner else 0
    for candidate in sorted(candidates, key=compute_rank_score, reverse=True):
        mask = candidate.mask
        covered_cc = sum(measure_overlap_cc(mask, component.mask) for component in components)
        if covered_cc >= _MIN_COVERED_FRACTION * mask.volume_cc:
            continue
        reason = get_drop_reason(mask, anatomy, settings)
        if not reason and not remaining_count:
            reason = "other candidates rank higher"
        if not reason:
            remaining_count -= 1
            select = _select_by_overlap(refiner, mask)
            outlined = outline_lesion(refiner, scan, mask.compute_extent_mm(), select)
            reason = None if outlined else "the refiner rejected it"
            for component in outlined:
                if not any(measure_overlap_cc(component.mask, other.mask) for other in components):
                    support = min(measure_dice(mask, component.mask) / _FULL_SUPPORT_DICE, 1)
                    components.append(replace(component, agreement=component.agreement * support))
        if reason:
            confidence = compute_confidence(candidate, settings)
            dropped.append(Finding(structure, mask, confidence, reason))
    return components, dropped


def refine_at_location(
    refiner: Refiner,
    scan: NormalisedScan,
    location: LocationPrompt,
    automatic: Sequence[ConnectedComponent] = (),
) -> list[ConnectedComponent]:
    """Return the one component that `location` selects, or none.

    A point in or beside an `automatic` component selects it. The refiner sees a box as a prompt.
    """
    if location.is_point and (component := select_component(list(automatic), location)):
        return [component]
    return outline_lesion(
        refiner,
        scan,
        location.compute_corners_mm(),
        lambda log_odds: find_components([log_odds], refiner.task, location),
        [] if location.is_point else [BoxPrompt(location)],
    )


def _select_by_overlap(refiner: Refiner, candidate: Mask) -> ComponentSelector:
    def select(log_odds: Image) -> list[ConnectedComponent]:
        components = find_components([log_odds], refiner.task)
        overlaps_cc = [measure_overlap_cc(component.mask, candidate) for component in components]
        return [components[int(np.argmax(overlaps_cc))]] if any(overlaps_cc) else []

    return select


def _choose_zoom(refiner: Refiner, size_xyz_mm: Floats) -> float:
    window_mm = np.multiply(refiner.task.window_zyx, refiner.task.spacing_zyx_mm)
    zoom = ((size_xyz_mm[::-1] + 2 * _CONTEXT_MM) / window_mm).max()
    return float(np.clip(np.ceil(10 * zoom) / 10, 1, _MAX_ZOOM))


def _is_truncated(mask: Mask, window: RefinerWindow) -> bool:
    """Return whether `mask` touches a side of the window that is not the end of the scan."""
    lattice = window.lattice
    lesion_box, valid_box = (
        lattice.locate_crop(mask.grid.crop(compute_bounding_box(mask.voxels))),
        lattice.locate_crop(window.grid),
    )
    return any(
        0 < lesion_side.start == side.start or lesion_side.stop == side.stop < size
        for lesion_side, side, size in zip(lesion_box, valid_box, lattice.shape_zyx, strict=True)
    )
