"""The SEG writer, against highdicom as an independent reader."""

import io

import highdicom
import numpy as np
import pytest

from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.phantom.thorax import scanner_grid
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.seg_writer import encode_seg
from tests.support import scans
from tests.support.environment import run_program


def write_seg(shape_yx, position="HFS"):
    """Return the file, its source slices, and the voxels of two segments that share slice 3."""
    grid = scanner_grid(position, shape_zyx=(8, *shape_yx), spacing_zyx_mm=(3, 1.1, 0.8))
    labels = np.random.default_rng(0).integers(3, size=grid.shape_zyx)
    slice_indices = np.arange(8)[:, None, None]
    masks = [
        (labels == 1) & np.isin(slice_indices, (1, 2, 3)),
        (labels == 2) & np.isin(slice_indices, (3, 6)),
    ]
    rois = [Roi(f"GTVp{index}^AI", Mask(mask, grid)) for index, mask in enumerate(masks)]
    slices = scans.ct_slices(scans.make_noise_image(grid))
    return (
        encode_seg(scans.read_series_from_files(slices), rois, scans.MODEL),
        slices,
        np.stack(masks, axis=-1),
    )


@pytest.mark.parametrize("shape_yx", [(34, 40), (33, 35), (35, 34)])
def test_frames_decode_exactly_when_they_do_not_end_on_a_byte_boundary(shape_yx):
    content, slices, expected = write_seg(shape_yx)
    seg = highdicom.seg.segread(io.BytesIO(content))
    indices = [1, 2, 3, 6]
    actual = seg.get_pixels_by_source_instance([slices[i].SOPInstanceUID for i in indices])
    np.testing.assert_array_equal(actual, expected[indices])
    assert seg.NumberOfFrames == 5


@pytest.mark.parametrize("position", ["HFS", "FFS", "HFP"])
def test_reader_that_uses_only_geometry_finds_the_same_patient_positions(position):
    content, slices, masks = write_seg((33, 35), position)
    volume = highdicom.seg.segread(io.BytesIO(content)).get_volume(segment_numbers=[2])
    actual = volume.map_indices_to_reference(np.argwhere(volume.array[..., 0]))
    expected = scans.read_series_from_files(slices).grid.index_to_patient(
        np.argwhere(masks[..., 1])
    )
    assert len(actual) == len(expected)
    assert actual.mean(axis=0) == pytest.approx(expected.mean(axis=0), abs=1e-3)


@pytest.mark.needs("dciodvfy")
def test_dciodvfy_accepts_two_segments_with_an_odd_pixel_count(tmp_path):
    (tmp_path / "seg.dcm").write_bytes(write_seg((33, 35))[0])
    output = run_program("dciodvfy", tmp_path / "seg.dcm", check=False).stderr
    assert "Segmentation" in output
    assert "Error" not in output
