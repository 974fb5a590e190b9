"""Damage that the libraries do not detect. `tests/mutation` searches for more."""

import gzip
import io
import struct
import tracemalloc
import zipfile

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.nifti import encode_nifti, read_nifti
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.labels import read_structure_set_summary
from oncontour_core.imaging.structures.reading import find_exported_hint, read_contours
from tests.mutation import elements, samples
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.scans import read_series_from_files, set_attributes

IMAGE = scans.make_noise_image(slice_count=4)
POINT = (31.0, -120.0, -407.0)


@pytest.fixture
def slices():
    return ct_slices(IMAGE)


def get_refusal_message(files, code):
    with raises_code(code, UnusableInput) as caught:
        find_exported_hint(series := read_series_from_files(files))
        read_pixels(series)
    return str(caught.value)


def set_compressed_pixels(dataset, stream, syntax):
    dataset.PixelData = encapsulate([bytes(stream)])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = syntax


@pytest.mark.parametrize(
    ("tags", "expected_message"),
    [
        ({"BitsStored": 10, "HighBit": 15}, "HighBit"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "not monochrome"),
        ({"ImageOrientationPatient": [0.992, 0, 0, 0, 1, 0]}, "unit vectors"),
        ({"Rows": [34, 34]}, "Rows is not one whole number"),
    ],
)
def test_inconsistent_header_is_refused(slices, tags, expected_message):
    assert expected_message in get_refusal_message(set_attributes(slices, **tags), "damaged_file")


def test_mixed_modalities_or_scales_are_refused(slices):
    slices[3].SOPClassUID = uid.MRImageStorage
    assert "003.dcm is MR in a series of CT" in get_refusal_message(slices, "unknown_pixel_units")
    set_attributes(slices, SOPClassUID=uid.MRImageStorage, RescaleSlope=2, RescaleIntercept=0)
    set_attributes(slices[1:2], RescaleSlope=None, RescaleIntercept=None)
    assert "001.dcm has no rescale" in get_refusal_message(slices, "unknown_pixel_units")


def test_wrong_column_count_is_refused_not_sheared():
    slices = ct_slices(scans.make_noise_image(Grid.axial((3, 8, 40), (0, 0, 0), (3, 1, 1))))
    assert "640 bytes of pixels" in get_refusal_message(
        set_attributes(slices, Columns=39), "damaged_file"
    )


@pytest.mark.parametrize(
    ("tag", "corrupt_tag", "expected_message"),
    [
        (b"\x10\0\x30\0", b"\x10\0\x20\0", "two values for PatientID"),
        (b"\x28\0\x52\x10", b"\x2a\0\x52\x10", "out of order"),
    ],
)
def test_corrupt_tag_is_refused(slices, tag, corrupt_tag, expected_message):
    set_attributes(slices, SOPClassUID=uid.MRImageStorage, RescaleSlope=2)
    assert expected_message in get_refusal_message(
        [encode_file(dataset).replace(tag, corrupt_tag, 1) for dataset in slices], "damaged_file"
    )


@pytest.mark.parametrize(
    ("original", "damaged", "keyword"),
    [
        (b"DS\x08\0-1000.25", b"FD\x08\0-1000.25", "RescaleIntercept"),
        (b"31.25\\", b"3\0\0\0\0\\", "ImagePositionPatient"),
    ],
)
def test_corrupt_number_is_refused(slices, original, damaged, keyword):
    position = ["31.25", *slices[0].ImagePositionPatient[1:]]
    set_attributes(slices[:1], RescaleIntercept="-1000.25", ImagePositionPatient=position)
    content = encode_file(slices[0]).replace(original, damaged, 1)
    assert f"{keyword} cannot be decoded" in get_refusal_message(
        [content, *slices[1:]], "damaged_file"
    )


def test_stream_inconsistent_with_header_is_refused(slices):
    set_compressed_pixels(
        slices[0], imagecodecs.jpegls_encode(slices[0].pixel_array), uid.JPEGLSLossless
    )
    set_attributes(slices[:1], BitsAllocated=8, BitsStored=8, HighBit=7)
    assert "more bits than" in get_refusal_message(slices, "damaged_file")
    set_attributes(slices[:1], BitsAllocated=16, BitsStored=16, HighBit=15)
    signed = imagecodecs.jpeg2k_encode(IMAGE.voxels[0], codecformat="j2k", reversible=True)
    set_compressed_pixels(slices[0], signed, uid.JPEG2000Lossless)
    assert "is signed, and the header says unsigned" in get_refusal_message(slices, "damaged_file")
    oversized = signed[:8] + struct.pack(">6I", 60_000, 60_000, 0, 0, 60_000, 60_000) + signed[32:]
    set_compressed_pixels(slices[0], oversized, uid.JPEG2000Lossless)
    assert "(60000, 60000)" in get_refusal_message(slices, "damaged_file")


def test_fragments_are_not_taken_for_plain_pixels(slices):
    set_compressed_pixels(slices[0], slices[0].PixelData, uid.RLELossless)
    content = encode_file(slices[0]).replace(b"1.2.840.10008.1.2.5", b"1.2.840.10008.1.2.1")
    assert "not in its transfer syntax" in get_refusal_message(
        [content, *slices[1:]], "damaged_file"
    )


def test_length_that_resembles_a_vr_is_read():
    image = scans.make_noise_image(Grid.axial((2, 33, 257), (0, 0, 0), (3, 1, 1)))  # 0x4242 bytes
    slices = ct_slices(image)
    for dataset in slices:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    scans.assert_same_image(read_pixels(read_series_from_files(slices)), image)


def test_big_endian_bytes_are_not_swapped(slices):
    pixels = (IMAGE.voxels % 256).astype(np.uint8)
    for dataset, slice_pixels in zip(slices, pixels, strict=True):
        dataset.set_pixel_data(slice_pixels, "MONOCHROME2", 8)
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    series = read_series_from_files(
        set_attributes(slices, SOPClassUID=uid.MRImageStorage, RescaleIntercept=0)
    )
    np.testing.assert_array_equal(read_pixels(series).voxels, pixels)


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize("intercept", [-20_000, -8192, -1024, 0, 1024])
def test_rescale_clips_without_overflow(slices, dtype, intercept):
    stored = np.linspace(0, 65535, 34 * 40).astype(np.uint16).view(dtype).reshape(34, 40)
    slices[0].set_pixel_data(stored, "MONOCHROME2", 16)
    slices[0].RescaleIntercept = intercept
    expected = np.clip(stored.astype(int) + intercept, -1024, 32767)
    np.testing.assert_array_equal(read_pixels(read_series_from_files(slices)).voxels[0], expected)


def corrupt_directory_entry(content, number, offset, layout, value):
    position = [n for n in range(len(content)) if content.startswith(b"PK\1\2", n)][number]
    struct.pack_into(layout, corrupted := bytearray(content), position + offset, value)
    return corrupted


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: corrupt_directory_entry(content, -2, 32, "<H", 53),
        lambda content: corrupt_directory_entry(content, -1, 52, "c", b"/"),
        lambda content: corrupt_directory_entry(content, 0, 20, "<I", 2**31),
        lambda content: corrupt_directory_entry(content, 0, 24, "<I", 2**31),
        lambda content: corrupt_directory_entry(content, -1, 16, "12s", b""),
        lambda content: scans.encode_zip({"a.zip": content, "b": bytes(99)}, zipfile.ZIP_STORED)[
            :-150
        ],
    ],
    ids=[
        "overlong entry",
        "now a directory",
        "packed size",
        "size",
        "emptied",
        "cut after an inner zip",
    ],
)
def test_corrupt_zip_directory_is_refused(slices, tmp_path, corrupt):
    (tmp_path / "scan.zip").write_bytes(corrupt(scans.encode_zip(slices)))
    with pytest.raises(UnusableInput) as caught:
        scans.load_scan(tmp_path / "scan.zip")
    assert caught.value.code in ("damaged_zip", "damaged_file")


def test_nested_zips_have_one_directory_size_limit(tmp_path):
    with zipfile.ZipFile(inner := io.BytesIO(), "w") as archive:
        for number in range(300):
            archive.mkdir(f"{number:060000}")
    (tmp_path / "scan.zip").write_bytes(
        scans.encode_zip(dict.fromkeys(["a.zip", "b.zip"], inner.getvalue()))
    )
    with raises_code("too_many_files", UnusableInput), open_sources(tmp_path / "scan.zip"):
        pass


def test_unused_header_elements_are_not_retained(slices):
    for dataset in slices:
        dataset.add_new(0x0019_1001, "OB", bytes(2**20))
    files = scans.name_files(slices)
    tracemalloc.start()
    series = read_series_from_files(files)
    retained_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(series.frames), retained_bytes < 2**20) == (4, True)


@pytest.mark.parametrize("syntax", uid.UncompressedTransferSyntaxes)
def test_hint_is_read_in_every_syntax_and_refused_if_truncated(slices, syntax):
    hint = scans.make_hint_structure_set(slices, [POINT])
    hint.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(file := io.BytesIO(), hint)
    content = file.getvalue()
    assert find_exported_hint(read_series_from_files([*slices, content])).low_mm == POINT
    assert "004.dcm is damaged" in get_refusal_message([*slices, content[:-100]], "damaged_file")


def test_damaged_structure_set_without_hint_is_ignored(slices):
    content = encode_file(
        scans.make_hint_structure_set(set_attributes(slices, PatientName="Hinton"), [POINT])
    )
    series = read_series_from_files([*slices, content.replace(b"AI_HINT", b"Trachea")[:-99]])
    assert len(series.structure_sets) == 1
    assert find_exported_hint(series) is None


def test_another_patients_hint_is_refused(slices):
    (hint,) = set_attributes([scans.make_hint_structure_set(slices, [POINT])], PatientID="other")
    get_refusal_message([*slices, hint], "hint_patient_mismatch")


@pytest.mark.parametrize("undefined_lengths", [False, True])
def test_truncated_structure_set_is_refused(undefined_lengths):
    file = samples.make_label_sample("structure set", uid.ExplicitVRLittleEndian)
    content = elements.encode_file(file, undefined_lengths=undefined_lengths)
    assert read_structure_set_summary(content + bytes(100)).approval == "REJECTED"
    prefixes = [content[:length] for length in range(1000, len(content), 23)]
    truncated = [prefix for prefix in prefixes if not elements.parse_file(prefix).is_complete]
    assert len(truncated) > 50
    for prefix in truncated:
        with raises_code("damaged_file", UnusableInput):
            read_structure_set_summary(prefix)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        (b"\x84\0IS\2\0002 ", b"\x84\0IS\2\0001 ", "two regions have one ReferencedROINumber"),
        (b"\x22\0IS\2\0002 ", b"\x22\0IS\2\0007 ", "numbered differently"),
        (b"CLOSED_PLANAR", b"CLOSED_PLANAS", "ContourGeometricType"),
        (b"\x060\x50\0DS", b"\x060\x51\0DS", "lost its ContourData"),
        (b"\x060\x42\0CS", b"\x060\x43\0CS", "ContourGeometricType"),
        (b"REJECTED", b"REJECTEX", "ApprovalStatus"),
        (b"\x060\x26\0LO", b"\x060\x26\0US", "ROIName is no text"),
    ],
)
def test_inconsistent_structure_set_is_refused(old, new, expected_message):
    content = elements.encode_file(
        samples.make_label_sample("structure set", uid.ExplicitVRLittleEndian)
    )
    with raises_code("damaged_file", UnusableInput, match=expected_message):
        read_contours(corrupted := content.replace(old, new, 1))
        read_structure_set_summary(corrupted)


def test_duplicate_element_after_undefined_length_sequence_is_refused():
    file = samples.make_label_sample("structure set", uid.ExplicitVRLittleEndian)
    content, original = (
        elements.encode_file(file, undefined_lengths=True),
        b"\x060\x42\0CS\x0e\0CLOSED_PLANAR ",
    )
    with raises_code("damaged_file", UnusableInput, match="garbled"):
        read_contours(content.replace(original, original + b"\x060\x42\0CS\x06\0POINT ", 1))


def test_structure_set_may_end_in_padding_and_have_no_status(slices):
    (hint,) = set_attributes([scans.make_hint_structure_set(slices, [POINT])], ApprovalStatus=None)
    hint.DataSetTrailingPadding = bytes(40)
    assert read_structure_set_summary(encode_file(hint)).names == ("AI_HINT",)


def test_interpolated_contours_count():
    content = elements.encode_file(
        samples.make_label_sample("structure set", uid.ExplicitVRLittleEndian)
    )
    dataset = pydicom.dcmread(io.BytesIO(content))
    dataset.ROIContourSequence[1].ContourSequence[1].ContourGeometricType = "INTERPOLATED_PLANAR"
    (tumour,) = read_contours(encode_file(dataset), names=["GTV"])
    assert len(tumour.outlines_mm) == 3


def test_nifti_has_its_checksum_and_its_units_read(tmp_path):
    file = nibabel.Nifti1Image(np.tile(IMAGE.voxels, (4, 2, 2)), np.diag([0.001, 0.002, 0.003, 1]))
    file.header.set_xyzt_units("meter")
    content, path = gzip.compress(file.to_bytes()), tmp_path / "scan.nii.gz"
    path.write_bytes(content)
    assert read_nifti(path).grid.spacing_zyx_mm == pytest.approx([3, 2, 1])
    for position in range(3000, len(content) - 20, 997):
        path.write_bytes(
            content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]
        )
        with raises_code("invalid_nifti", UnusableInput):
            read_nifti(path)


def test_near_coincident_slices_do_not_inflate_nifti():
    grid = scans.make_slices_at_depths([0, 0.03, *range(3, 30, 3)])
    content = encode_nifti(Mask(np.ones(grid.shape_zyx, bool), grid), compressed=False)
    assert nibabel.Nifti1Image.from_bytes(content).shape == (10, 8, 88)
