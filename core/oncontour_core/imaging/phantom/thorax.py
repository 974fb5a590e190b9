"""An asymmetric thorax with one lesion, defined in patient space so that any grid can sample it."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from oncontour_core.imaging.geometry import Floats, Grid, Image, Mask, Shape

Position = Literal["HFS", "FFS", "HFP", "FFP", "HFDL", "HFDR"]
Float32s = NDArray[np.float32]

CENTRE_MM = np.array([23.0, -147.0, -411.0])
"""Of the body. It is far from the origin, as a patient's is."""
LESION_CENTRE_MM = CENTRE_MM + np.array([-76.0, 14.0, 33.0])
"""In the right lung, behind and above the middle."""

# Along a row, then along a column, as a scanner sees a patient who lies that way.
_DIRECTIONS: dict[Position, tuple[tuple[int, int, int], tuple[int, int, int]]] = {
    "HFS": ((1, 0, 0), (0, 1, 0)),
    "FFS": ((-1, 0, 0), (0, 1, 0)),
    "HFP": ((-1, 0, 0), (0, -1, 0)),
    "FFP": ((1, 0, 0), (0, -1, 0)),
    "HFDL": ((0, -1, 0), (1, 0, 0)),
    "HFDR": ((0, 1, 0), (-1, 0, 0)),
}
_LOBES = (  # offsets from the lesion's centre, and radii
    ((0, 0, 0), (19, 16, 18)),
    ((9, -7, 5), (12, 12, 11)),
    ((-5, 8, -8), (11, 12, 12)),
)
_LESION_MAX_RADIUS_MM = 30
_EDGE_MM = 1.5


def scanner_grid(
    position: Position = "HFS",
    *,
    shape_zyx: Shape = (96, 240, 256),
    spacing_zyx_mm: tuple[float, float, float] = (3.0, 1.5, 1.5),
) -> Grid:
    """Return the grid of a scan of the phantom in the Patient Position `position`."""
    along_x, along_y = np.array(_DIRECTIONS[position], float)
    steps = np.array([np.cross(along_x, along_y), along_y, along_x]) * np.c_[list(spacing_zyx_mm)]
    return Grid.regular(shape_zyx, CENTRE_MM - (np.array(shape_zyx) - 1) / 2 @ steps, steps)


def scan_thorax(grid: Grid, *, lesion: bool = True, noise_hu: float = 12) -> Image:
    """Return the phantom on `grid` in int16 HU, with seeded Gaussian noise of SD `noise_hu`."""
    rng, lesion_slices = np.random.default_rng(0), _list_lesion_slices(grid)
    voxels = np.empty(grid.shape_zyx, np.int16)
    for z, plane in enumerate(voxels):
        points = grid.compute_slice_points_mm(z)
        hu = _render_tissues(_to_channels_first(points - CENTRE_MM))
        if lesion and z in lesion_slices:
            _blend_tissue(hu, _compute_lesion_depth_mm(points), 35)
        hu += noise_hu * rng.standard_normal(hu.shape, np.float32)
        plane[:] = np.maximum(np.round(hu), -1024)
    return Image(voxels, grid)


def lesion_mask(grid: Grid) -> Mask:
    """Return the ground truth of the phantom's lesion on `grid`."""
    voxels = np.zeros(grid.shape_zyx, bool)
    for z in _list_lesion_slices(grid):
        voxels[z] = _compute_lesion_depth_mm(grid.compute_slice_points_mm(z)) > 0
    return Mask(voxels, grid)


def _list_lesion_slices(grid: Grid) -> list[int]:
    distances_mm = np.abs((grid.origins_mm - LESION_CENTRE_MM) @ grid.normal)
    return [int(z) for z in np.flatnonzero(distances_mm < _LESION_MAX_RADIUS_MM)]


def _render_tissues(points: Float32s) -> Float32s:
    x, y, z = points
    hu = np.full(x.shape, -1000, np.float32)
    _blend_tissue(hu, np.minimum(1.5 - np.abs(y - 122), 170 - np.abs(x)), 100)  # couch
    _blend_tissue(hu, _compute_depth_mm(points, (0, 0, -60), (168, 116, 520)), -100)  # fat
    _blend_tissue(hu, _compute_depth_mm(points, (0, 0, -60), (152, 102, 500)), 50)  # muscle
    cage = _compute_depth_mm(points, (0, -2, -68), (141, 91, 182))
    ribs = np.minimum(5 - np.abs((z - 0.5 * y) % 26 - 13), 3 - np.abs(cage))
    _blend_tissue(hu, np.minimum(ribs, z + 130), 450)
    _blend_tissue(hu, cage - 4, -90)  # the fat of the mediastinum

    # The lungs fill the cage, except for the mediastinum and the other organs.
    lungs = np.minimum(cage - 4, np.abs(x - 2) - 2 - 20 * np.exp(-(((y - 10) / 45) ** 2)))
    lungs = np.minimum(lungs, 1.5 * np.abs(x) - y + 45)
    for centre, radii, value in (
        ((-55, 0, -165), (110, 115, 80), 65),  # liver
        ((70, 0, -180), (100, 110, 75), 55),  # stomach and spleen
        ((18, -28, -60), (56, 48, 58), 130),  # heart, with contrast
        ((10, 27, -70), (10, 10, 130), 170),  # descending aorta
        ((0, -26, 10), (15, 15, 55), 170),  # ascending aorta
    ):
        organ = _compute_depth_mm(points, centre, radii)
        _blend_tissue(hu, np.minimum(organ, cage - 5), value)
        lungs = np.minimum(lungs, -organ - 2)
    _blend_tissue(hu, lungs, -820)
    vessels = np.sin(0.21 * x + 0.05 * z) * np.sin(0.17 * y - 0.04 * z + 0.03 * x) - 0.965
    _blend_tissue(hu, np.minimum(np.minimum(20 * vessels, 1), lungs - 8), -250)
    _blend_tissue(hu, np.minimum(8 - np.hypot(x + 2, y - 6), z - 20), -1000)  # trachea
    _blend_tissue(hu, 18 - np.hypot(x, y - 56), 280)  # spine
    return hu


def _compute_lesion_depth_mm(points_mm: Floats) -> Float32s:
    points = _to_channels_first(points_mm - LESION_CENTRE_MM)
    return np.asarray(np.max([_compute_depth_mm(points, *lobe) for lobe in _LOBES], axis=0))


def _to_channels_first(points: Floats) -> Float32s:
    return np.ascontiguousarray(np.moveaxis(points, -1, 0), np.float32)


def _compute_depth_mm(points: Float32s, centre: ArrayLike, radii: ArrayLike) -> Float32s:
    """Return the approximate signed distance of each point from an ellipsoid, positive inside."""
    offset, size = (np.array(values, np.float32)[:, None, None] for values in (centre, radii))
    return np.asarray((1 - np.sqrt(np.square((points - offset) / size).sum(axis=0))) * size.min())


def _blend_tissue(hu: Float32s, depth_mm: Float32s, value: float) -> None:
    hu += np.clip(depth_mm / _EDGE_MM + 0.5, 0, 1) * (value - hu)
