"""A NIfTI file has one voxel size, and a mask keeps its scan's slices."""

import nibabel
import numpy as np
import pytest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.nifti import encode_nifti, read_nifti, read_nifti_labels
from tests.support import scans
from tests.support.errors import raises_code

SIZE, UNIT = np.diag([-2.5, -2.5, 4.5, 1]), np.diag([-1, -1, 1, 1])
TILTED = SIZE + np.outer([0, 1.5, 0, 0], [0, 0, 1, 0])


def write_file(path, *, sform, pixdim_from, qform_code, value=1):
    file = nibabel.Nifti1Image(np.full((4, 5, 6), value, np.float32), None)
    file.header.set_qform(pixdim_from, qform_code)
    if sform is not None:
        file.header.set_sform(sform, "scanner")
    file.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("sform", "pixdim_from", "qform_code"),
    [(UNIT, SIZE, 1), (UNIT, SIZE, 0), (SIZE, UNIT, 1), (SIZE, SIZE * [1, 1, 0.5, 1], 0)],
)
def test_sform_that_disagrees_with_pixdim_is_refused(tmp_path, sform, pixdim_from, qform_code):
    path = write_file(
        tmp_path / "a.nii", sform=sform, pixdim_from=pixdim_from, qform_code=qform_code
    )
    with raises_code("invalid_nifti", UnusableInput, match=r"sform.*pixdim"):
        read_nifti(path)


@pytest.mark.parametrize(
    ("sform", "pixdim_from", "qform_code"),
    [(SIZE, SIZE * 1.004, 1), (SIZE, UNIT, 0), (None, SIZE, 1), (TILTED, SIZE, 1)],
    ids=["rounded", "pixdim unset", "qform alone", "tilted"],
)
def test_one_voxel_size_is_read(tmp_path, sform, pixdim_from, qform_code):
    path = write_file(
        tmp_path / "a.nii", sform=sform, pixdim_from=pixdim_from, qform_code=qform_code
    )
    assert read_nifti(path).grid.spacing_zyx_mm == pytest.approx([4.5, 2.5, 2.5])


@pytest.mark.parametrize(("value", "expected"), [(0.9999, 1), (1 / 255, 1 / 255), (0.5, 0.5)])
def test_label_is_rounded_only_to_a_near_label(tmp_path, value, expected):
    path = write_file(tmp_path / "a.nii", sform=SIZE, pixdim_from=SIZE, qform_code=1, value=value)
    assert read_nifti_labels(path).voxels.max() == np.float32(expected)


@pytest.mark.parametrize(("step_mm", "decimals"), [(1.25, 1), (0.625, 1), (0.625, 2), (3.27, 1)])
def test_rounded_positions_keep_every_slice(tmp_path, step_mm, decimals):
    grid = scans.make_slices_at_depths(np.round(np.arange(200) * step_mm + 0.026, decimals))
    voxels = scans.make_noise_image(grid).voxels > 0
    (tmp_path / "mask.nii.gz").write_bytes(encode_nifti(Mask(voxels, grid)))
    image = read_nifti(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(image.voxels, voxels)
    assert image.grid.is_close_to(grid, tolerance_mm=0.101)
