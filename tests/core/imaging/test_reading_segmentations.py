"""Each frame of a DICOM Segmentation lands at its own position."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.encoding import encode_file, make_dataset
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.labels import read_label
from tests.support import scans
from tests.support.errors import raises_code


def make_grid(depths_mm, step_y_mm=(0, 1.1, 0)):
    origins = np.array([(-20, -100, depth) for depth in depths_mm], float)
    return Grid.from_slices(origins, np.array(step_y_mm), np.array([0.8, 0, 0]), (31, 35))


GRID = make_grid(np.arange(12) * 3)
SERIES = scans.read_series_from_files(ct_slices(scans.make_noise_image(GRID)))
TUMOUR = scans.make_asymmetric_mask(GRID)


def pack_bits(planes):
    return np.packbits(planes, bitorder="little").tobytes()


def make_seg(mask, series=SERIES, *, encode=pack_bits, measures=None, **tags):
    """Return a minimal SEG with segment 7. Empty frames are omitted, and the order is reversed."""
    indices = np.flatnonzero(mask.voxels.any(axis=(1, 2)))[::-1]
    slices = ct_slices(scans.make_noise_image(mask.grid))
    first = slices[0]
    measures = {"SliceThickness": first.SliceThickness} if measures is None else measures
    seg = make_dataset(
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID=uid.generate_uid(),
        FrameOfReferenceUID=series.identity.get_uid("FrameOfReferenceUID"),
        SegmentationType="BINARY",
        SegmentSequence=[make_dataset(SegmentNumber=7, SegmentLabel="GTV")],
        NumberOfFrames=len(indices),
        Rows=first.Rows,
        Columns=first.Columns,
        BitsAllocated=1,
        SharedFunctionalGroupsSequence=[
            make_dataset(
                PlaneOrientationSequence=[
                    make_dataset(ImageOrientationPatient=first.ImageOrientationPatient)
                ],
                PixelMeasuresSequence=[make_dataset(PixelSpacing=first.PixelSpacing, **measures)],
            )
        ],
        PerFrameFunctionalGroupsSequence=[
            make_dataset(
                PlanePositionSequence=[
                    make_dataset(ImagePositionPatient=slices[z].ImagePositionPatient)
                ]
            )
            for z in indices
        ],
    )
    seg.add_new("PixelData", "OB", encode(mask.voxels[indices]))
    seg.file_meta = FileMetaDataset(make_dataset(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
    return scans.set_attributes([seg], **tags)[0]


def read_voxels(seg, series=SERIES):
    return read_label(encode_file(seg), series, ["GTV"]).voxels


@pytest.mark.parametrize(
    "grid",
    [
        GRID,
        make_grid(np.round(np.arange(12) * 3.75, 1)),
        make_grid([0, 2, 4, 6, 8, 11, 14, 17, 20, 23, 26, 29]),
        make_grid(np.arange(12) * 3, (0, 1.1 * np.cos(0.2), -1.1 * np.sin(0.2))),
    ],
    ids=["even", "rounded", "uneven", "tilted"],
)
@pytest.mark.parametrize(
    "measures", [{}, {"SpacingBetweenSlices": 1}, {"SliceThickness": 9, "SpacingBetweenSlices": 30}]
)
def test_frames_land_on_their_own_slices(grid, measures):
    series, mask = (
        scans.read_series_from_files(ct_slices(scans.make_noise_image(grid))),
        scans.make_asymmetric_mask(grid),
    )
    seg = make_seg(mask, series, measures=measures)
    np.testing.assert_array_equal(read_voxels(seg, series), mask.voxels)


@pytest.mark.parametrize("measures", [None, {"SliceThickness": 3, "SpacingBetweenSlices": 18}])
def test_omitted_frames_between_two_thin_lesions_stay_empty(measures):
    voxels = np.zeros(GRID.shape_zyx, bool)
    voxels[[2, 8]] = TUMOUR.voxels[2]
    seg = make_seg(Mask(voxels, GRID), measures=measures)
    np.testing.assert_array_equal(read_voxels(seg), voxels)


@pytest.mark.parametrize(
    "grid",
    [
        GRID.crop(np.s_[:, 3:29, 2:34]),
        Grid.regular(
            (12, 31, 35), GRID.index_to_patient((0, 30, 0)), GRID.steps_zyx_mm * [1, -1, 1]
        ),
        Grid.regular((12, 35, 31), GRID.origins_mm[0], GRID.steps_zyx_mm[[0, 2, 1]]),
        Grid.regular((35, 12, 31), GRID.origins_mm[0], GRID.steps_zyx_mm[[2, 0, 1]]),
        Grid.regular((36, 31, 35), (-20, -100, -1), GRID.steps_zyx_mm / [1, 1, 3]),
    ],
    ids=["cropped", "flipped", "transposed", "sagittal", "finer"],
)
def test_segmentation_on_its_own_grid_is_resampled(grid):
    np.testing.assert_array_equal(read_voxels(make_seg(resample_mask(TUMOUR, grid))), TUMOUR.voxels)


def test_thick_frames_cover_the_slices_between_them():
    coarse = GRID.crop(np.s_[1::3, :, :])
    voxels = np.zeros(coarse.shape_zyx, bool)
    voxels[1:3, 5:20, 5:20] = True
    assert read_voxels(make_seg(Mask(voxels, coarse)))[:, 9, 9].nonzero()[0].tolist() == [
        *range(3, 9)
    ]


@pytest.mark.parametrize(
    ("encode", "tags"),
    [
        (lambda planes: b"".join(map(pack_bits, planes)), {}),
        (
            lambda planes: np.where(planes, 60, 40).astype("u1").tobytes(),
            {"SegmentationType": "FRACTIONAL", "BitsAllocated": 8, "MaximumFractionalValue": 100},
        ),
        (
            lambda planes: np.where(planes, 7, 300).astype("<u2").tobytes(),
            {"SegmentationType": "LABELMAP", "BitsAllocated": 16},
        ),
    ],
    ids=["frames padded to bytes", "fractional", "label map"],
)
def test_pixel_encodings(encode, tags):
    np.testing.assert_array_equal(
        read_voxels(make_seg(TUMOUR, encode=encode, **tags)), TUMOUR.voxels
    )


def test_compressed_binary_frames():
    def encode(planes):
        options = {"codecformat": "j2k", "reversible": True, "bitspersample": 1}
        return encapsulate([imagecodecs.jpeg2k_encode(p.view("u1"), **options) for p in planes])

    seg = make_seg(TUMOUR, encode=encode)
    seg.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    np.testing.assert_array_equal(read_voxels(seg), TUMOUR.voxels)


def test_frames_of_other_segments_are_excluded():
    seg = make_seg(TUMOUR)
    seg.SegmentSequence.append(make_dataset(SegmentNumber=2, SegmentLabel="Heart"))
    with raises_code("damaged_file", UnusableInput, match="ReferencedSegmentNumber"):
        read_voxels(seg)
    for index, group in enumerate(seg.PerFrameFunctionalGroupsSequence):
        group.SegmentIdentificationSequence = [
            make_dataset(ReferencedSegmentNumber=7 if index else 2)
        ]
    np.testing.assert_array_equal(read_voxels(seg)[:8], TUMOUR.voxels[:8])
    assert not read_voxels(seg)[8:].any()


@pytest.mark.parametrize(
    ("seg", "code", "expected_message"),
    [
        (
            make_seg(TUMOUR, FrameOfReferenceUID="1.2.3"),
            "frame_of_reference_mismatch",
            "segmentation",
        ),
        (make_seg(TUMOUR, NumberOfFrames=3), "damaged_file", "number of frames"),
        (make_seg(TUMOUR, Rows=30), "damaged_file", "bytes of pixels"),
        (
            make_seg(scans.make_asymmetric_mask(make_grid(np.arange(12) * 2)), measures={}),
            "unknown_slice_thickness",
            "SliceThickness",
        ),
    ],
)
def test_uncertain_position_is_refused(seg, code, expected_message):
    with raises_code(code, UnusableInput, match=expected_message):
        read_voxels(seg)
