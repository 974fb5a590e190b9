"""The second stage's network on one window. It keeps no state: equal prompts give equal output."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from oncontour_core.errors import UnusableModel
from oncontour_core.imaging.geometry import Box, Floats, Grid, Image, make_box
from oncontour_core.imaging.prompts import Prompt, rasterise_prompts
from oncontour_models.bundles.manifest import Task
from oncontour_models.inference.preprocessing import (
    NormalisedScan,
    make_axial_grid,
    scale_to_channel,
)
from oncontour_models.inference.runtime import Runtime


@dataclass(frozen=True, eq=False)
class RefinerWindow:
    """The refiner's input around one lesion, and its geometry."""

    inputs: NDArray[np.float32]
    """(channels, z, y, x), the prompts last."""
    valid_box: Box
    """The part that lies in the scan. The rest is its reflection, as in training."""
    grid: Grid
    """Of that part."""
    lattice: Grid
    """The whole scan at the window's spacing, of which `grid` is a crop."""


@dataclass(frozen=True)
class Refiner:
    """The second stage's task and loaded network."""

    task: Task
    runtime: Runtime

    def extract_window(
        self,
        scan: NormalisedScan,
        centre_mm: Floats,
        zoom: float = 1,
        prompts: Sequence[Prompt] = (),
    ) -> RefinerWindow:
        """Return the input around `centre_mm`, with voxels `zoom` times as wide as the task's."""
        z, y, x = np.multiply(self.task.spacing_zyx_mm, zoom).tolist()
        lattice, shape = make_axial_grid(scan.image.grid, (z, y, x)), np.array(self.task.window_zyx)
        centre = lattice.patient_to_index(centre_mm).clip(0, np.array(lattice.shape_zyx) - 1)
        start = np.floor(centre - (shape - 1) / 2 + 0.501).astype(int)
        low, high = np.maximum(start, 0), np.minimum(start + shape, lattice.shape_zyx)
        grid = lattice.crop(make_box(low, high))
        intensities = scan.resample_to(grid).voxels
        padding = [(0, 0), *zip(low - start, start + shape - high, strict=True)]
        images = [scale_to_channel(intensities, channel) for channel in self.task.channels]
        inputs = np.concatenate(
            [np.pad(images, padding, "reflect"), np.pad(rasterise_prompts(prompts, grid), padding)]
        )
        return RefinerWindow(inputs, make_box(low - start, high - start), grid, lattice)

    def predict(self, window: RefinerWindow, *, mirrored: bool = False) -> Image:
        """Return the lesion's log-odds on `window.grid`.

        If `mirrored`, the network sees the window flipped along all of the task's `mirrors`.
        Raises `UnusableModel` if its output contains NaN or infinity.
        """
        backend, axes = self.runtime.backend, self.task.mirrors if mirrored else ()
        inputs = np.ascontiguousarray(
            np.flip(window.inputs, tuple(axis + 1 for axis in axes))[None]
        )
        logits = self.runtime.predict(backend.to_device(inputs))[0]
        log_odds = backend.to_host(logits[1] - logits[0])
        if not np.isfinite(log_odds.sum()):
            raise UnusableModel(
                'The refiner\'s logits contain NaN or infinity. Set runtime.precision = "f32".',
                code="non_finite_logits",
            )
        return Image(np.flip(log_odds, axes)[window.valid_box], window.grid)
