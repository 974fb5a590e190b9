"""An ambiguous position, pixel value or patient is refused, with a code for the cause."""

import zipfile

import imagecodecs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid
from pydicom.encaps import encapsulate

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.reading import find_exported_hint
from oncontour_core.limits import Limits
from tests.support import large_inputs, scans
from tests.support.errors import raises_code
from tests.support.scans import make_sibling_instance, read_series_from_files, set_attributes

IMAGE = scans.make_noise_image(slice_count=24)


@pytest.fixture
def slices():
    return ct_slices(IMAGE)


def compress(dataset, syntax):
    if syntax == uid.RLELossless:
        dataset.compress(syntax, encoding_plugin="pydicom")
    else:
        dataset.PixelData = encapsulate([bytes(imagecodecs.jpegls_encode(dataset.pixel_array))])
        dataset["PixelData"].VR = "OB"
        dataset.file_meta.TransferSyntaxUID = syntax


def get_refusal_message(files, code, **options):
    with raises_code(code, UnusableInput) as caught:
        read_pixels(read_series_from_files(files, **options))
    assert "PHANTOM" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("numbered", [True, False])
@pytest.mark.parametrize(
    "removed_indices", [[9], [1], [22], [5, 6, 7], [4, 6], [3, 15], [8, 10, 12]]
)
def test_missing_slices_are_refused(slices, removed_indices, numbered):
    kept = [dataset for n, dataset in enumerate(slices) if n not in removed_indices]
    if not numbered:
        set_attributes(kept, InstanceNumber=None, SliceThickness=None)
    message = get_refusal_message(kept, "missing_slices")
    assert message.startswith(f"{len(removed_indices)} slice")
    assert f"between z = {IMAGE.grid.origins_mm[removed_indices[0] - 1, 2]:.1f} and" in message


def test_alternate_missing_slices_are_refused(slices):
    assert "6 slices are missing" in get_refusal_message(
        slices[:6] + slices[7:18:2] + slices[18:], "missing_slices"
    )


def test_duplicate_position_is_refused(slices):
    assert "Two images lie at one position (005.dcm and 024.dcm)" in get_refusal_message(
        [*slices, make_sibling_instance(slices[5], PixelData=slices[6].PixelData)],
        "duplicate_position",
    )


def test_one_uid_at_two_positions_is_refused(slices):
    slices[3].SOPInstanceUID = slices[4].SOPInstanceUID
    assert "one SOP Instance UID (003.dcm and 004.dcm)" in get_refusal_message(
        slices, "duplicate_instance_uid"
    )


def test_one_uid_with_different_pixels_is_refused(slices):
    files = list(map(encode_file, slices))
    slices[3].PixelData = slices[4].PixelData
    assert "one SOP Instance UID (003.dcm and 024.dcm)" in get_refusal_message(
        [*files, slices[3]], "duplicate_instance_uid"
    )


@pytest.mark.parametrize(
    ("tags", "code", "expected_message"),
    [
        ({"PatientID": "other"}, "identity_mismatch", "disagree on the patient (ID)"),
        ({"PatientName": "Other^One"}, "identity_mismatch", "disagree on the patient (name)"),
        ({"StudyInstanceUID": "1.2.3"}, "identity_mismatch", "disagree on the study"),
        (
            {"FrameOfReferenceUID": "1.2.3"},
            "identity_mismatch",
            "disagree on the frame of reference",
        ),
        ({"PixelSpacing": [1, 1]}, "inconsistent_geometry", "differ in pixel spacing"),
        (
            {"ImageOrientationPatient": [-1, 0, 0, 0, 1, 0]},
            "inconsistent_geometry",
            "differ in orientation",
        ),
        (
            {"RescaleSlope": None, "RescaleIntercept": None},
            "unknown_pixel_units",
            "023.dcm has no rescale",
        ),
        ({"RescaleSlope": None}, "damaged_file", "023.dcm is damaged: it has no RescaleSlope"),
        ({"RescaleSlope": 0}, "damaged_file", "023.dcm is damaged: its RescaleSlope is 0"),
        ({"RescaleType": "MGML"}, "unknown_pixel_units", "rescale type MGML"),
        (
            {"ImagePositionPatient": None},
            "damaged_file",
            "023.dcm is damaged: it has no ImagePositionPatient",
        ),
        ({"ImagePositionPatient": [0, 1e30, 0]}, "damaged_file", "not 3 plausible numbers"),
        (
            {"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]},
            "damaged_file",
            "not two perpendicular unit vectors",
        ),
        ({"PixelSpacing": [-1.1, 0.8]}, "damaged_file", "not positive"),
        ({"PixelData": None}, "damaged_file", "023.dcm is damaged: it ends before its pixels"),
    ],
)
def test_inconsistent_last_slice_is_refused(slices, tags, code, expected_message):
    set_attributes(slices[-1:], **tags)
    assert expected_message in get_refusal_message(slices, code)


@pytest.mark.parametrize("syntax", [None, uid.JPEGLSLossless, uid.RLELossless])
@pytest.mark.parametrize("size", [(40, 34), (17, 40), (35, 40)])
def test_wrong_matrix_size_is_refused(slices, syntax, size):
    if size == (40, 34) and syntax != uid.JPEGLSLossless:
        size = (34, 39)  # only a JPEG stream can tell rows from columns
    for dataset in slices if syntax else ():
        compress(dataset, syntax)
    get_refusal_message(set_attributes(slices, Rows=size[0], Columns=size[1]), "damaged_file")


@given(
    st.floats(0, 1, exclude_max=True), st.sampled_from([None, uid.JPEGLSLossless, uid.RLELossless])
)
def test_truncated_last_slice_is_named(fraction, syntax):
    *others, last = ct_slices(scans.make_noise_image(slice_count=4))
    if syntax:
        compress(last, syntax)
    content = encode_file(last)
    assert "003.dcm" in get_refusal_message(
        [*others, content[: int(fraction**3 * (len(content) - 8))]], "damaged_file"
    )


def test_several_series_are_listed(slices):
    other = set_attributes(ct_slices(IMAGE), SeriesNumber=7, SeriesDescription="4D 50%")
    message = get_refusal_message([*slices, *other[:3], *other[4:]], "ambiguous_series")
    for expected_message in (
        "2 series",
        '7 "4D 50%" (23 files',
        slices[0].SeriesInstanceUID,
        "--series",
    ):
        assert expected_message in message
    assert "No series matches '8'" in get_refusal_message(
        [*slices, *other], "series_not_found", series_selector="8"
    )


def test_wrong_modality_or_single_slice_is_refused(slices):
    get_refusal_message(slices[:1], "not_a_volume")
    assert "The scan is MR" in get_refusal_message(
        set_attributes(slices, SOPClassUID=uid.MRImageStorage),
        "modality_mismatch",
        modalities=["CT"],
    )
    pet = set_attributes(slices, SOPClassUID=uid.PositronEmissionTomographyImageStorage)
    assert "Found: Positron Emission Tomography Image (24)" in get_refusal_message(pet, "no_images")
    assert "Found: not DICOM (1)" in get_refusal_message({"notes.txt": b"hello"}, "no_images")


def flip_bit(content, position):
    return content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("corrupt", "code", "expected_message"),
    [
        (lambda content: content[: len(content) // 2], "damaged_zip", "scan.zip"),
        (lambda content: flip_bit(content, 3000), "damaged_file", "000.dcm"),
        (
            lambda content: flip_bit(content, content.index(b"PK\1\2") + 8),
            "encrypted_zip",
            "scan.zip",
        ),
        (
            lambda content: scans.encode_zip({"a": content}, zipfile.ZIP_BZIP2),
            "unsupported_zip_method",
            "method 12",
        ),
        (
            lambda content: scans.encode_zip({"inner.zip": content[:-30]}),
            "damaged_zip",
            "inner.zip",
        ),
        (lambda _: scans.encode_zip({}), "no_images", "no files"),
    ],
)
def test_corrupt_zip_is_refused(slices, tmp_path, corrupt, code, expected_message):
    (tmp_path / "scan.zip").write_bytes(corrupt(scans.encode_zip(slices, zipfile.ZIP_STORED)))
    with raises_code(code, UnusableInput, match=expected_message):
        scans.load_scan(tmp_path / "scan.zip")


@pytest.mark.parametrize(
    ("key", "limit", "code"),
    [
        ("files", 5, "too_many_files"),
        ("nesting", 2, "zip_too_deep"),
        ("file_bytes", 9000, "file_too_large"),
        ("unpacked_bytes", None, "unpacked_too_large"),
    ],
)
def test_configurable_limit_is_enforced_at_its_boundary(tmp_path, key, limit, code):
    inner = scans.encode_zip({"a": bytes(9000), "b": b"1", "c": b"2"})
    (tmp_path / "scan.zip").write_bytes(scans.encode_zip({"inner.zip": inner}))
    limit = limit or 9002 + len(inner)
    with open_sources(tmp_path / "scan.zip", Limits(**{key: limit})) as sources:
        assert len(sources) == 3
    with (
        raises_code(code, InputTooLargeError),
        open_sources(tmp_path / "scan.zip", Limits(**{key: limit - 1})),
    ):
        pass


def test_too_many_voxels_are_refused_from_the_headers(slices):
    series = read_series_from_files(slices, limits=Limits(voxels=IMAGE.voxels.size))
    assert series.grid.shape_zyx == IMAGE.voxels.shape
    with raises_code("too_many_voxels", InputTooLargeError):
        read_series_from_files(slices, limits=Limits(voxels=IMAGE.voxels.size - 1))
    with raises_code("too_many_voxels", InputTooLargeError):
        read_series_from_files(set_attributes(slices, Rows=65535, Columns=65535))


@pytest.mark.parametrize(
    ("build", "code", "expected_message"),
    [
        (large_inputs.write_max_zip_directory, "too_many_files", "zip"),
        (
            large_inputs.write_max_header,
            "damaged_file",
            "000.dcm is damaged: its header does not end",
        ),
        (large_inputs.write_max_trailing_bytes, "file_too_large", "first has 67,114,305 bytes"),
        (
            large_inputs.write_max_inflated_small,
            "inflated_too_large",
            "000.dcm inflates to more than",
        ),
    ],
)
def test_fixed_limit_is_enforced_at_its_boundary(tmp_path_factory, build, code, expected_message):
    _, image = scans.load_scan(build(tmp_path_factory.mktemp("met"), exceed_limit=False))
    scans.assert_same_image(image, scans.make_noise_image(slice_count=3))
    with raises_code(code, UnusableInput, match=expected_message):
        scans.load_scan(build(tmp_path_factory.mktemp("past"), exceed_limit=True))


def test_header_with_too_many_items_is_refused(tmp_path):
    with raises_code("too_many_items", InputTooLargeError, match="250,000 items"):
        scans.load_scan(large_inputs.write_max_item_count(tmp_path, exceed_limit=True))


def test_oversized_structure_set_is_not_read(tmp_path):
    with (
        open_sources(large_inputs.write_max_structure_set(tmp_path, exceed_limit=True)) as sources,
        raises_code("file_too_large", InputTooLargeError, match="RS has"),
    ):
        find_exported_hint(read_series(sources))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"PatientName": "Phantom^Thorax^", "PatientID": None, "StudyID": "2"}, None),
        ({"PatientID": "other", "StudyInstanceUID": "1.2.3"}, "PatientID"),
        ({"FrameOfReferenceUID": "1.2.3"}, "FrameOfReferenceUID"),
    ],
)
def test_identity_mismatch_between_two_series_is_found(slices, tags, expected):
    first = read_series_from_files(slices[:2]).identity
    second = read_series_from_files(set_attributes(slices[2:4], **tags)).identity
    assert first.find_mismatch(second) == expected
