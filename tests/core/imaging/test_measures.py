import math

import numpy as np
import pytest
import torch
from monai import metrics

from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.measures import compare, compute_dice
from tests.support import scans

SPACING = (1.5, 0.5, 0.8)
GRID = Grid.axial((41, 121, 77), (0, 0, 0), SPACING)
POINTS = np.array([GRID.compute_slice_points_mm(z) for z in range(41)])
EMPTY = Mask(np.zeros(GRID.shape_zyx, bool), GRID)


def make_ball(radius, centre=(0, 0, 0)):
    return Mask(np.linalg.norm(POINTS - centre, axis=-1) <= radius, GRID)


def test_concentric_balls():
    actual = compare(make_ball(20), make_ball(15))
    assert actual.dice == pytest.approx(2 * 15**3 / (15**3 + 20**3), abs=0.005)
    assert actual.volume_difference_cc == pytest.approx(
        4 / 3 * math.pi * (20**3 - 15**3) / 1000, rel=0.01
    )
    for distance in (actual.hd95_mm, actual.hd95_mean_mm, actual.assd_mm):
        assert distance == pytest.approx(5, abs=0.6)
    assert actual.surface_dice == {1: 0, 2: 0, 3: 0}
    # Every circle of the inner ball is redrawn; an outline on pixels is a little longer than one.
    assert 1 <= actual.added_path_length_mm / (math.pi**2 * 15**2 / SPACING[0]) <= 1.08


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_shift_of_two_planes_is_measured_in_millimetres_along_each_axis(axis):
    first, second = np.zeros((2, *GRID.shape_zyx), bool)
    first.swapaxes(0, axis)[10, 5:30, 5:30] = second.swapaxes(0, axis)[12, 5:30, 5:30] = True
    actual, shift = compare(Mask(first, GRID), Mask(second, GRID)), 2 * SPACING[axis]
    assert (actual.hd95_mm, actual.hd95_mean_mm, actual.assd_mm) == pytest.approx([shift] * 3)
    assert actual.surface_dice == {mm: float(shift <= mm) for mm in (1, 2, 3)}


def test_two_hd95s_differ_where_only_one_side_has_an_outlier():
    actual = compare(
        Mask(make_ball(8, (-15, 0, 0)).voxels | make_ball(6, (20, 0, 0)).voxels, GRID),
        make_ball(8, (-15, 0, 0)),
    )
    assert actual.hd95_mm > 30
    assert actual.hd95_mean_mm == pytest.approx(actual.hd95_mm / 2)
    assert actual.added_path_length_mm == 0


@pytest.mark.filterwarnings("ignore:::monai")
def test_monai_agrees():
    prediction, reference = (
        make_ball(17, (3, -2, 1)),
        Mask(make_ball(14).voxels | make_ball(7, (14, 9, -8)).voxels, GRID),
    )
    actual = compare(prediction, reference)
    pair = [torch.from_numpy(mask.voxels)[None, None] for mask in (prediction, reference)]
    options = {"include_background": True, "spacing": SPACING}

    def compute_directed_hd95(first, second):
        return metrics.compute_hausdorff_distance(
            first, second, percentile=95, directed=True, **options
        ).item()

    assert actual.dice == pytest.approx(metrics.compute_dice(*pair).item())
    assert actual.hd95_mm == pytest.approx(
        max(compute_directed_hd95(*pair), compute_directed_hd95(*pair[::-1]))
    )
    assert actual.hd95_mean_mm == pytest.approx(
        (compute_directed_hd95(*pair) + compute_directed_hd95(*pair[::-1])) / 2
    )
    assd = metrics.compute_average_surface_distance(*pair, symmetric=True, **options)
    assert actual.assd_mm == pytest.approx(assd.item(), rel=1e-5)
    for mm, value in actual.surface_dice.items():
        assert value == pytest.approx(metrics.compute_surface_dice(*pair, [mm], **options).item())


def test_empty_masks():
    both = compare(EMPTY, EMPTY)
    assert (
        both.dice,
        both.hd95_mm,
        both.assd_mm,
        both.surface_dice[1],
        both.added_path_length_mm,
    ) == (1, 0, 0, 1, 0)
    for result in (compare(EMPTY, make_ball(9)), compare(make_ball(9), EMPTY)):
        assert (result.dice, result.surface_dice[3]) == (0, 0)
        assert result.hd95_mm == result.hd95_mean_mm == result.assd_mm == math.inf
    assert (
        compare(EMPTY, make_ball(9)).added_path_length_mm
        > compare(make_ball(9), EMPTY).added_path_length_mm
        == 0
    )


def test_dice_weighs_uneven_slices_and_needs_one_grid():
    grid = scans.make_slices_at_depths([0, 1, 2, 6, 10])
    first, second = np.zeros((2, *grid.shape_zyx), bool)
    first[[0, 4]] = second[4] = True
    assert compute_dice(Mask(first, grid), Mask(second, grid)) == pytest.approx(2 * 4 / (5 + 4))
    with pytest.raises(ValueError, match="different grids"):
        compute_dice(Mask(first, grid), Mask(second, scans.make_slices_at_depths([0, 1, 3, 6, 10])))
