"""Every awkward public series matches its reference, or is refused for a true reason."""

import numpy as np
import pydicom
import pytest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.nifti import read_nifti
from tests.support import scans
from tests.support.environment import SHARED_DATA
from tests.support.errors import raises_code

pytestmark = pytest.mark.shared

AWKWARD = SHARED_DATA / "awkward"
CONVERTED = [
    "generic/anatomical/002_non_isotropic",
    "generic/compressed_j2k/001",
    "generic/compressed_jpeg/001",
    "hitachi/anatomical/001",
    "siemens_multiframe/anatomical/001",
]


@pytest.mark.parametrize(
    ("directory", "reference"),
    [
        *((f"dicom2nifti/{name}", f"dicom2nifti/{name}_ground_truth.nii.gz") for name in CONVERTED),
        ("dcm_qa_sag/In", "dcm_qa_sag/Ref/2_gre_field_mapping_PMUlog.nii"),
    ],
)
def test_voxel_values_and_positions_match_reference(directory, reference):
    _, image = scans.load_scan(AWKWARD / directory)
    reference_image = read_nifti(AWKWARD / reference)
    assert image.voxels.size == reference_image.voxels.size
    positions = np.array([image.grid.compute_slice_points_mm(z) for z in range(len(image.voxels))])
    index = reference_image.grid.patient_to_index(positions)
    assert np.abs(index - np.round(index)).max() < 0.02
    expected = reference_image.voxels[*np.moveaxis(np.round(index).astype(int), -1, 0)]
    np.testing.assert_allclose(image.voxels, expected, atol=1e-3)


def test_tilted_uneven_series_keeps_slice_positions():
    series, image = scans.load_scan(AWKWARD / "tilted-uneven-ct.zip")
    assert image.voxels.shape == (28, 512, 512)
    assert np.degrees(np.arccos(series.grid.normal[2])) == pytest.approx(18.5, abs=0.01)
    steps = np.diff(series.grid.origins_mm[:, 2])
    assert steps == pytest.approx([4.22] * 13 + [1.14] + [7.38] * 13)


@pytest.mark.parametrize(
    ("path", "shape"),
    [
        ("pydicom/dicomdirtests/98892001", (5, 16, 16)),
        ("pydicom_data/eCT_Supplemental.dcm", (2, 512, 512)),
    ],
)
def test_series_without_a_reference_agree_with_pydicom(path, shape):
    series, image = scans.load_scan(AWKWARD / path)
    assert image.voxels.shape == shape
    frame = series.frames[0]
    file = AWKWARD / path if frame.number else AWKWARD / path / frame.file.source.name
    stored = pydicom.dcmread(file).pixel_array.reshape(-1, *shape[1:])[(frame.number or 1) - 1]
    np.testing.assert_array_equal(image.voxels[0], np.maximum(stored.astype(int) - 1024, -1024))


@pytest.mark.parametrize(
    ("path", "code", "expected_message"),
    [
        ("dicom2nifti/failing/notavolume", "not_a_volume", None),
        ("dicom2nifti/failing/sliceorientation", "inconsistent_geometry", "differ in orientation"),
        ("pydicom/dicomdirtests/77654033", "missing_slices", "161 slices are missing"),
        ("pydicom/dicomdirtests/77654033/CR1", "no_images", "Computed Radiography"),
        ("pydicom/dicomdirtests/98892001/CT2N", "no_images", r"localiser \(2\)"),
        ("pydicom/dicomdirtests/98892003", "not_a_volume", None),
        ("pydicom/rtstruct.dcm", "no_images", "RT Structure Set"),
        ("pydicom/charset", "damaged_file", "has no SeriesInstanceUID"),
        *(
            (
                f"pydicom_data/emri_small{kind}.dcm",
                "damaged_file",
                "has no PerFrameFunctionalGroupsSequence",
            )
            for kind in ("", "_RLE", "_big_endian", "_jpeg_2k_lossless", "_jpeg_ls_lossless")
        ),
    ],
)
def test_unusable_public_series_are_refused(path, code, expected_message):
    with raises_code(code, UnusableInput, match=expected_message):
        scans.load_scan(AWKWARD / path)
