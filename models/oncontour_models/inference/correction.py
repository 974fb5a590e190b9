"""Editing a lesion by prompts. The same lesion and prompts always give the same mask."""

from collections.abc import Sequence

import numpy as np

from oncontour_core.imaging.geometry import Image, Mask
from oncontour_core.imaging.prompts import Prompt, rasterise_prompts
from oncontour_models.inference.postprocessing import (
    ConnectedComponent,
    find_components,
    measure_overlap_cc,
    resample_component,
)
from oncontour_models.inference.preprocessing import NormalisedScan
from oncontour_models.inference.refinement import outline_lesion
from oncontour_models.inference.refiner import Refiner


def correct_lesion(
    refiner: Refiner | None, scan: NormalisedScan, lesion: Mask, prompts: Sequence[Prompt]
) -> Mask:
    """Return `lesion`, a mask on the scan's grid that may be empty, redrawn to obey `prompts`.

    The `refiner` completes the prompts in 3D. With or without one, every voxel that a prompt
    states is set as stated.
    """
    grid = scan.image.grid
    included, excluded = rasterise_prompts(prompts, grid)
    seed, voxels = Mask(lesion.voxels | included, grid), lesion.voxels
    if refiner and seed.voxels.any():
        voxels = np.zeros_like(voxels)
        for component in _outline_seed(refiner, scan, seed, prompts):
            if resampled := resample_component(component, grid, refiner.task):
                voxels[grid.locate_crop(resampled.grid)] |= resampled.voxels
    return Mask((voxels | included) & ~excluded, grid)


def _outline_seed(
    refiner: Refiner, scan: NormalisedScan, seed: Mask, prompts: Sequence[Prompt]
) -> list[ConnectedComponent]:
    def select(log_odds: Image) -> list[ConnectedComponent]:
        components = find_components([log_odds], refiner.task)
        return [component for component in components if measure_overlap_cc(component.mask, seed)]

    return outline_lesion(refiner, scan, seed.compute_extent_mm(), select, prompts)
