"""The viewer's contours: equal to those of a full mask, in bounded memory."""

import io
import tracemalloc

import numpy as np
import pytest

from oncontour_core.imaging.contours import fill_outlines, trace_outlines
from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.structures.reading import RoiContours, rasterise_contours
from oncontour_service.review.mpr import make_view_grids, sample_slice
from oncontour_service.review.overlays import Views, write_views
from tests.service.test_mpr import GRIDS


def make_region(grid, outlines_by_slice, name="GTV"):
    outlines_mm = [
        grid.index_to_patient(np.insert(np.asarray(outline, float), 0, z, axis=1))
        for z, outlines in outlines_by_slice.items()
        for outline in outlines
    ]
    return RoiContours(name, "", "1.2.3", outlines_mm, xor=False)


def make_square(low, high):
    return [(low, low), (low, high), (high, high), (high, low)]


def build_views(regions, grid, **options):
    file = io.BytesIO()
    write_views(
        file, [("approved", region) for region in regions], grid, make_view_grids(grid), **options
    )
    return Views.model_validate_json(file.getvalue())


@pytest.mark.parametrize("grid_name", GRIDS)
def test_outlines_enclose_the_regions_voxels_in_every_view(grid_name):
    grid = GRIDS[grid_name]
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[1:5, 2:8, 3:10] = np.random.default_rng(0).random((4, 6, 7)) < 0.6
    voxels[2] = voxels[3, :4] = False
    name = '"}%b<GTV>\\'
    region = make_region(grid, dict(enumerate(map(trace_outlines, voxels))), name)
    assert rasterise_contours(region, grid).voxels.sum() == voxels.sum()

    (overlay,) = build_views([region], grid).overlays
    assert (overlay.name, overlay.omitted_planes) == (name, [])
    points = grid.index_to_patient(np.argwhere(voxels))
    expected_focus = points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()]
    assert overlay.focus_mm == pytest.approx(expected_focus, abs=1e-6)
    for plane, view in make_view_grids(grid).items():
        for slice_index in range(view.shape_zyx[0]):
            lines = overlay.outlines[plane].get(slice_index, [])
            rings = [np.reshape(line, (-1, 2))[:, ::-1] for line in lines]
            actual = fill_outlines(rings, view.shape_yx, xor=True)
            np.testing.assert_array_equal(
                actual, sample_slice(voxels, grid, view, slice_index, fill_value=0)
            )


def test_region_outside_the_scan_is_left_out():
    grid = Grid.axial((4, 8, 8), (0, 0, 0), (2, 1, 1))
    regions = [make_region(grid, {z: [make_square(1.5, 4.5)]}, str(z)) for z in (-3, 1, 9, 2)]
    assert [overlay.name for overlay in build_views(regions, grid).overlays] == ["1", "2"]


def test_view_past_the_size_limit_is_omitted_and_named():
    grid = Grid.axial((20, 40, 40), (0, 0, 0), (2, 1, 1))
    large = make_region(grid, {z: [make_square(1.5, 37.5)] for z in range(20)})
    small = make_region(grid, {3: [make_square(1.5, 3.5)]})
    first, second = build_views([large, small], grid, max_outline_bytes=5000).overlays
    assert first.omitted_planes == ["coronal", "sagittal"]
    assert [len(outlines) for outlines in first.outlines.values()] == [20, 0, 0]
    assert second.omitted_planes == []
    assert all(second.outlines.values())


def test_body_sized_region_is_never_held_as_coordinates(tmp_path):
    grid = Grid.axial((80, 80, 80), (0, 0, 0), (1, 1, 1))
    region = make_region(grid, {z: [make_square(0.5, 78.5)] for z in range(80)})
    views = make_view_grids(grid)
    with (tmp_path / "views.json").open("wb") as file:
        tracemalloc.start()
        try:
            write_views(file, [("approved", region)], grid, views)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak_bytes < 4 * np.prod(grid.shape_zyx)
    (overlay,) = Views.model_validate_json((tmp_path / "views.json").read_bytes()).overlays
    assert [len(outlines) for outlines in overlay.outlines.values()] == [80, 78, 78]
