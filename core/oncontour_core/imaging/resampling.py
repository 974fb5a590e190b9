"""Linear resampling between grids, with anti-aliasing where the target is coarser."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from oncontour_core.imaging.array_backend import NUMPY_BACKEND, Array, ArrayBackend
from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask

InterpolationOrder = Literal[0, 1, 3]

_ALIGNMENT_TOLERANCE = 0.02  # voxels
_MAX_THREADS = 4
_MIN_PIXELS_FOR_THREADS = 2**16


@dataclass(frozen=True, eq=False)
class Spline:
    """Spline interpolation without anti-aliasing, for a model that was trained on it."""

    order: InterpolationOrder
    nearest_along_mm: Floats | None

    def get_order_along(self, step_mm: Floats) -> InterpolationOrder:
        """Return the order for an axis: 0 if `step_mm` is parallel to `nearest_along_mm`."""
        if (along := self.nearest_along_mm) is None:
            return self.order
        cosine = abs(step_mm @ along) / np.linalg.norm(step_mm) / np.linalg.norm(along)
        return 0 if cosine > 0.9 else self.order


def resample_image(
    image: Image,
    target: Grid,
    *,
    fill_value: float,
    spline: Spline | None = None,
    backend: ArrayBackend = NUMPY_BACKEND,
) -> Image:
    """Return `image` on `target` as float32, with `fill_value` outside its voxels.

    `spline` applies only where the axes of the two grids are parallel. The voxels are an array of
    `backend`.
    """
    axes = _find_aligned_axes(image.grid, target)
    if axes is None:
        return Image(backend.to_device(_resample_oblique(image, target, fill_value)), target)
    return Image(_resample_aligned(image, axes, fill_value, spline, backend), target)


def resample_fraction(mask: Mask, target: Grid) -> NDArray[np.float32]:
    """Return the fraction of each voxel of `target` that `mask` covers."""
    return resample_image(Image(mask.voxels, mask.grid), target, fill_value=0).voxels


def resample_mask(mask: Mask, target: Grid) -> Mask:
    """Return the voxels of `target` that `mask` covers at least half of."""
    if mask.grid.is_close_to(target, tolerance_mm=1e-3):
        return Mask(mask.voxels, target)
    return Mask(resample_fraction(mask, target) >= 0.5, target)


def sample_at_points(image: Image, target: Grid, *, fill_value: float) -> NDArray[np.float32]:
    """Interpolate `image` linearly at the voxel centres of `target`, without anti-aliasing."""
    voxels = np.empty(target.shape_zyx, np.float32)
    for z, plane in enumerate(voxels):
        index = image.grid.patient_to_index(target.compute_slice_points_mm(z))
        ndimage.map_coordinates(
            image.voxels, np.moveaxis(index, -1, 0), plane, order=1, mode="nearest"
        )
        plane[_is_out_of_bounds(index, np.array(image.grid.shape_zyx)).any(axis=-1)] = fill_value
    return voxels


def _find_aligned_axes(source: Grid, target: Grid) -> dict[int, Floats] | None:
    """Map each target axis, in order, to its source axis and indices; None if oblique."""
    axes: dict[int, Floats] = {}
    for direction, count in zip(np.eye(3), target.shape_zyx, strict=True):
        steps = np.outer(np.arange(max(count, 2)), direction)
        line = source.patient_to_index(target.index_to_patient(steps))
        moving = np.flatnonzero(np.ptp(line, axis=0) > _ALIGNMENT_TOLERANCE)
        if len(moving) != 1:
            return None
        axes[int(moving[0])] = line[:count, moving[0]]
    return axes if len(axes) == 3 else None


def _resample_aligned(
    image: Image,
    axes: dict[int, Floats],
    fill_value: float,
    spline: Spline | None = None,
    backend: ArrayBackend = NUMPY_BACKEND,
) -> Array:
    shape = image.grid.shape_zyx
    weights = [
        _compute_spline_weights(axes[axis], size, spline.get_order_along(step))
        if spline
        else _compute_triangle_weights(axes[axis], size)
        for axis, (size, step) in enumerate(zip(shape, image.grid.steps_zyx_mm, strict=True))
    ]
    used = np.flatnonzero(weights[0].any(axis=0))
    along_z, along_y, along_x = (
        sparse.csr_array(matrix) if backend is NUMPY_BACKEND else backend.to_device(matrix)
        for matrix in (weights[0][:, used], *weights[1:])
    )
    planes = backend.zeros((len(used), len(axes[1]), len(axes[2])))

    def resample_planes(indices: range) -> None:
        for index in indices:
            rows = along_y @ backend.to_device(image.voxels[used[index]])
            planes[index] = (along_x @ rows.T).T

    if backend is NUMPY_BACKEND and shape[1] * shape[2] >= _MIN_PIXELS_FOR_THREADS:
        thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            list(
                pool.map(
                    resample_planes,
                    (range(first, len(used), thread_count) for first in range(thread_count)),
                )
            )
    else:
        resample_planes(range(len(used)))
    voxels = planes
    if not np.array_equal(weights[0][:, used], np.eye(len(used))):
        voxels = (along_z @ planes.reshape(len(used), -1)).reshape(-1, *planes.shape[1:])
    for axis, positions in axes.items():
        if out_of_bounds := np.flatnonzero(_is_out_of_bounds(positions, shape[axis])).tolist():
            voxels.swapaxes(0, axis)[out_of_bounds] = fill_value
    return backend.xp.moveaxis(voxels, tuple(axes), (0, 1, 2))


def _compute_triangle_weights(positions: Floats, size: int) -> NDArray[np.float32]:
    """Return a (positions, size) filter, as wide as the coarser of the two spacings."""
    steps = np.abs(np.gradient(positions)) if len(positions) > 1 else np.ones(1)
    distances = np.abs(np.clip(positions, 0, size - 1)[:, None] - np.arange(size))
    return _normalise_weights(np.maximum(1 - distances / np.maximum(steps, 1)[:, None], 0))


def _compute_spline_weights(
    positions: Floats, size: int, order: InterpolationOrder
) -> NDArray[np.float32]:
    """A position halfway between two voxels takes the later one along the target."""
    coordinates = [positions + 1e-5 * np.sign(positions[-1] - positions[0])]
    responses = [
        ndimage.map_coordinates(impulse, coordinates, order=order, mode="nearest")
        for impulse in np.eye(size)
    ]
    return _normalise_weights(np.transpose(responses))


def _normalise_weights(weights: Floats) -> NDArray[np.float32]:
    weights[np.abs(weights) < 1e-4] = 0
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _resample_oblique(image: Image, target: Grid, fill_value: float) -> NDArray[np.float32]:
    source = _downsample_in_plane(image, float(target.spacing_zyx_mm.min()) * 0.75)
    return sample_at_points(source, target, fill_value=fill_value)


def _downsample_in_plane(image: Image, spacing_mm: float) -> Image:
    """Return `image` with pixels of about `spacing_mm` or more, to prevent aliasing."""
    grid = image.grid
    sizes = np.array(grid.shape_yx)
    counts = np.ceil(sizes / np.maximum(spacing_mm / grid.spacing_zyx_mm[1:], 1)).astype(int)
    factor_y, factor_x = sizes / counts
    y, x = ((np.arange(n) + 0.5) * size / n - 0.5 for n, size in zip(counts, sizes, strict=True))
    coarse = Grid(
        grid.origins_mm + y[0] * grid.step_y_mm + x[0] * grid.step_x_mm,
        grid.thicknesses_mm,
        grid.step_y_mm * factor_y,
        grid.step_x_mm * factor_x,
        (len(y), len(x)),
    )
    axes = {0: np.arange(len(grid.origins_mm), dtype=float), 1: y, 2: x}
    return Image(_resample_aligned(image, axes, fill_value=0), coarse)


def _is_out_of_bounds(index: Floats, size: int | NDArray[np.int_]) -> NDArray[np.bool_]:
    return np.abs(index - (size - 1) / 2) > size / 2 + 1e-6
