"""Files that deviate from the standard but have one meaning, and their ambiguous neighbours."""

import io
import struct
import zipfile

import imagecodecs
import inflate64
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.dicom.pixels import read_pixels
from oncontour_core.imaging.dicom.series_selection import MultiplePatientsError
from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.labels import read_structure_set_summary
from tests.mutation import elements, samples
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.scans import make_sibling_instance, read_series_from_files, set_attributes

IMAGE = scans.make_noise_image(Grid.axial((6, 32, 32), (31.5, -120, -407), (3, 1.1, 0.8)))


@pytest.fixture
def slices():
    return ct_slices(IMAGE)


def assert_reads(files):
    series = read_series_from_files(files)
    scans.assert_same_image(read_pixels(series), IMAGE)
    return series


def assert_refused(files, code, expected_message):
    with raises_code(code, UnusableInput, match=expected_message):
        read_pixels(read_series_from_files(files))


def edit_bytes(slices, keyword, edit):
    """Return the encoded slices, with `edit` applied to the raw value of one attribute."""
    files = [elements.parse_file(encode_file(dataset)) for dataset in slices]
    for file in files:
        (element,) = [e for e in file.body if e.tag == slices[0][keyword].tag]
        value = edit(element.value)
        element.value = value + b" " * (len(value) % 2)
    return list(map(elements.encode_file, files))


@pytest.mark.parametrize("selection", [slice(2, 3), slice(None)])
def test_identical_slices_under_new_uids_count_once(slices, selection):
    copies = [make_sibling_instance(dataset, InstanceNumber=99) for dataset in slices[selection]]
    for files in ([*slices, *copies], [*copies, *slices]):
        series = assert_reads(files)
        assert series.ignored_file_counts == {"copy of a slice": len(copies)}
        assert [f.sop_instance_uid for f in series.frames] == [s.SOPInstanceUID for s in slices]


def test_identical_multi_frame_images_count_once(slices):
    files = [scans.make_enhanced_ct(slices), scans.make_enhanced_ct(slices)]
    assert len({frame.file for frame in assert_reads(files).frames}) == 1


@pytest.mark.parametrize(
    ("tags", "code", "expected_message"),
    [
        ({"RescaleIntercept": -1000}, "duplicate_position", "pixels differ"),
        ({"PixelData": bytes(2048)}, "duplicate_position", "pixels differ"),
        ({"PatientID": "other"}, "identity_mismatch", "disagree on the patient"),
        (
            {"ImagePositionPatient": [0, 0, IMAGE.grid.origins_mm[2, 2]]},
            "duplicate_position",
            "at one position",
        ),
    ],
)
def test_repeated_slice_that_differs_is_refused_with_the_headers(
    slices, tags, code, expected_message
):
    with raises_code(code, UnusableInput, match=expected_message):
        read_series_from_files([*slices, make_sibling_instance(slices[2], **tags)])


@pytest.mark.parametrize(
    ("count", "tags"),
    [
        (2, {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "PixelData": None}),
        (1, {"PixelData": None}),
        (1, {"ImagePositionPatient": None}),
        (1, {"ImageOrientationPatient": [0] * 6}),
        (5, {"PixelSpacing": None}),
        (5, {"ImageType": ["DERIVED", "PRIMARY", "OTHER"], "ImagePositionPatient": None}),
        (5, {"ImageType": None, "ImagePositionPatient": None}),
    ],
)
def test_objects_that_are_no_volume_are_ignored(slices, count, tags):
    other_files = [
        make_sibling_instance(slices[0], SeriesInstanceUID="1.2.3", **tags) for _ in range(count)
    ]
    assert sum(assert_reads([*other_files, *slices]).ignored_file_counts.values()) == count


@pytest.mark.parametrize("keyword", ["PixelData", "ImagePositionPatient", "PixelSpacing"])
def test_damaged_volume_is_not_ignored(slices, keyword):
    assert_refused(
        [*slices, *set_attributes(ct_slices(IMAGE), **{keyword: None})],
        "ambiguous_series",
        "2 series",
    )


def test_truncated_dose_file_is_ignored(slices):
    dose = encode_file(make_sibling_instance(slices[0], SOPClassUID=uid.RTDoseStorage))
    truncated = dose[: dose.index(b"PHANTOM^THORAX") + 3]
    assert assert_reads([*slices, truncated]).ignored_file_counts == {
        "damaged DICOM that is no slice": 1
    }


def test_several_patients_are_counted_and_named_outside_the_message():
    files = [
        dataset
        for name in "ABC"
        for dataset in set_attributes(ct_slices(IMAGE), PatientID=f"ID-{name}")
    ]
    with raises_code(
        "multiple_patients", MultiplePatientsError, match=r"3 patients.*Patient 2 \(for example 006"
    ) as caught:
        read_series_from_files(files)
    assert [patient_id for patient_id, _ in caught.value.patients] == ["ID-A", "ID-B", "ID-C"]
    assert "ID-A" not in repr(caught.value)


@pytest.mark.parametrize(
    ("keyword", "edit"),
    [
        ("PixelData", lambda value: value + bytes(512)),
        ("PixelData", lambda value: value + b"\xff" * 100),
        ("PixelSpacing", lambda value: value.replace(b".", b",")),
        ("PixelSpacing", lambda value: value.rstrip() + b"\\"),
        ("ImagePositionPatient", lambda value: value.replace(b".", b",")),
        ("ImagePositionPatient", lambda value: b" " + value.replace(b"\\", b" \\ ") + bytes(3)),
        ("PhotometricInterpretation", lambda value: b" " + value.lower()),
        ("FrameOfReferenceUID", lambda value: b" " + value.rstrip(b"\0") + b"  "),
        ("PixelPaddingValue", lambda value: value * 2),
        ("PixelPaddingValue", lambda value: value + b"\1\2"),
    ],
)
def test_value_padding_and_formatting_are_tolerated(slices, keyword, edit):
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", "US", 0)
    assert_reads(edit_bytes(slices, keyword, edit)).identity.check_complete()


@pytest.mark.parametrize(
    ("keyword", "edit", "expected_message"),
    [
        ("RescaleIntercept", lambda _: b"-1,024", "RescaleIntercept"),
        ("PixelData", lambda value: value + value[:512], "bytes of pixels"),
        ("PixelData", lambda value: value + bytes(len(value)), "bytes of pixels"),
    ],
)
def test_ambiguous_value_is_refused(slices, keyword, edit, expected_message):
    assert_refused(edit_bytes(slices, keyword, edit), "damaged_file", expected_message)


def test_blank_last_row_does_not_hide_a_missing_column(slices):
    for dataset in slices:
        dataset.PixelData = dataset.PixelData[:-128] + bytes(128)
    assert_refused(set_attributes(slices, Columns=31), "damaged_file", "bytes of pixels")


@pytest.mark.parametrize("high_bit", [0, 12, 15])
def test_wrong_high_bit_is_overruled_by_the_values(slices, high_bit):
    assert_reads(set_attributes(slices, BitsStored=12, HighBit=high_bit))


def test_values_that_may_be_high_aligned_are_refused(slices):
    slices[0].PixelData = (slices[0].pixel_array & 0x0FF0).tobytes()
    assert_refused(set_attributes(slices, BitsStored=12, HighBit=15), "damaged_file", "HighBit")


def test_padded_stream_and_stale_transfer_syntax(slices):
    stream = bytes(imagecodecs.jpegls_encode(slices[0].pixel_array))
    slices[0].PixelData = encapsulate([stream + bytes(500)])
    slices[0]["PixelData"].VR = "OB"
    slices[0].file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    stale = encode_file(slices[1]).replace(b"1.2.840.10008.1.2.1", b"1.2.840.10008.1.2.5")
    assert_reads([slices[0], stale, *slices[2:]])


def test_misplaced_private_group_and_repeated_description(slices):
    files = [elements.parse_file(encode_file(dataset)) for dataset in slices]
    for file in files:
        file.body.insert(9, elements.Element(0x0008_103E, b"LO", b"ANONYMISED"))
        file.body.insert(12, elements.Element(0x0029_0010, b"LO", b"MAKER "))
    assert_reads(list(map(elements.encode_file, files)))


def test_case_of_the_name_is_no_second_patient(slices):
    slices[0].PatientName = "Phantom^Thorax^^"
    assert assert_reads(slices).identity.get_text("PatientName") == "PHANTOM^THORAX"


@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("padding_bytes", [1, 6, 500])
def test_structure_set_without_a_status_may_end_in_zeros(undefined_lengths, padding_bytes):
    file = samples.make_label_sample("structure set", uid.ExplicitVRLittleEndian)

    def encode_until(last_tag):
        part = elements.ParsedFile(file.meta, [e for e in file.body if e.tag <= last_tag])
        return elements.encode_file(part, undefined_lengths=undefined_lengths) + bytes(
            padding_bytes
        )

    assert "GTV" in read_structure_set_summary(encode_until(0x3006_0080)).names
    with raises_code("damaged_file", UnusableInput):
        read_structure_set_summary(encode_until(0x3006_0039))


def zip_deflate64(files):
    """`zipfile` stores the compressed bytes, and the headers are then corrected."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in scans.name_files(files).items():
            deflater = inflate64.Deflater()
            archive.writestr(name, deflater.deflate(content) + deflater.flush())
            member = archive.getinfo(name)
            member.compress_type, member.file_size = 9, len(content)
            member.CRC = zipfile.crc32(content)
    content = bytearray(file.getvalue())
    for member in archive.infolist():
        struct.pack_into("<H", content, member.header_offset + 8, 9)
    return bytes(content)


def zip_after_marker(files, marker):
    (file := io.BytesIO()).write(marker)
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in scans.name_files(files).items():
            archive.writestr(name, content)
    return file.getvalue()


def zip_with_backslashes(files):
    members = {f"CT\\{name}": content for name, content in scans.name_files(files).items()}
    apple_double_files = dict.fromkeys(
        ["__MACOSX\\CT\\._000.dcm", "__MACOSX\\._CT.zip"], b"\0\5\x16\7"
    )
    return scans.encode_zip({"CT\\": b""} | members | apple_double_files)


@pytest.mark.parametrize(
    "pack",
    [
        zip_deflate64,
        lambda files: zip_deflate64({"inner.zip": zip_deflate64(files)}),
        lambda files: zip_after_marker(files, b"PK\7\x08"),
        lambda files: b"PK00" + scans.encode_zip(files),
        zip_with_backslashes,
    ],
    ids=["Deflate64", "nested Deflate64", "split marker", "unsplit marker", "backslashes"],
)
def test_zip_variants_are_read(slices, tmp_path, pack):
    (tmp_path / "scan").write_bytes(pack(slices))
    scans.assert_same_image(scans.load_scan(tmp_path / "scan")[1], IMAGE)


def test_damaged_deflate64_member_is_refused_or_read_correctly(slices, tmp_path):
    content, refusal_count = zip_deflate64(slices), 0
    for offset in np.random.default_rng(0).integers(50, 2000, 40):
        corrupted = bytearray(content)
        corrupted[offset] ^= 0x10
        (tmp_path / "scan.zip").write_bytes(corrupted)
        try:
            scans.assert_same_image(scans.load_scan(tmp_path / "scan.zip")[1], IMAGE)
        except UnusableInput:
            refusal_count += 1
    assert refusal_count > 30


def test_deflate64_member_is_not_inflated_past_its_stated_size(tmp_path):
    content = bytearray(zip_deflate64({"inner.zip": bytes(2**20)}))
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 100)
    (tmp_path / "scan.zip").write_bytes(content)
    with raises_code("damaged_zip", UnusableInput) as caught:
        scans.load_scan(tmp_path / "scan.zip")
    assert "larger than" in str(caught.value.__cause__)


def test_first_part_of_a_split_zip_is_refused(slices, tmp_path):
    (tmp_path / "scan.z01").write_bytes(zip_after_marker(slices, b"PK\7\x08")[:9000])
    with raises_code("damaged_zip", UnusableInput):
        scans.load_scan(tmp_path / "scan.z01")
