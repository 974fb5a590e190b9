"""An export as it really comes gives the same image as a clean one."""

import io
import zipfile
from functools import partial

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.dicom.pixels import has_lossy_compression, read_pixels
from oncontour_core.imaging.phantom.writing import ct_slices
from tests.support import scans
from tests.support.environment import run_program
from tests.support.scans import (
    assert_same_image,
    make_sibling_instance,
    read_series_from_files,
    set_attributes,
)

IMAGE = scans.make_noise_image()


@pytest.fixture
def slices():
    return ct_slices(IMAGE)


def assert_reads(files, **options):
    series = read_series_from_files(files, **options)
    assert_same_image(read_pixels(series), IMAGE)
    return series


def make_signed(slices, bits=16):
    for dataset, hu in zip(slices, IMAGE.voxels, strict=True):
        dataset.set_pixel_data(hu, "MONOCHROME2", bits)
    return set_attributes(slices, RescaleIntercept=0)


def compress_jpeg_2000(dataset):
    stream = imagecodecs.jpeg2k_encode(dataset.pixel_array, codecformat="j2k", reversible=True)
    dataset.PixelData = encapsulate([stream])
    dataset["PixelData"].VR = "OB"
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    return dataset


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_file_layout_duplicates_and_nested_zip_do_not_change_image(slices, tmp_path, method):
    set_attributes(slices, InstanceNumber=1)
    files = {
        "a/b/c/d/Zoë 1": slices[7],
        "../../up.dcm": slices[2],
        "IMAGES.ZIP": scans.encode_zip([*slices[:2], *slices[3:7], *slices[8:]]),
        "copy (2).dcm": slices[0],
        "__MACOSX/._IMAGES.ZIP": b"\0\5\x16\7",
        "__MACOSX/a/._up.dcm": b"\0\5\x16\7",
        ".DS_Store": b"\0\0\0\1Bud1",
        "Thumbs.db": b"\xd0\xcf\x11\xe0" * 50,
        "looks-bare.bin": b"\x08\x00" + b"\xff" * 200,
        "empty": b"",
    }
    (tmp_path / "export").write_bytes(scans.encode_zip(files, method))
    series, image = scans.load_scan(tmp_path / "export")
    assert_same_image(image, IMAGE)
    assert series.ignored_file_counts == {"not DICOM": 6, "copy of a slice": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_dicomdir_is_ignored(slices, tmp_path):
    disc = FileSet()
    for dataset in slices:
        disc.add(dataset)
    disc.write(tmp_path)
    disc._stage["t"].cleanup()
    series, image = scans.load_scan(tmp_path)
    assert_same_image(image, IMAGE)
    assert series.ignored_file_counts == {"Media Storage Directory": 1}


def test_files_without_a_preamble_or_without_any_meta(slices):
    files = [
        encode_file(dataset)[132 * (n % 2) + 128 * (1 - n % 2) :]
        for n, dataset in enumerate(slices[:6])
    ]
    for n, dataset in enumerate(slices[6:]):
        dataset.file_meta, bare = FileMetaDataset(), io.BytesIO()
        dataset.save_as(bare, implicit_vr=bool(n % 2), little_endian=True)
        files.append(bare.getvalue())
    assert_reads(files)


@pytest.mark.needs("dcmconv", "dcmcrle", "dcmcjpeg", "dcmcjpls")
@pytest.mark.parametrize("bits", [None, 16, 12], ids=["unsigned", "signed", "signed 12-bit"])
def test_every_lossless_syntax_mixed_in_one_series(slices, tmp_path, bits):
    if bits:
        make_signed(slices, bits)
    converters = [
        ("dcmconv", "+ti"),
        ("dcmconv", "+tb"),
        ("dcmconv", "+td"),
        ("dcmcrle",),
        ("dcmcjpeg", "+e1"),
        ("dcmcjpeg", "+el"),
        ("dcmcjpeg", "+e1", "+fs", "1", "-ot"),
        ("dcmcjpls",),
    ]
    compress_jpeg_2000(slices[-1])
    scans.write_directory(slices, tmp_path)
    for path, converter in zip(sorted(tmp_path.iterdir()), converters, strict=False):
        run_program(*converter, path, path)
    series, image = scans.load_scan(tmp_path)
    assert len({frame.file.syntax for frame in series.frames}) == 9
    assert_same_image(image, IMAGE)
    assert not has_lossy_compression(series)


@pytest.mark.parametrize(
    ("syntax", "encode", "lossy"),
    [
        (uid.HTJ2KLossless, partial(imagecodecs.htj2k_encode, reversible=True), False),
        (uid.JPEGLSNearLossless, partial(imagecodecs.jpegls_encode, level=2), True),
        (
            uid.JPEGExtended12Bit,
            partial(imagecodecs.jpeg8_encode, level=100, bitspersample=12),
            True,
        ),
    ],
)
def test_rare_syntaxes_are_read_and_lossy_compression_is_detected(slices, syntax, encode, lossy):
    slices[0].PixelData = encapsulate([bytes(encode(slices[0].pixel_array))])
    slices[0]["PixelData"].VR = "OB"
    slices[0].file_meta.TransferSyntaxUID = syntax
    series = read_series_from_files(slices)
    np.testing.assert_allclose(read_pixels(series).voxels, IMAGE.voxels, atol=2 * lossy)
    assert has_lossy_compression(series) == lossy


def test_duplicate_in_another_syntax_is_detected(slices):
    files = [*map(encode_file, slices), compress_jpeg_2000(slices[3])]
    assert assert_reads(files).ignored_file_counts == {"copy of a slice": 1}


def test_enhanced_images_whole_or_in_parts_and_in_any_frame_order(slices):
    series = assert_reads([scans.make_enhanced_ct(slices[::-1])])
    assert [frame.number for frame in series.frames] == list(range(12, 0, -1))
    assert_reads([scans.make_enhanced_ct(slices[1::2]), scans.make_enhanced_ct(slices[::2])])


def test_rescale_that_differs_by_slice(slices):
    for n, (dataset, hu) in enumerate(zip(slices, IMAGE.voxels, strict=True)):
        slope, intercept = (0.5 if n % 2 else 1), -1000 - 7 * n
        dataset.set_pixel_data(((hu - intercept) / slope).astype(np.uint16), "MONOCHROME2", 16)
        dataset.RescaleSlope, dataset.RescaleIntercept = slope, intercept
    assert_reads(slices)


@pytest.mark.parametrize(
    ("padding", "tag"),
    [(-2000, None), (-3024, ("US", 62512)), (32767, ("SS", 32767)), (0, ("SS", 0))],
)
def test_padding_outside_the_field_of_view_is_air(slices, padding, tag):
    hu = IMAGE.voxels[0].copy()
    hu[:5, :7] = hu[-3:, -4:] = padding
    hu[20, 20] = 0  # water inside the patient stays water
    make_signed(slices)[0].set_pixel_data(hu, "MONOCHROME2", 16)
    if tag:
        slices[0].add_new("PixelPaddingValue", *tag)
    hu[:5, :7] = hu[-3:, -4:] = -1024
    np.testing.assert_array_equal(read_pixels(read_series_from_files(slices)).voxels[0], hu)


def test_optional_tags_may_be_absent_or_empty(slices):
    patient = ["PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PatientPosition"]
    series = ["StudyDate", "StudyID", "Modality", "SeriesNumber", "SeriesDescription"]
    optional = [*patient, *series, "ImageType", "InstanceNumber", "SliceThickness"]
    set_attributes(slices[::2], **dict.fromkeys(optional))
    set_attributes(slices[1::4], **dict.fromkeys(optional, ""))
    assert assert_reads(slices).identity.get_text("PatientID") == "ONCONTOUR-PHANTOM"


def test_rounding_in_the_vectors_is_no_change_of_orientation(slices):
    slices[4].ImageOrientationPatient = [0.999999, 1e-6, 0, -1e-6, 1, 0]
    assert_reads(slices)


@pytest.mark.parametrize(
    "depths",
    [
        [0, 5, 10, 15, 20, 22.5, 25, 27.5, 30, 32.5, 37.5, 42.5, 47.5, 52.5],
        [0, 2, 4, 6, 8, 10, 13, 16, 19, 22],
        [0, 0.62, 1.25, 1.87, 2.5, 3.12, 3.75],
    ],
)
@pytest.mark.parametrize("thickness", [None, 2.5])
def test_steps_may_change_along_the_scan(depths, thickness):
    series = read_series_from_files(
        set_attributes(
            ct_slices(scans.make_noise_image(scans.make_slices_at_depths(depths))),
            SliceThickness=thickness,
        )
    )
    assert series.grid.origins_mm[:, 2].tolist() == depths


def test_few_thick_slices_at_the_end_are_no_gap():
    slices = ct_slices(
        scans.make_noise_image(scans.make_slices_at_depths([*range(0, 20, 2), 21.5, 26.5]))
    )
    set_attributes(slices[:10], SliceThickness=2)
    set_attributes(slices[10:], SliceThickness=5)
    assert read_series_from_files(slices).grid.shape_zyx[0] == 12


def test_other_files_of_patient_export_are_counted_by_kind(slices):
    def make_other_series_instance(**tags):
        return make_sibling_instance(slices[0], SeriesInstanceUID=uid.generate_uid(), **tags)

    coronal = [1, 0, 0, 0, 0, -1]
    bolus = make_other_series_instance()
    others = [
        make_sibling_instance(slices[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        make_sibling_instance(slices[0], ImageOrientationPatient=coronal),
        make_other_series_instance(ImageType=["DERIVED", "SECONDARY"], ImagePositionPatient=None),
        make_other_series_instance(SOPClassUID=uid.SecondaryCaptureImageStorage),
        make_other_series_instance(SOPClassUID=uid.XRayRadiationDoseSRStorage),
        make_other_series_instance(SOPClassUID=uid.RTPlanStorage),
        make_other_series_instance(SOPClassUID=uid.RTStructureSetStorage),
        make_other_series_instance(SOPClassUID="1.2.246.352.70.1.70"),
        bolus,
        make_sibling_instance(bolus),
        *set_attributes(ct_slices(IMAGE), SOPClassUID=uid.MRImageStorage),
    ]
    assert assert_reads([*others, *slices], modalities=["CT"]).ignored_file_counts == {
        "localiser": 2,
        "screenshot or report": 1,
        "Secondary Capture Image": 1,
        "X-Ray Radiation Dose SR": 1,
        "RT Plan": 1,
        "RT Structure Set": 1,
        "other DICOM": 1,
        "another CT series": 2,
        "another MR series": 12,
    }


@pytest.mark.parametrize("keyword", ["SeriesInstanceUID", "SeriesNumber", "SeriesDescription"])
def test_one_of_several_series_can_be_chosen_even_if_another_is_broken(slices, keyword):
    other = set_attributes(
        ct_slices(IMAGE), SeriesNumber=7, SeriesDescription="MIP", PixelSpacing=None
    )
    assert_reads([*other, *slices], series_selector=str(slices[0].get(keyword)))
