"""Grids, images and masks: the position of voxels in the patient.

Arrays are (z, y, x): slice, row, column. Patient space is DICOM's LPS in millimetres, written (x,
y, z). Integer indices are voxel centres.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Shape = tuple[int, int, int]
Box = tuple[slice, slice, slice]
Plane = Literal["axial", "coronal", "sagittal"]

AIR_HU = -1024
"""The CT value outside the patient. Lower values are clipped to it."""

_EXTRAPOLATION_SLICES = 1e6  # how far beyond its ends a grid can be indexed


@dataclass(frozen=True, eq=False)
class Grid:
    """A stack of parallel slices, each at its own position.

    One type holds a regular volume, a tilted gantry and steps that change along the scan.
    """

    origins_mm: Floats
    """(slices, 3): the centre of each slice's first voxel, in order along the normal."""
    thicknesses_mm: Floats
    """(slices,): the extent of each slice along the normal."""
    step_y_mm: Floats
    """From one row to the next."""
    step_x_mm: Floats
    """From one column to the next."""
    shape_yx: tuple[int, int]

    @classmethod
    def from_slices(
        cls, origins_mm: Floats, step_y_mm: Floats, step_x_mm: Floats, shape_yx: tuple[int, int]
    ) -> Self:
        """Return a grid whose slices reach halfway to their neighbours. A single slice is 1 mm."""
        depths = origins_mm @ compute_unit_normal(step_y_mm, step_x_mm)
        thicknesses = np.abs(np.gradient(depths)) if len(depths) > 1 else np.ones(1)
        return cls(origins_mm, thicknesses, step_y_mm, step_x_mm, shape_yx)

    @classmethod
    def regular(cls, shape_zyx: Shape, origin_mm: ArrayLike, steps_zyx_mm: ArrayLike) -> Self:
        """Return an evenly spaced grid. `steps_zyx_mm` holds the step vector of each axis."""
        step_z, step_y, step_x = np.asarray(steps_zyx_mm, dtype=float)
        origins = np.asarray(origin_mm, dtype=float) + np.outer(np.arange(shape_zyx[0]), step_z)
        thickness = abs(step_z @ compute_unit_normal(step_y, step_x))
        return cls(origins, np.full(shape_zyx[0], thickness), step_y, step_x, shape_zyx[1:])

    @classmethod
    def axial(cls, shape_zyx: Shape, centre_mm: ArrayLike, spacing_zyx_mm: ArrayLike) -> Self:
        """Return a regular grid whose indices rise towards the patient's head, back and left."""
        steps = np.diag(np.asarray(spacing_zyx_mm, dtype=float))[:, ::-1]
        origin = np.asarray(centre_mm) - (np.array(shape_zyx) - 1) / 2 @ steps
        return cls.regular(shape_zyx, origin, steps)

    @property
    def shape_zyx(self) -> Shape:
        """The number of slices, rows and columns."""
        return (len(self.origins_mm), *self.shape_yx)

    @cached_property
    def normal(self) -> Floats:
        """The unit normal of the slices, pointing from the first to the last."""
        normal = compute_unit_normal(self.step_y_mm, self.step_x_mm)
        return -normal if (self.origins_mm[-1] - self.origins_mm[0]) @ normal < 0 else normal

    @cached_property
    def spacing_zyx_mm(self) -> Floats:
        """(3,): the voxel size. Along z it is the median slice thickness."""
        in_plane = np.linalg.norm([self.step_y_mm, self.step_x_mm], axis=1)
        return np.array([np.median(self.thicknesses_mm), *in_plane])

    @property
    def steps_zyx_mm(self) -> Floats:
        """(3, 3): from one slice, row and column to the next. Between slices, the mean."""
        interval_count = max(len(self.origins_mm) - 1, 1)
        first, last = self._interpolate_origin(np.array([0, interval_count]))
        return np.array([(last - first) / interval_count, self.step_y_mm, self.step_x_mm])

    @property
    def plane(self) -> Plane:
        """The anatomical plane that is nearest to the slices."""
        planes: tuple[Plane, ...] = ("sagittal", "coronal", "axial")
        return planes[int(np.abs(self.normal).argmax())]

    @property
    def voxel_volumes_cc(self) -> Floats:
        """(slices,): the volume of one voxel in each slice."""
        area = np.linalg.norm(np.cross(self.step_x_mm, self.step_y_mm))
        return self.thicknesses_mm * float(area) / 1000

    def index_to_patient(self, index_zyx: ArrayLike) -> Floats:
        """Convert (..., 3) fractional indices to (..., 3) patient positions in mm."""
        index = np.asarray(index_zyx, dtype=float)
        return np.asarray(self._interpolate_origin(index[..., 0]) + index[..., 1:] @ self._steps_yx)

    def patient_to_index(self, points_mm: ArrayLike) -> Floats:
        """Convert (..., 3) patient positions in mm to (..., 3) fractional indices."""
        points = np.asarray(points_mm, dtype=float)
        indices, origins = self._knots
        z = np.asarray(np.interp(points @ self.normal, origins @ self.normal, indices))
        yx = (points - self._interpolate_origin(z)) @ np.linalg.pinv(self._steps_yx)
        return np.concatenate([z[..., None], yx], axis=-1)

    def compute_corners_mm(self) -> Floats:
        """Return (8, 3): the centres of the corner voxels."""
        return self.index_to_patient(list(product(*((0, n - 1) for n in self.shape_zyx))))

    def is_close_to(self, other: "Grid", *, tolerance_mm: float) -> bool:
        """Return whether the shapes are equal, and origins and corners within `tolerance_mm`."""
        return self.shape_zyx == other.shape_zyx and all(
            np.allclose(own_points, other_points, rtol=0, atol=tolerance_mm)
            for own_points, other_points in (
                (self.origins_mm, other.origins_mm),
                (self.compute_corners_mm(), other.compute_corners_mm()),
            )
        )

    def has_same_voxels(self, other: "Grid") -> bool:
        """Return whether the voxels coincide within 0.1 voxel, in any axis order and direction."""
        index = self.patient_to_index(other.compute_corners_mm())
        ends = np.array(self.shape_zyx) - 1
        return (
            sorted(self.shape_zyx) == sorted(other.shape_zyx)
            and bool((np.minimum(np.abs(index), np.abs(index - ends)) < 0.1).all())
            and np.allclose(np.ptp(index, axis=0), ends, rtol=0, atol=0.2)
        )

    def compute_slice_points_mm(self, z: int) -> Floats:
        """Return (rows, columns, 3): the centre of every voxel in slice `z`."""
        rows, columns = (np.arange(size) for size in self.shape_yx)
        first_column = self.origins_mm[z] + np.outer(rows, self.step_y_mm)
        return np.asarray(first_column[:, None] + np.outer(columns, self.step_x_mm))

    def crop(self, box: Box) -> "Grid":
        """Return the grid of `voxels[box]`. The box may have steps."""
        z, y, x = (range(n)[side] for n, side in zip(self.shape_zyx, box, strict=True))
        origins = self.origins_mm[box[0]] + y.start * self.step_y_mm + x.start * self.step_x_mm
        return Grid(
            origins,
            self.thicknesses_mm[box[0]] * z.step,
            self.step_y_mm * y.step,
            self.step_x_mm * x.step,
            (len(y), len(x)),
        )

    def locate_crop(self, crop: "Grid") -> Box:
        """Return the box of this grid that `crop` was cropped from."""
        start = np.round(self.patient_to_index(crop.origins_mm[0]))
        return make_box(start, start + crop.shape_zyx)

    def compute_enclosing_box(self, points_mm: Floats, *, margin: int = 0) -> Box:
        """Return the bounding box of (n, 3) points plus `margin` voxels, clipped to the grid."""
        index = self.patient_to_index(points_mm)
        starts = np.clip(np.floor(index.min(axis=0)) - margin, 0, self.shape_zyx)
        stops = np.clip(np.ceil(index.max(axis=0)) + margin + 1, 0, self.shape_zyx)
        return make_box(starts, stops)

    @property
    def _steps_yx(self) -> Floats:
        return np.array([self.step_y_mm, self.step_x_mm])

    @cached_property
    def _knots(self) -> tuple[Floats, Floats]:
        """Slice indices and their origins, continued far beyond both ends."""
        origins = self.origins_mm
        if len(origins) > 1:
            first, last = origins[1] - origins[0], origins[-1] - origins[-2]
        else:
            first = last = self.normal * self.thicknesses_mm[0]
        indices = np.array(
            [-_EXTRAPOLATION_SLICES, *range(len(origins)), len(origins) - 1 + _EXTRAPOLATION_SLICES]
        )
        return indices, np.vstack(
            [
                origins[0] - _EXTRAPOLATION_SLICES * first,
                origins,
                origins[-1] + _EXTRAPOLATION_SLICES * last,
            ]
        )

    def _interpolate_origin(self, z: Floats) -> Floats:
        indices, origins = self._knots
        return np.stack([np.interp(z, indices, axis) for axis in origins.T], axis=-1)


@dataclass(frozen=True, eq=False)
class Image:
    """Values that vary smoothly, such as Hounsfield units or probabilities."""

    voxels: NDArray[Any]
    grid: Grid

    def crop(self, box: Box) -> "Image":
        """Return a view of `box`, with its grid."""
        return Image(self.voxels[box], self.grid.crop(box))


@dataclass(frozen=True, eq=False)
class Mask:
    """Boolean voxels on a grid."""

    voxels: NDArray[np.bool_]
    grid: Grid

    def crop(self, box: Box) -> "Mask":
        """Return a view of `box`, with its grid."""
        return Mask(self.voxels[box], self.grid.crop(box))

    def compute_extent_mm(self, *, margin_mm: float = 0) -> Floats:
        """Return (8, 3): the corners of a non-empty mask's bounding box in patient space."""
        corners = self.grid.crop(compute_bounding_box(self.voxels)).compute_corners_mm()
        sides = np.column_stack([corners.min(axis=0) - margin_mm, corners.max(axis=0) + margin_mm])
        return np.array(list(product(*sides)))

    @property
    def volume_cc(self) -> float:
        """The volume of the true voxels, each slice weighted by its thickness."""
        counts = [np.count_nonzero(plane) for plane in self.voxels]  # with `axis` it is far slower
        return float(counts @ self.grid.voxel_volumes_cc)

    @property
    def centre_mm(self) -> Floats:
        """The centre of mass. The mask must not be empty."""
        by_row, by_column = (np.count_nonzero(self.voxels, axis=axis) for axis in (2, 1))
        z = np.flatnonzero(counts := by_row.sum(axis=1))
        y, x = (
            profile[z] @ np.arange(profile.shape[1]) / counts[z] for profile in (by_row, by_column)
        )
        centres = self.grid.index_to_patient(np.column_stack([z, y, x]))
        return np.asarray(np.average(centres, 0, counts[z] * self.grid.thicknesses_mm[z]))


def compute_unit_normal(step_y_mm: Floats, step_x_mm: Floats) -> Floats:
    """Return the unit cross product of `step_x_mm` and `step_y_mm`."""
    normal = np.cross(step_x_mm, step_y_mm)
    return np.asarray(normal / np.linalg.norm(normal), dtype=float)


def make_box(starts_zyx: ArrayLike, stops_zyx: ArrayLike) -> Box:
    """Return the slices from `starts_zyx` up to, and excluding, `stops_zyx`."""
    z, y, x = (slice(int(a), int(b)) for a, b in np.column_stack([starts_zyx, stops_zyx]))
    return z, y, x


def is_box_empty(box: Box) -> bool:
    """Return whether `box` holds no voxel. Its sides must have explicit starts and stops."""
    return any(side.start >= side.stop for side in box)


def compute_bounding_box(voxels: NDArray[np.bool_], *, margin: ArrayLike = 0) -> Box:
    """Return the box of the true voxels (at least one) plus `margin`, clipped to the array."""
    spans = [np.flatnonzero(voxels.any(axis=other_axes)) for other_axes in ((1, 2), (0, 2), (0, 1))]
    return expand_box(tuple(slice(span[0], span[-1] + 1) for span in spans), margin, voxels.shape)


def expand_box(box: tuple[slice, ...], margin: ArrayLike, shape: tuple[int, ...]) -> Box:
    """Return `box` with `margin` voxels added on every side, clipped to `shape`."""
    starts = np.subtract([side.start for side in box], margin)
    stops = np.add([side.stop for side in box], margin)
    return make_box(np.maximum(starts, 0), np.minimum(stops, shape))
