"""Window placement: a first pass over the anatomy, then windows around the lesions found."""

from itertools import combinations

import numpy as np

from oncontour_core.imaging.geometry import Box, Grid, compute_bounding_box, expand_box
from oncontour_core.imaging.prompts import LocationPrompt
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.anatomy import Anatomy
from oncontour_models.inference.postprocessing import (
    ConnectedComponent,
    compute_rank_score,
    find_components,
)
from oncontour_models.inference.runtime import RuntimeSettings
from oncontour_models.inference.sliding_window import MirrorAxes, SlidingWindowAccumulator

_EXTENSION_FRACTION = 1 / 4  # of a window, around a lesion that reaches uncovered voxels
_PLANAR_MARGIN_MM = 10  # around a location, since a 2D window covers only its own slice


def search_for_lesions(
    accumulator: SlidingWindowAccumulator,
    anatomy: Anatomy,
    settings: RuntimeSettings,
    location: LocationPrompt | None,
) -> list[ConnectedComponent]:
    """Predict windows into `accumulator`, and return the components found.

    The first pass covers the anatomy's search extent, or `location`. Further windows are centred
    on the highest-ranked lesions, and then follow any lesion that reaches uncovered voxels.
    """
    grid, task = accumulator.grid, accumulator.task
    min_volumes_cc = [task.get_clean_up(name).min_volume_cc for name in task.structures]
    mirrors = _list_mirrors(task, settings)

    def update_components() -> list[ConnectedComponent]:
        return find_components(accumulator.compute_log_odds(), task, location)

    def list_ranked_boxes(components: list[ConnectedComponent]) -> list[Box]:
        return [
            _locate_component(component, grid)
            for component in sorted(components, key=compute_rank_score, reverse=True)
            if location or component.mask.volume_cc >= min_volumes_cc[component.structure_index]
        ]

    first_box = _choose_first_box(accumulator, anatomy, settings, location)
    is_coarse = settings.windows == "planned" and not location
    accumulator.predict_region(first_box, mirrors, coarse_pass=is_coarse)
    components = update_components()
    centred_count = 1 if location else task.centred_window_count
    if accumulator.preprocessor.has_fixed_windows or task.is_planar:
        centred_count = 0
    if centred_boxes := list_ranked_boxes(components)[:centred_count]:
        for box in centred_boxes:
            accumulator.predict_region(box, mirrors)
        components = update_components()
    margin = np.ceil(np.multiply(task.window_zyx, _EXTENSION_FRACTION))
    while truncated_boxes := [
        box
        for box in list_ranked_boxes(components)
        if accumulator.find_uncovered_box(expand_box(box, 1, grid.shape_zyx))
    ]:
        extended = expand_box(truncated_boxes[0], margin, grid.shape_zyx)
        accumulator.predict_region(accumulator.find_uncovered_box(extended) or extended, mirrors)
        components = update_components()
    return components


def _choose_first_box(
    accumulator: SlidingWindowAccumulator,
    anatomy: Anatomy,
    settings: RuntimeSettings,
    location: LocationPrompt | None,
) -> Box:
    tiles_image = accumulator.preprocessor.has_fixed_windows or settings.windows == "all"
    if tiles_image or not anatomy.body.voxels.any():
        return np.s_[:, :, :]
    if location:
        margin_mm = _PLANAR_MARGIN_MM if accumulator.task.is_planar else 0
        extent_mm = location.compute_corners_mm(margin_mm=margin_mm)
    else:
        extent_mm = anatomy.compute_search_extent_mm()
    return accumulator.grid.compute_enclosing_box(extent_mm)


def _locate_component(component: ConnectedComponent, grid: Grid) -> Box:
    return grid.locate_crop(component.grid.crop(compute_bounding_box(component.mask.voxels)))


def _list_mirrors(task: Task, settings: RuntimeSettings) -> list[MirrorAxes]:
    """Return every subset of the axes to mirror along, the empty one first."""
    requested = {"model": task.mirrors, "all": (0, 1, 2), "none": ()}[settings.mirrors]
    axes = [axis for axis, size in enumerate(task.window_zyx) if size > 1 and axis in requested]
    return [subset for count in range(len(axes) + 1) for subset in combinations(axes, count)]
