"""The viewer's geometry, for each orientation of a scan."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.phantom.thorax import scanner_grid
from oncontour_service.review.mpr import make_view_grids, sample_slice
from tests.support import scans

SHAPE = (9, 12, 15)
STEPS = np.diag([3.0, 1.1, 0.8])[:, ::-1]
GRIDS = {
    **{
        position: scanner_grid(position, shape_zyx=SHAPE)
        for position in ("HFS", "FFS", "HFP", "FFP", "HFDL")
    },
    "sagittal": Grid.regular(SHAPE, (5, 6, 7), [(3, 0, 0), (0, 0, -1.1), (0, 0.8, 0)]),
    "oblique": Grid.regular(SHAPE, (5, 6, 7), Rotation.from_rotvec([0.3, 0.2, 0.1]).apply(STEPS)),
    "tilted": Grid.regular(SHAPE, (5, 6, 7), [(0, 0, 3), (0, 1, 0.3), (0.8, 0, 0)]),
    "uneven": scans.make_slices_at_depths([0, 1, 2, 5, 8, 13]),
}
DOWN_ACROSS = {
    "axial": [(0, 1, 0), (1, 0, 0)],
    "coronal": [(0, 0, -1), (1, 0, 0)],
    "sagittal": [(0, 0, -1), (0, 1, 0)],
}


@pytest.mark.parametrize("name", GRIDS)
def test_views_are_upright_and_each_pixel_shows_the_nearest_voxel(name):
    grid = GRIDS[name]
    voxel_ids = np.arange(np.prod(grid.shape_zyx)).reshape(grid.shape_zyx)
    for plane, view in make_view_grids(grid).items():
        for step, direction in zip(
            (view.step_y_mm, view.step_x_mm), DOWN_ACROSS[plane], strict=True
        ):
            assert step @ direction > 0.9 * np.linalg.norm(step)
        seen = set()
        for slice_index in range(view.shape_zyx[0]):
            pixels = sample_slice(voxel_ids, grid, view, slice_index, fill_value=-1)
            actual_zyx = np.transpose(np.unravel_index(pixels[pixels >= 0], grid.shape_zyx))
            expected_zyx = grid.patient_to_index(view.compute_slice_points_mm(slice_index))[
                pixels >= 0
            ]
            assert np.abs(actual_zyx - expected_zyx).max(initial=0) < 0.501
            seen.update(pixels.ravel().tolist())
        assert len(seen) > voxel_ids.size / 2
        assert plane != grid.plane or seen - {-1} == set(voxel_ids.ravel().tolist())
