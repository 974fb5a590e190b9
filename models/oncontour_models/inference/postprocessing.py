"""From the network's log-odds to connected components, and then to lesions on the scan's grid."""

from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit, logit

from oncontour_core.imaging.geometry import (
    Floats,
    Grid,
    Image,
    Mask,
    compute_bounding_box,
    expand_box,
    is_box_empty,
)
from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_core.imaging.resampling import resample_image
from oncontour_models.bundles.manifest import CleanUp, Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.preprocessing import get_preprocessor

BOX_TOLERANCE_MM = 3
"""How far a lesion may reach beyond a box."""
MAX_LOCATION_DISTANCE_MM = 20
"""How far from a lesion a point may be."""
MAX_LESIONS = 99

_MIN_PROMPTED_PROBABILITY = 0.02
_EXCLUDED_LOG_ODDS = -6
_LOG_ODDS_BELOW_PEAK = 2.0
_MAX_LOG_ODDS = 6  # larger values would shift the interpolated edge into the next voxel


@dataclass(frozen=True, eq=False)
class ConnectedComponent:
    """One 26-connected set of voxels at which a structure exceeds its threshold."""

    structure_index: int
    grid: Grid
    """The bounding box of the component, with a margin of two voxels."""
    logit_margins: list[NDArray[np.float32]]
    """Its structure's log-odds against each other class."""
    labels: NDArray[np.signedinteger]
    """The labels of all components, on `grid`."""
    label_value: int
    logit_threshold: float
    agreement: float = 1
    """From 0 to 1: how well independent passes over the component agree."""

    @cached_property
    def mask(self) -> Mask:
        """The component's voxels, on `grid`."""
        return Mask(self.labels == self.label_value, self.grid)

    @cached_property
    def probability(self) -> float:
        """The mean probability of its voxels."""
        return float(
            expit(reduce(np.minimum, self.logit_margins)[self.mask.voxels].astype(float)).mean()
        )

    @property
    def raw_confidence(self) -> float:
        """The value that a calibration maps to the expected Dice."""
        return self.probability * self.agreement


def list_points_mm(mask: Mask) -> Floats:
    """Return (n, 3): the centre of each of the mask's voxels."""
    return mask.grid.index_to_patient(np.argwhere(mask.voxels))


def measure_overlap_cc(first: Mask, second: Mask) -> float:
    """Return the volume that two masks share. They may lie on different grids."""
    indices = np.rint(second.grid.patient_to_index(list_points_mm(first))).astype(int)
    is_inside = ((indices >= 0) & (indices < second.grid.shape_zyx)).all(axis=1)
    return (
        first.volume_cc
        * np.count_nonzero(second.voxels[*indices[is_inside].T])
        / max(len(indices), 1)
    )


def measure_dice(first: Mask, second: Mask) -> float:
    """Return the Dice of two masks that may lie on different grids; 0 if both are empty."""
    return min(
        2 * measure_overlap_cc(first, second) / max(first.volume_cc + second.volume_cc, 1e-9), 1
    )


def find_components(
    fields: list[Image], task: Task, location: LocationPrompt | None = None
) -> list[ConnectedComponent]:
    """Return the components of each structure in `fields`, the log-odds of each class.

    With a `location`, return only the component that it selects, which may be below the threshold.
    """
    thresholds = [float(logit(task.get_clean_up(name).threshold)) for name in task.structures]
    if location is None:
        return _label_components(fields, thresholds)
    if not location.is_point:
        fields = [_restrict_to_box(field, location) for field in fields]
    for logit_thresholds in (
        thresholds,
        [_compute_local_threshold(fields, location)] * len(thresholds),
    ):
        if component := select_component(_label_components(fields, logit_thresholds), location):
            return [component]
    return []


def select_component(
    components: list[ConnectedComponent], location: LocationPrompt
) -> ConnectedComponent | None:
    """Return the component at `location`; None if none is within `MAX_LOCATION_DISTANCE_MM`."""
    # Summed over voxels, so a tumour a few millimetres away outranks a tiny, nearer component.
    proximities = [_compute_proximity(component, location) for component in components]
    return components[int(np.argmax(proximities))] if any(proximities) else None


def _label_components(fields: list[Image], thresholds: list[float]) -> list[ConnectedComponent]:
    components = []
    for structure_index, (field, threshold) in enumerate(zip(fields, thresholds, strict=False)):
        class_margins = (field.voxels - other.voxels for other in fields if other is not field)
        margins = [field.voxels, *class_margins]
        if (foreground := reduce(np.minimum, margins) >= threshold).any():
            foreground_box = compute_bounding_box(foreground, margin=2)
            grid = field.grid.crop(foreground_box)
            labels, _ = ndimage.label(foreground[foreground_box], np.ones((3, 3, 3)))
            for label_value, label_box in enumerate(ndimage.find_objects(labels), start=1):
                box = expand_box(label_box or (), 2, labels.shape)  # every label has voxels
                cropped_margins = [margin[foreground_box][box] for margin in margins]
                components.append(
                    ConnectedComponent(
                        structure_index,
                        grid.crop(box),
                        cropped_margins,
                        labels[box],
                        label_value,
                        threshold,
                    )
                )
    return components


def _compute_proximity(component: ConnectedComponent, location: LocationPrompt) -> float:
    distances_mm = location.compute_distances_mm(list_points_mm(component.mask))
    return float(np.exp(-distances_mm[distances_mm <= MAX_LOCATION_DISTANCE_MM] / 3).sum())


def _compute_local_threshold(fields: list[Image], location: LocationPrompt) -> float:
    """Return log-odds just below the maximum around `location`, for a faint lesion."""
    corners_mm = location.compute_corners_mm(margin_mm=MAX_LOCATION_DISTANCE_MM / 2)
    peak = max(
        field.voxels[field.grid.compute_enclosing_box(corners_mm)].max(initial=-np.inf)
        for field in fields
    )
    return max(float(peak) - _LOG_ODDS_BELOW_PEAK, float(logit(_MIN_PROMPTED_PROBABILITY)))


def _restrict_to_box(field: Image, box: LocationPrompt) -> Image:
    voxels, candidates = field.voxels.copy(), field.voxels > _EXCLUDED_LOG_ODDS
    excluded = box.excludes_points(
        field.grid.index_to_patient(np.argwhere(candidates)), tolerance_mm=BOX_TOLERANCE_MM
    )
    voxels[candidates] = np.where(excluded, _EXCLUDED_LOG_ODDS, voxels[candidates])
    return Image(voxels, field.grid)


@dataclass(frozen=True, eq=False)
class Finding:
    """A lesion of one structure, or a candidate that was dropped for `drop_reason`."""

    structure: str
    mask: Mask
    """A lesion's is on a crop of the scan's grid; a dropped one's may be on the model's."""
    confidence: float
    drop_reason: str | None = None


def find_lesions(
    components: list[ConnectedComponent],
    scan_grid: Grid,
    anatomy: Anatomy,
    task: Task,
    *,
    is_prompted: bool = False,
) -> list[Finding]:
    """Return a finding for each component, highest rank first.

    Each is resampled onto `scan_grid` or dropped by its structure's settings. If `is_prompted`, no
    rule on size, position or confidence applies.
    """
    findings: list[Finding] = []
    kept_structures: list[int] = []
    for component in sorted(components, key=compute_rank_score, reverse=True):
        settings = task.get_clean_up(task.structures[component.structure_index])
        mask, confidence, reason = component.mask, compute_confidence(component, settings), None
        if not is_prompted:
            reason = _apply_drop_rules(
                mask,
                confidence,
                anatomy,
                settings,
                is_secondary=component.structure_index in kept_structures,
            )
        if reason is None and len(kept_structures) == MAX_LESIONS:
            reason = f"{MAX_LESIONS} others are likelier"
        if reason is None:
            if (resampled := resample_component(component, scan_grid, task)) is None:
                reason = "it falls between the slices"
            else:
                mask = resampled
                kept_structures.append(component.structure_index)
        findings.append(
            Finding(task.structures[component.structure_index], mask, confidence, reason)
        )
    return findings


def compute_rank_score(component: ConnectedComponent) -> float:
    """Return the score that orders candidates; it rises with probability and volume."""
    return float(logit(min(component.probability, 0.999)) + np.log(component.mask.volume_cc))


def compute_confidence(component: ConnectedComponent, settings: CleanUp) -> float:
    """Return the component's calibrated confidence, from 0 to 1."""
    calibration = settings.calibration
    return float(expit(calibration.slope * logit(component.raw_confidence) + calibration.intercept))


def get_drop_reason(mask: Mask, anatomy: Anatomy, settings: CleanUp) -> str | None:
    """Return why a mask of this size and position is no lesion, or None if it may be one."""
    if mask.volume_cc < settings.min_volume_cc:
        return f"it is smaller than {settings.min_volume_cc:g} cc"
    return anatomy.get_drop_reason(mask)


def _apply_drop_rules(
    mask: Mask,
    confidence: float,
    anatomy: Anatomy,
    settings: CleanUp,
    *,
    is_secondary: bool,
) -> str | None:
    if reason := get_drop_reason(mask, anatomy, settings):
        return reason
    if confidence < settings.min_confidence:
        return f"its confidence is below {settings.min_confidence:g}"
    if is_secondary and confidence < settings.min_secondary_confidence:
        return f"a further lesion needs a confidence of {settings.min_secondary_confidence:g}"
    return None


def resample_component(component: ConnectedComponent, scan_grid: Grid, task: Task) -> Mask | None:
    """Return the component on a crop of `scan_grid`, or None if it covers no voxel there.

    The log-odds are resampled before they are thresholded, so that the edge is smooth.
    """
    box = scan_grid.compute_enclosing_box(component.grid.compute_corners_mm(), margin=1)
    if is_box_empty(box):
        return None
    grid = scan_grid.crop(box)
    inside = np.ones(grid.shape_zyx, bool)
    spline = get_preprocessor(task).make_output_spline(component.grid, scan_grid)
    for margin in component.logit_margins:
        shifted = margin - component.logit_threshold
        if spline is None:
            shifted = shifted.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
        shifted[(component.labels != 0) & ~component.mask.voxels] = -_MAX_LOG_ODDS
        image = Image(shifted, component.grid)
        inside &= resample_image(image, grid, fill_value=-1, spline=spline).voxels >= 0
    return Mask(inside, grid) if inside.any() else None
