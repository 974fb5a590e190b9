"""A job's scan, decoded once into a file, so that a slice needs only a file read.

Only scans that the supervised process has already decoded are decoded here.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.geometry import Grid, Plane, Shape
from oncontour_core.jobs import queries, scans
from oncontour_core.jobs.data_directory import create_directory, erase_path
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store
from oncontour_service.review.mpr import make_view_grids, sample_slice

_MR_WHITE = 1000
_MR_WHITE_PERCENTILE = 99.5
_INT16 = np.iinfo(np.int16)
_VOXEL_TYPE = np.dtype("<i2")

CHUNK_VOXEL_COUNT = 2**24
"""How many voxels are decoded, or mapped into memory, at a time."""


@dataclass(frozen=True)
class _VoxelFile:
    """Raw voxels. A mapping of the whole file would add all of it to each request's memory."""

    file: BinaryIO
    shape: Shape

    def take(self, indices: NDArray[np.intp], /) -> NDArray[np.int16]:
        values = np.empty(indices.shape, _VOXEL_TYPE)
        chunk_indices, offsets = np.divmod(indices, CHUNK_VOXEL_COUNT)
        for chunk_index in range(chunk_indices.min(), chunk_indices.max() + 1):
            start, is_selected = chunk_index * CHUNK_VOXEL_COUNT, chunk_indices == chunk_index
            count = min(CHUNK_VOXEL_COUNT, math.prod(self.shape) - start)
            chunk = np.memmap(self.file, _VOXEL_TYPE, "r", start * _VOXEL_TYPE.itemsize, count)
            values[is_selected] = chunk[offsets[is_selected]]
        return values


@dataclass(frozen=True, eq=False)
class ViewGeometry:
    """A scan's grid and the grids of its three views."""

    grid: Grid
    views: dict[Plane, Grid]


def get_view_geometry(store: Store, job: JobRow) -> ViewGeometry | None:
    """Return the job's geometry, or None if its images were erased before its grid was saved."""
    if not store.get_grid_path(job.id).exists() and scans.get_job_grid(store, job) is None:
        return None
    return _load_view_geometry(store.get_grid_path(job.id))


@lru_cache(32)
def _load_view_geometry(path: Path) -> ViewGeometry:
    grid = scans.load_grid(path)
    return ViewGeometry(grid, make_view_grids(grid))


def read_slice(
    store: Store, job: JobRow, geometry: ViewGeometry, plane: Plane, slice_index: int
) -> bytes | None:
    """Return a view's slice as little-endian int16, or None until `decode_volume` has run.

    CT is in Hounsfield units. MR is scaled so that 1,000 is white.
    """
    try:
        with _get_voxel_path(store, job).open("rb") as file:
            voxels, view = _VoxelFile(file, geometry.grid.shape_zyx), geometry.views[plane]
            return sample_slice(
                voxels, geometry.grid, view, slice_index, fill_value=_INT16.min
            ).tobytes()
    except FileNotFoundError:
        return None


def is_decoded(store: Store, job: JobRow) -> bool:
    """Return whether the cache holds the job's voxels."""
    return _get_voxel_path(store, job).exists()


def decode_volume(store: Store, job: JobRow) -> None:
    """Write the job's voxels to the cache, unless they are there. Call it from one thread only.

    Raises `InsufficientStorageError` if that would leave less than `min_free_gib`.
    """
    if is_decoded(store, job):
        return
    with scans.open_series(store, job) as series:
        scans.get_job_grid(store, job, series)
        store.check_free_space(math.prod(series.grid.shape_zyx) * _VOXEL_TYPE.itemsize)
        scale = 1 if series.modality == "CT" else _compute_mr_scale(series)
        with create_cache_file(store, job, _get_voxel_path(store, job)) as file:
            for voxels in _read_slabs(series):
                for pixels in voxels:
                    clipped = np.clip(pixels * scale, _INT16.min, _INT16.max)
                    file.write(clipped.astype(_VOXEL_TYPE).data)


@contextmanager
def create_cache_file(store: Store, job: JobRow, path: Path) -> Iterator[BinaryIO]:
    """Yield a file that becomes `path`, unless the job or its images are erased meanwhile.

    It is not synced, since a start erases the cache.
    """
    partial_path = create_directory(path.parent) / "partial"
    try:
        with partial_path.open("wb") as file:
            yield file
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
        current = queries.find_row(store, job.id)
        if current is None or current.has_images != job.has_images:
            erase_path(path.parent)


def _get_voxel_path(store: Store, job: JobRow) -> Path:
    return store.view_cache_directory / job.id / "voxels.raw"


def _compute_mr_scale(series: Series) -> float:
    samples = np.concatenate([voxels[:, ::4, ::4].copy() for voxels in _read_slabs(series)])
    white = float(np.percentile(samples, _MR_WHITE_PERCENTILE, overwrite_input=True))
    return _MR_WHITE / white if white > 0 else 1


def _read_slabs(series: Series) -> Iterator[NDArray[Any]]:
    """A multi-frame file can only be decoded whole, so a series that has one is a single slab."""
    slice_count = len(series.frames)
    is_single_frame = len({frame.file for frame in series.frames}) == slice_count
    step = math.ceil(CHUNK_VOXEL_COUNT / math.prod(series.grid.shape_yx))
    if not is_single_frame:
        step = slice_count
    for start in range(0, slice_count, step):
        slab = slice(start, start + step)
        grid = series.grid.crop((slab, slice(None), slice(None)))
        yield read_pixels(replace(series, frames=series.frames[slab], grid=grid)).voxels
