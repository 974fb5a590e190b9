import io

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pydicom import uid
from scipy.spatial.transform import Rotation

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.contours import trace_outlines
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.phantom.thorax import scanner_grid
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.imaging.structures.seg_writer import encode_seg
from tests.support import scans
from tests.support.environment import SHARED_DATA, run_program
from tests.support.errors import raises_code
from tests.support.scans import MODEL

SMALL = {"shape_zyx": (12, 34, 40), "spacing_zyx_mm": (3, 1.1, 0.8)}
AXIAL = scanner_grid(**SMALL)
OBLIQUE = Grid.regular(
    (12, 34, 40),
    (31, -120, -407),
    Rotation.from_rotvec([0.3, -0.2, 0.4]).apply(np.diag([3, 1.1, 0.8])[:, ::-1]),
)
UNEVEN = Grid.from_slices(
    np.array([(-20, -100, z) for z in (0, 2, 4, 6, 8, 12, 16, 20, 24, 28, 32)], float),
    AXIAL.step_y_mm,
    AXIAL.step_x_mm,
    (34, 40),
)
GRIDS = {position: scanner_grid(position, **SMALL) for position in ("HFS", "FFS", "HFP", "FFP")}
GRIDS |= {"oblique": OBLIQUE, "uneven": UNEVEN}


def write_result(grid=AXIAL, *, slices=None, empty=False, encode=encode_rtstruct):
    slices = slices or ct_slices(scans.make_noise_image(grid))
    rois = [
        Roi("AI_NONE_FOUND", None) if empty else Roi("GTVp^AI", scans.make_asymmetric_mask(grid))
    ]
    return slices, encode(scans.read_series_from_files(slices), rois, MODEL)


def parse_dicom(content):
    return pydicom.dcmread(io.BytesIO(content))


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_rtstruct_has_the_attributes_that_planning_systems_need(grid):
    slices, content = write_result(grid)
    result, by_uid = parse_dicom(content), {dataset.SOPInstanceUID: dataset for dataset in slices}
    assert result.file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
    for keyword in (
        "PatientName",
        "PatientID",
        "PatientSex",
        "StudyInstanceUID",
        "FrameOfReferenceUID",
    ):
        assert result.get(keyword) == slices[0].get(keyword)
    assert result.SeriesInstanceUID != slices[0].SeriesInstanceUID
    assert result.ApprovalStatus == "UNAPPROVED"
    assert result.SoftwareVersions[1:] == [MODEL.name, MODEL.version, MODEL.sha256]
    assert result.StructureSetROISequence[0].ROIGenerationAlgorithm == "AUTOMATIC"
    assert result.RTROIObservationsSequence[0].RTROIInterpretedType == "GTV"
    ((study,),) = [
        frame.RTReferencedStudySequence for frame in result.ReferencedFrameOfReferenceSequence
    ]
    (series,) = study.RTReferencedSeriesSequence
    assert {item.ReferencedSOPInstanceUID for item in series.ContourImageSequence} == by_uid.keys()
    contours = result.ROIContourSequence[0].ContourSequence
    assert len(contours) == 7
    for contour in contours:
        (image,) = [by_uid[item.ReferencedSOPInstanceUID] for item in contour.ContourImageSequence]
        points = np.reshape(contour.ContourData, (-1, 3))
        normal = np.cross(*np.reshape(image.ImageOrientationPatient, (2, 3)))
        assert np.abs((points - image.ImagePositionPatient) @ normal).max() < 0.001
        assert contour.ContourGeometricType == "CLOSED_PLANAR"
        assert len(np.unique(points, axis=0)) >= 3
        assert len(points) == contour.NumberOfContourPoints
        assert (points[0] != points[-1]).any()
        assert max(len(str(number)) for number in contour.ContourData) <= 16


def test_outline_follows_the_edge_and_not_the_outermost_centres():
    pixels = np.hypot(*(np.indices((20, 20)) - 9.3)) <= 4
    ((y, x),) = [outline.T for outline in trace_outlines(pixels)]
    area = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
    assert area == pytest.approx(pixels.sum(), abs=0.5)


def test_frames_of_an_enhanced_image_are_named():
    image = scans.make_enhanced_ct(ct_slices(scans.make_noise_image(AXIAL)))
    contours = parse_dicom(write_result(slices=[image])[1]).ROIContourSequence[0].ContourSequence
    assert {contour.ContourImageSequence[0].ReferencedFrameNumber for contour in contours} == {
        3,
        4,
        5,
        6,
        7,
        9,
    }
    groups = parse_dicom(
        write_result(slices=[image], encode=encode_seg)[1]
    ).PerFrameFunctionalGroupsSequence
    sources = [group.DerivationImageSequence[0].SourceImageSequence[0] for group in groups]
    assert {(s.ReferencedSOPInstanceUID, s.ReferencedFrameNumber) for s in sources} == {
        (image.SOPInstanceUID, number) for number in (3, 4, 5, 6, 7, 9)
    }


@pytest.mark.parametrize("encode", [encode_rtstruct, encode_seg])
@pytest.mark.parametrize(
    ("charset", "name", "text"),
    [
        ("ISO_IR 192", "王^小东".encode(), "王^小东"),
        ("ISO_IR 144", "Люксембург".encode("iso8859_5"), "Люксембург"),
        (["", "ISO 2022 IR 87"], b"Yamada=" + "山田".encode("iso2022_jp"), "Yamada=山田"),
        (None, "Müller^Zoë".encode("latin-1"), "Müller^Zoë"),
        ("ISO_IR 192", "Müller".encode("latin-1"), "M\ufffdller"),
    ],
)
def test_name_keeps_its_bytes_even_where_the_character_set_is_misstated(
    encode, charset, name, text
):
    slices = scans.set_attributes(
        ct_slices(scans.make_noise_image(AXIAL)),
        SpecificCharacterSet=charset,
        PatientName=name,
        PatientID=name,
    )
    result = parse_dicom(write_result(slices=slices, encode=encode)[1])
    assert [result.get_item(tag).value.strip() for tag in ("PatientName", "PatientID")] == [
        name
    ] * 2
    assert result.get("SpecificCharacterSet") == charset
    assert scans.read_series_from_files(slices).identity.get_text("PatientName") == text


@pytest.mark.shared
def test_public_names_in_many_character_sets_round_trip():
    examples = [
        pydicom.dcmread(path) for path in (SHARED_DATA / "awkward/pydicom/charset").glob("*.dcm")
    ]
    named = [dataset for dataset in examples if "PatientName" in dataset]
    assert len(named) >= 14
    for example in named:
        tags = {
            "SpecificCharacterSet": example.SpecificCharacterSet,
            "PatientName": example.get_item("PatientName").value,
        }
        slices = scans.set_attributes(ct_slices(scans.make_noise_image(AXIAL)), **tags)
        assert parse_dicom(write_result(slices=slices)[1]).PatientName == example.PatientName


def test_images_without_a_frame_of_reference_get_no_structure_set():
    with raises_code("missing_uid", UnusableInput, match="name no frame of reference"):
        write_result(
            slices=scans.set_attributes(
                ct_slices(scans.make_noise_image(AXIAL)), FrameOfReferenceUID=None
            )
        )


@pytest.mark.needs("dciodvfy")
@pytest.mark.parametrize("encode", [encode_rtstruct, encode_seg])
@pytest.mark.parametrize("case", ["oblique", "uneven", "empty", "bare"])
def test_dciodvfy_finds_no_error(tmp_path, encode, case):
    grid = GRIDS.get(case, AXIAL)
    slices = ct_slices(scans.make_noise_image(grid))
    if case == "bare":
        scans.set_attributes(
            slices,
            PatientSex=None,
            PatientBirthDate=None,
            AccessionNumber=None,
            SliceThickness=None,
        )
    (tmp_path / "out.dcm").write_bytes(
        write_result(grid, slices=slices, empty=case == "empty", encode=encode)[1]
    )
    output = run_program("dciodvfy", tmp_path / "out.dcm", check=False).stderr
    assert ("RTStructureSet" if encode is encode_rtstruct else "Segmentation") in output
    assert "Error" not in output


@pytest.mark.needs("plastimatch")
@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_plastimatch_recovers_the_mask(tmp_path, grid):
    """It rasterises onto regular grids only, so uneven slices are picked from a finer one."""
    (tmp_path / "rs.dcm").write_bytes(write_result(grid)[1])
    step = grid.thicknesses_mm.min()
    depths = np.round((grid.origins_mm - grid.origins_mm[0]) @ grid.normal / step).astype(int)
    fixed = sitk.Image([*grid.shape_yx[::-1], int(depths[-1]) + 1], sitk.sitkInt16)
    axes = np.column_stack([grid.step_x_mm, grid.step_y_mm, grid.normal * step])
    fixed.SetOrigin(grid.origins_mm[0])
    fixed.SetSpacing(np.linalg.norm(axes, axis=0))
    fixed.SetDirection((axes / np.linalg.norm(axes, axis=0)).ravel())
    sitk.WriteImage(fixed, tmp_path / "fixed.mha")
    options = ["--fixed", "fixed.mha", "--output-prefix", "masks", "--prefix-format", "mha"]
    run_program("plastimatch", "convert", "--input", "rs.dcm", *options, cwd=tmp_path)
    (path,) = (tmp_path / "masks").iterdir()
    actual = sitk.GetArrayFromImage(sitk.ReadImage(path))[depths]
    np.testing.assert_array_equal(actual, scans.make_asymmetric_mask(grid).voxels)


@pytest.mark.needs("libGL")
@pytest.mark.parametrize("empty", [False, True])
def test_rt_utils_opens_the_file(tmp_path, empty):
    from rt_utils import RTStructBuilder

    grid = scanner_grid(shape_zyx=(12, 40, 40), spacing_zyx_mm=(3, 1, 1))
    slices, content = write_result(grid, empty=empty)
    (tmp_path / "rs.dcm").write_bytes(content)
    rt_struct = RTStructBuilder.create_from(
        str(scans.write_directory(slices, tmp_path / "ct")), str(tmp_path / "rs.dcm")
    )
    (name,) = rt_struct.get_roi_names()
    assert name == ("AI_NONE_FOUND" if empty else "GTVp^AI")
    if not empty:
        actual = np.moveaxis(rt_struct.get_roi_mask_by_name(name), -1, 0)
        expected = scans.make_asymmetric_mask(grid).voxels
        assert (actual >= expected).all()
        assert (
            actual.sum() <= 1.3 * expected.sum()
        )  # it also paints the pixels that an outline touches


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_seg_has_each_lesion_on_its_own_source_images(grid):
    slices, voxels = (
        ct_slices(scans.make_noise_image(grid)),
        scans.make_asymmetric_mask(grid).voxels,
    )
    parts = [
        voxels & (np.arange(len(voxels)) < 8)[:, None, None],
        voxels & (np.arange(len(voxels)) == 8)[:, None, None],
    ]
    rois = [Roi(f"GTVp{n}^AI", Mask(part, grid)) for n, part in enumerate(parts)]
    seg = highdicom.seg.segread(
        io.BytesIO(encode_seg(scans.read_series_from_files(slices), rois, MODEL))
    )
    used = np.flatnonzero(voxels.any(axis=(1, 2)))
    actual = seg.get_pixels_by_source_instance([slices[z].SOPInstanceUID for z in used])
    np.testing.assert_array_equal(actual, np.stack(parts, axis=-1)[used])
    positions = [
        g.PlanePositionSequence[0].ImagePositionPatient
        for g in seg.PerFrameFunctionalGroupsSequence
    ]
    assert np.array(sorted(map(tuple, positions))) == pytest.approx(
        np.array(sorted(map(tuple, grid.origins_mm[used])))
    )


@given(arrays(bool, (6, 6)), st.integers(1, 4))
def test_keyholes_channel_runs_along_a_row_and_never_across_the_lesion(coarse, zoom):
    pixels = np.pad(np.kron(coarse, np.ones((zoom, zoom), bool)), 2, constant_values=True)
    for outline in trace_outlines(pixels):
        dy, dx = np.abs(outline - np.roll(outline, 1, axis=0)).T
        assert ((dy == 0) | (dx == 0) | (dy == dx)).all()
