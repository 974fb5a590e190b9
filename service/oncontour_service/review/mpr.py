"""Multiplanar reconstruction: axial, coronal and sagittal views in radiological orientation.

A view is a grid whose rows run down the screen and whose columns run across it. Views follow the
scan's own axes, so one of them is the scan's own slices, and nothing is interpolated.
"""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from oncontour_core.imaging.geometry import Floats, Grid, Plane

# The patient axis normal to the view, then (axis, sign) of the down and the across direction.
_AXES: dict[Plane, tuple[int, tuple[int, int], tuple[int, int]]] = {
    "axial": (2, (1, 1), (0, 1)),
    "coronal": (1, (2, -1), (0, 1)),
    "sagittal": (0, (2, -1), (1, 1)),
}
_MIN_SPACING_FRACTION = 0.25
"""Of the median slice spacing, so that two nearly coincident slices do not set the pixel size."""


class Voxels(Protocol):
    """The part of an array that `sample_slice` uses. The voxels need not be in memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def take(self, indices: NDArray[np.intp], /) -> NDArray[Any]: ...


def make_view_grids(grid: Grid) -> dict[Plane, Grid]:
    """Return the grid of each view of a scan on `grid`."""
    directions, grid_axes = _match_patient_axes(grid)
    spacings_mm = np.abs(grid.spacing_zyx_mm[grid_axes])
    thicknesses_mm = grid.thicknesses_mm
    spacings_mm[grid_axes == 0] = max(
        thicknesses_mm.min(), _MIN_SPACING_FRACTION * np.median(thicknesses_mm)
    )
    projections_mm = grid.compute_corners_mm() @ directions.T
    low, high = projections_mm.min(axis=0), projections_mm.max(axis=0)
    counts = np.round((high - low) / spacings_mm).astype(int) + 1
    views = {}
    for plane, (normal_axis, *in_plane_axes) in _AXES.items():
        corner = sum(
            (low if sign > 0 else high)[axis] * directions[axis] for axis, sign in in_plane_axes
        )
        if grid_axes[normal_axis] == 0:
            depths = np.sort(grid.origins_mm @ directions[normal_axis])
        else:
            depths = low[normal_axis] + spacings_mm[normal_axis] * np.arange(counts[normal_axis])
        origins = corner + np.outer(depths, directions[normal_axis])
        if grid_axes[normal_axis] == 0:  # gantry tilt shifts each slice in its plane
            origins = grid.index_to_patient(np.round(grid.patient_to_index(origins)))
        down, across = (sign * spacings_mm[axis] * directions[axis] for axis, sign in in_plane_axes)
        rows, columns = (int(counts[axis]) for axis, _ in in_plane_axes)
        views[plane] = Grid.from_slices(origins, down, across, (rows, columns))
    return views


def is_native(view: Grid, grid: Grid) -> bool:
    """Return whether the slices of `view` are those of the scan's `grid`."""
    return bool(abs(view.normal @ grid.normal) > 0.5)


def sample_slice(
    voxels: Voxels,
    grid: Grid,
    view: Grid,
    slice_index: int,
    *,
    fill_value: float,
    start_zyx: tuple[int, ...] = (0, 0, 0),
) -> NDArray[Any]:
    """Return one slice of `view`, sampled from `voxels` by nearest neighbour.

    `voxels` may be a crop of `grid` that begins at `start_zyx`. Pixels outside it get `fill_value`.
    """
    origin = view.origins_mm[slice_index]
    # A view's rows or its columns lie in the scan's slices, so the two index offsets are additive.
    rows, columns = (
        grid.patient_to_index(origin + np.outer(np.arange(count), step)).astype(np.float32)
        for count, step in zip(view.shape_yx, (view.step_y_mm, view.step_x_mm), strict=True)
    )
    columns -= columns[0] + np.array(start_zyx, np.float32)
    flat_indices, is_inside = np.zeros(view.shape_yx, np.intp), np.ones(view.shape_yx, bool)
    for axis, size in enumerate(voxels.shape):
        index = np.rint(rows[:, axis, None] + columns[:, axis]).astype(np.intp)
        is_inside &= (index >= 0) & (index < size)
        flat_indices = flat_indices * size + index
    values = voxels.take(flat_indices * is_inside)
    values[~is_inside] = fill_value
    return values


def _match_patient_axes(grid: Grid) -> tuple[Floats, NDArray[np.intp]]:
    """Return the grid's unit axes nearest to the patient's x, y and z, and their zyx indices."""
    axes = np.array([grid.normal, grid.step_y_mm, grid.step_x_mm])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    _, grid_axes = linear_sum_assignment(np.abs(axes.T), maximize=True)
    return axes[grid_axes] * np.sign(axes[grid_axes].diagonal())[:, None], grid_axes
