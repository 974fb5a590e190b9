import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.nifti import encode_nifti, read_nifti
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_image
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from tests.support import scans

seeds = st.integers(0, 2**32 - 1)


@st.composite
def grids(draw):
    """Any orientation, with or without tilt, and with a step that may change halfway."""
    rng = np.random.default_rng(draw(seeds))
    rotation = (
        Rotation.random(rng=rng)
        if draw(st.booleans())
        else Rotation.create_group("O")[rng.integers(24)]
    )
    along_x, along_y, normal = rotation.as_matrix().T
    table = normal + draw(st.sampled_from([0, 0.35])) * along_y
    steps = np.repeat(rng.uniform(1, 5, draw(st.integers(1, 2))), 5)
    origins = rng.uniform(-600, 600, 3) + np.outer(np.cumsum(steps), table)
    shape = (draw(st.integers(4, 14)), draw(st.integers(4, 14)))
    return Grid.from_slices(
        origins, along_y * rng.uniform(0.5, 2), along_x * rng.uniform(0.5, 2), shape
    )


@given(grids(), seeds)
def test_index_to_patient_round_trip(grid, seed):
    index = np.random.default_rng(seed).uniform(-5, 20, (30, 3))
    assert grid.patient_to_index(grid.index_to_patient(index)) == pytest.approx(index, abs=1e-5)


@given(grids(), seeds)
def test_dicom_round_trip_in_any_geometry_and_file_order(grid, seed):
    rng = np.random.default_rng(seed)
    image, mask = scans.make_noise_image(grid), Mask(rng.random(grid.shape_zyx) < 0.6, grid)
    slices = ct_slices(image)
    series = scans.read_series_from_files([slices[n] for n in rng.permutation(len(slices))])
    scans.assert_same_image(read_pixels(series), image)
    content = encode_rtstruct(series, [Roi("GTV", mask)], scans.MODEL)
    scans.assert_same_image(union(read_rois(content, series), series.grid), mask)


@given(grids())
def test_resampling_preserves_a_linear_ramp(grid):
    slope = np.array([1.0, -2.0, 0.5])
    middle = grid.index_to_patient((np.array(grid.shape_zyx) - 1) / 2)
    ramp = np.array(
        [(grid.compute_slice_points_mm(z) - middle) @ slope for z in range(grid.shape_zyx[0])]
    )
    target = Grid.axial((3, 3, 3), middle, (0.2, 0.2, 0.2))
    expected = np.array([(target.compute_slice_points_mm(z) - middle) @ slope for z in range(3)])
    actual = resample_image(Image(ramp, grid), target, fill_value=99).voxels
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("angle", [0, 0.3])
def test_coarser_grid_averages_fine_stripes_and_fills_the_outside(angle):
    steps = Rotation.from_rotvec([0, 0, angle]).apply(np.eye(3)[::-1] * 0.5)
    grid = Grid.regular((8, 80, 80), np.array([3.5, 39.5, 39.5]) @ -steps, steps)
    stripes = Image(np.broadcast_to(np.arange(80) % 2 * 100, grid.shape_zyx), grid)
    actual = resample_image(
        stripes, Grid.axial((1, 41, 41), (0.25, 0, 0), (2, 2, 2)), fill_value=-7
    ).voxels
    assert actual[0, 15:26, 15:26] == pytest.approx(50, abs=4)
    assert actual[0, 0, 0] == -7


def test_volume_and_centre_weigh_each_slice_by_its_own_thickness():
    grid = scans.make_slices_at_depths([0, 1, 2, 6, 10])
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[[1, 3], 0, 0] = True
    assert Mask(voxels, grid).volume_cc == pytest.approx((1 + 4) * 1.1 * 0.8 / 1000)
    assert Mask(voxels, grid).centre_mm == pytest.approx([-20, -100, (1 * 1 + 6 * 4) / 5])


def test_simpleitk_agrees_on_dicom_and_nifti_geometry(tmp_path):
    steps = Rotation.from_rotvec([0.3, -0.5, 1]).apply(np.diag([3, 1.1, 0.8])[:, ::-1])
    grid = Grid.regular((12, 34, 40), (31, -120, -407), steps)
    mask = scans.make_asymmetric_mask(grid)
    scans.write_directory(ct_slices(scans.make_noise_image(grid)), tmp_path / "ct")
    (tmp_path / "mask.nii.gz").write_bytes(encode_nifti(mask))
    for files in (
        sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path / "ct"),
        tmp_path / "mask.nii.gz",
    ):
        sitk_image = sitk.ReadImage(files)
        position = sitk_image.TransformIndexToPhysicalPoint((33, 20, 9))
        assert position == pytest.approx(grid.index_to_patient((9, 20, 33)), abs=1e-3)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk_image), mask.voxels)
    scans.assert_same_image(read_nifti(tmp_path / "mask.nii.gz"), mask)


def test_nifti_of_uneven_slices_preserves_mask_position(tmp_path):
    grid = scans.make_slices_at_depths([*range(0, 10, 2), *range(10, 41, 6)])
    voxels = np.zeros(grid.shape_zyx, bool)
    voxels[3:8, 2:5, 1:7] = True
    (tmp_path / "mask.nii.gz").write_bytes(encode_nifti(Mask(voxels, grid)))
    actual = read_nifti(tmp_path / "mask.nii.gz")
    mask = Mask(actual.voxels > 0, actual.grid)
    assert mask.volume_cc == pytest.approx(Mask(voxels, grid).volume_cc)
    assert np.argwhere(mask.voxels.any(axis=(1, 2))).ravel().tolist() == list(range(3, 13))
