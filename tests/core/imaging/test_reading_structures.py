import copy
import io

import numpy as np
import pydicom
import pytest
from scipy import ndimage

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.contours import fill_outlines, trace_rings
from oncontour_core.imaging.dicom.encoding import encode_file
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.nifti import read_nifti
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.resampling import resample_mask
from oncontour_core.imaging.structures.labels import (
    StructureSet,
    read_label,
    read_structure_set_summary,
)
from oncontour_core.imaging.structures.reading import (
    RoiContours,
    rasterise_contours,
    read_contours,
    read_rois,
)
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from tests.support import scans
from tests.support.environment import SHARED_DATA
from tests.support.errors import raises_code

GRID = Grid.regular((3, 20, 20), (0, 0, 0), np.diag([3, 1, 1])[:, ::-1])
SETS = SHARED_DATA / "structure-sets"


def make_square(low, high, z=3.0):
    return np.array(
        [(x - 0.5, y - 0.5, z) for x, y in ((low, low), (high, low), (high, high), (low, high))]
    )


def count_filled_voxels(*outlines, xor=False):
    return union(
        [Roi("", rasterise_contours(RoiContours("GTV", "", "", list(outlines), xor), GRID))], GRID
    ).voxels.sum()


def test_nested_overlapping_and_repeated_contours():
    assert (
        count_filled_voxels(make_square(5, 9), make_square(2, 12), make_square(6, 8))
        == 100 - 16 + 4
    )
    assert count_filled_voxels(make_square(2, 8), make_square(6, 12)) == 36 + 36 - 4
    assert count_filled_voxels(make_square(2, 8), make_square(6, 12), xor=True) == 36 + 36 - 2 * 4
    assert count_filled_voxels(make_square(2, 8), make_square(2, 8)[::-1]) == 36


def test_thousands_of_islands_and_holes_on_one_slice():
    pixels = np.random.default_rng(0).random((200, 200)) < 0.55
    rings = [ring for region in trace_rings(pixels) for ring in region]
    assert len(rings) > 2000
    np.testing.assert_array_equal(fill_outlines(rings, pixels.shape, xor=False), pixels)


def test_contours_off_the_slices_go_to_the_nearest_and_never_cancel_out():
    assert count_filled_voxels(make_square(2, 12, z=2), make_square(4, 8, z=3.4)) == 16
    assert count_filled_voxels(make_square(-5, 3), make_square(2, 12, z=30)) == 9
    assert count_filled_voxels(make_square(2, 12, z=30)) == 0


def test_contours_across_the_slices_are_refused():
    with raises_code("oblique_contours", UnusableInput):
        count_filled_voxels(make_square(0, 6)[:, [0, 2, 1]])


@pytest.mark.parametrize("content", [b"", b"no DICOM at all", bytes(128) + b"DICM\2\0"])
def test_other_file_types_are_refused(content):
    with pytest.raises(UnusableInput) as caught:
        read_contours(content)
    assert caught.value.code in ("not_a_structure_set", "damaged_file")


def repeat_roi(roi, roi_contour, dataset):
    dataset.StructureSetROISequence.append(copy.deepcopy(roi))


def repeat_drawing(roi, roi_contour, dataset):
    dataset.ROIContourSequence.append(copy.deepcopy(roi_contour))


@pytest.mark.parametrize(
    "corrupt",
    [
        repeat_roi,
        repeat_drawing,
        lambda roi, *_: scans.set_attributes([roi], ROINumber=None),
        lambda roi, *_: scans.set_attributes([roi], ReferencedFrameOfReferenceUID="1.2.3"),
        lambda _, roi_contour, __: scans.set_attributes([roi_contour], ReferencedROINumber=99),
        lambda _, roi_contour, __: scans.set_attributes([roi_contour], ReferencedROINumber=""),
        lambda _, roi_contour, __: scans.set_attributes(
            roi_contour.ContourSequence, ContourData=[1, 2, 3, 4]
        ),
        lambda _, roi_contour, __: scans.set_attributes(
            roi_contour.ContourSequence, ContourGeometricType="BOLUS"
        ),
    ],
)
def test_flaw_in_one_roi_refuses_that_roi_alone(corrupt):
    series = scans.read_series_from_files(ct_slices(scans.make_noise_image()))
    mask = scans.make_asymmetric_mask(series.grid)
    content = encode_rtstruct(series, [Roi("Couch", mask), Roi("GTV", mask)], scans.MODEL)
    dataset = pydicom.dcmread(io.BytesIO(content))
    corrupt(dataset.StructureSetROISequence[0], dataset.ROIContourSequence[0], dataset)
    content = encode_file(dataset)
    assert "GTV" in read_structure_set_summary(content).names
    np.testing.assert_array_equal(read_label(content, series, ["GTV"]).voxels, mask.voxels)
    with pytest.raises(UnusableInput) as caught:
        read_label(content, series, ["Couch"])
    assert caught.value.code in ("damaged_file", "frame_of_reference_mismatch")


def test_parsed_structure_set_supports_repeated_reads():
    slices = ct_slices(scans.make_noise_image())
    series = scans.read_series_from_files(slices)
    mask = scans.make_asymmetric_mask(series.grid)
    rois = [Roi("Heart", mask.crop(np.s_[8:9, :, :]), interpreted_type="ORGAN"), Roi("Mass", mask)]
    structure_set = StructureSet.parse(encode_rtstruct(series, rois, scans.MODEL))
    subset = StructureSet.parse(structure_set.encode_subset(["Mass"]))
    assert subset.summary.names == ("Mass",)
    assert structure_set.summary.names == ("Heart", "Mass")
    assert structure_set.summary.gtv_typed_names == {"Mass"}
    assert structure_set.count_points(["Heart"]) == 4
    for parsed in (subset, structure_set, structure_set):
        (region,) = parsed.read_contours(names=["Mass"])
        assert parsed.count_points(["Mass"]) == sum(map(len, region.outlines_mm))
        np.testing.assert_array_equal(parsed.read_label(series, ["Mass"]).voxels, mask.voxels)


def test_hint_is_read_only_in_its_frame_of_reference():
    slices, point = ct_slices(scans.make_noise_image(slice_count=3)), (31, -120, -407)
    one, two = (
        StructureSet.parse(encode_file(scans.make_hint_structure_set(slices, points)))
        for points in ([point], [point, (30, -121, -407)])
    )
    assert one.read_hint(slices[0].FrameOfReferenceUID).low_mm == point
    assert one.read_hint("1.2.3") is None
    with raises_code("ambiguous_hint", UnusableInput):
        two.read_hint(slices[0].FrameOfReferenceUID)


@pytest.mark.shared
@pytest.mark.parametrize("patient", ["STS_002", "STS_008", "STS_024", "STS_025", "STS_042"])
def test_publishers_masks_are_matched_exactly(patient):
    series, _ = scans.load_scan(SHARED_DATA / f"mr-dicom/{patient}.zip")
    with open_sources(SHARED_DATA / f"mr-dicom/{patient}.zip") as sources:
        (content,) = [source.read() for source in sources if source.name.endswith("RS.dcm")]
    published = read_nifti(SHARED_DATA / f"mr-dicom/{patient}_mask.nii.gz")
    expected = resample_mask(Mask(published.voxels > 0, published.grid), series.grid)
    assert expected.voxels.sum() == np.count_nonzero(published.voxels) > 0
    scans.assert_same_image(union(read_rois(content, series), series.grid), expected)


def rasterise_on_contour_planes(region, pixel_mm=1.0):
    """The region's mask on the planes of its own contours, and the areas that they enclose."""
    points = np.concatenate(region.outlines_mm)
    low, high = points.min(axis=0) - 2.123, points.max(axis=0) + 2
    origins = np.array([(low[0], low[1], z) for z in np.unique(points[:, 2].round(2))])
    shape = tuple(((high - low)[1::-1] / pixel_mm).astype(int))
    grid = Grid.from_slices(origins, np.array([0, pixel_mm, 0]), np.array([pixel_mm, 0, 0]), shape)
    areas = [
        abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
        for x, y, _ in (o.T for o in region.outlines_mm)
    ]
    return rasterise_contours(region, grid).voxels, sum(areas) / pixel_mm**2


@pytest.mark.shared
def test_eclipse_with_empty_regions():
    (path,) = (SETS / "eclipse").glob("*.dcm")
    regions = {region.name: region for region in read_contours(path.read_bytes())}
    assert len(regions) == 16
    assert rasterise_contours(regions["CTV"], GRID) is None
    voxels, enclosed = rasterise_on_contour_planes(regions["Bladder"])
    assert voxels.sum() == pytest.approx(enclosed, rel=0.005)


@pytest.mark.shared
def test_nested_contours_are_holes():
    (lung,) = [
        r
        for r in read_contours((SETS / "nested-holes/rtss.dcm").read_bytes())
        if r.name == "Lt Lung"
    ]
    voxels, enclosed = rasterise_on_contour_planes(lung)
    holes = sum(ndimage.binary_fill_holes(pixels).sum() for pixels in voxels) - voxels.sum()
    assert holes > 100
    assert voxels.sum() + 2 * holes == pytest.approx(enclosed, rel=0.002)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["invalid_reference_rt", "non_existent_reference_rt"])
def test_mim_with_keyholes_and_broken_references(name):
    regions = read_contours((SETS / f"mim/{name}.dcm").read_bytes())
    assert regions
    for region in regions:
        voxels, enclosed = rasterise_on_contour_planes(region, pixel_mm=0.25)
        assert voxels.sum() == pytest.approx(enclosed, rel=0.01)


@pytest.mark.shared
def test_structure_set_needs_matching_frame_of_reference():
    series, _ = scans.load_scan(SETS / "mim")
    rings = pydicom.dcmread(SETS / "mim/rt.dcm")
    with raises_code("frame_of_reference_mismatch", UnusableInput):
        read_rois(encode_file(rings), series)
    frame_of_reference_uid = series.identity.get_uid("FrameOfReferenceUID")
    rings.StructureSetROISequence[0].ReferencedFrameOfReferenceUID = frame_of_reference_uid
    (roi,) = read_rois(encode_file(rings), series)
    assert roi.mask.volume_cc == pytest.approx((24**2 - 15**2) * 5 / 1000, rel=0.03)
    broken = (SETS / "mim/non_existent_reference_rt.dcm").read_bytes()
    assert [bool(roi.mask) for roi in read_rois(broken, series)] == [True] * 4
    with raises_code("frame_of_reference_mismatch", UnusableInput):
        read_rois((SETS / "nested-holes/rtss.dcm").read_bytes(), series)
    with raises_code("roi_not_found", UnusableInput, match=r"has no GTV\. It has: ROI-1"):
        read_rois((SETS / "mim/rt.dcm").read_bytes(), series, names=["GTV"])
