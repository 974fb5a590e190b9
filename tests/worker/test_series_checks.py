"""What the headers alone say about a series, and how a result names it."""

import io

import pydicom
import pytest

from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.provenance import Lineage, Predecessor, Revision
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_worker.pipeline import series_qa
from tests.support import scans


def make_series(numbers=range(1, 7), **tags):
    """Six slices, 3 mm apart and by default 3 mm thick."""
    slices = ct_slices(scans.make_noise_image(Grid.axial((6, 4, 4), (31, -120, -407), (3, 1, 1))))
    for dataset, number in zip(slices, numbers, strict=True):
        dataset.InstanceNumber = number
    return scans.read_series_from_files(scans.set_attributes(slices, **tags))


def is_flagged_incomplete(series, *, earlier_length_mm=0, are_ends_checked=False):
    reasons = series_qa.check_completeness(
        series, earlier_length_mm=earlier_length_mm, are_ends_checked=are_ends_checked
    )
    return [reason.code for reason in reasons] == ["incomplete_series"]


def write_result(series, **options):
    content = encode_rtstruct(series, [Roi("GTVp^AI", None)], scans.MODEL, **options)
    return pydicom.dcmread(io.BytesIO(content))


@pytest.mark.parametrize(
    ("numbers", "thickness_mm", "expected"),
    [
        (range(1, 7), 3, False),
        (range(6, 0, -1), 3, False),
        (range(6), 5, False),
        (range(101, 107), 3, False),
        (range(1, 61, 10), 3, False),
        ([1, 2, 3, 5, 6, 7], 3, False),  # no room for number 4
        ([3, 1, 6, 2, 5, 4], 3, False),
        ([7] * 6, 3, False),
        ([None] * 6, None, False),
        (range(1, 7), 2, False),
        (range(1, 7), 1.5, True),
        (range(1, 13, 2), 3, True),  # half of an overlapping reconstruction
        (range(12, 0, -2), None, True),
        (range(7, 13), 3, True),
    ],
)
def test_instance_numbers_and_thickness_show_missing_slices(numbers, thickness_mm, expected):
    assert is_flagged_incomplete(make_series(numbers, SliceThickness=thickness_mm)) == expected


def test_anatomy_check_overrides_first_instance_number():
    assert not is_flagged_incomplete(make_series(range(7, 13)), are_ends_checked=True)


def test_series_shorter_than_earlier_job_is_flagged():
    series = make_series()
    assert [is_flagged_incomplete(series, earlier_length_mm=mm) for mm in (15, 16.5, 18)] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"SeriesDescription": "T=MIP, 4D"}, True),
        ({"SeriesDescription": "Thorax_MinIP_5mm"}, True),
        ({"SeriesDescription": "t-MaxIP"}, True),
        ({"SeriesDescription": "Min-IP(10)"}, True),
        ({"SeriesDescription": "Maximum intensity 0-90%"}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"]}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "VOLUME", "MIN_IP"]}, True),
        ({"ImageType": ["DERIVED", "PRIMARY", "VOLUME", "MAXIMUM"]}, True),
        ({"SeriesDescription": "AveIP 4D"}, False),
        ({"SeriesDescription": "Hemipelvis, maximum inspiration"}, False),
    ],
)
def test_intensity_projection_is_flagged(tags, expected):
    assert bool(list(series_qa.check_projection(make_series(**tags)))) == expected


def test_only_unacknowledged_model_is_flagged():
    hashes = (None, scans.MODEL.sha256, "0" * 64)
    assert [len(list(series_qa.check_model(scans.MODEL, sha))) for sha in hashes] == [0, 0, 1]


@pytest.mark.parametrize("number", [None, 3, 99999])
def test_results_on_series_with_one_number_and_description_differ(number):
    tags = {
        "SeriesNumber": number,
        "SeriesDescription": "Thorax 4D 2.0 B30f respiratory gated, 50.0%",
    }
    results = [
        write_result(make_series(SeriesInstanceUID=f"1.2.{index}", **tags), revision=Revision(12))
        for index in range(2)
    ]
    assert len({result.StructureSetLabel for result in results}) == 2
    for result in results:
        assert len(result.StructureSetLabel) <= 16
        assert str(number or "") in result.StructureSetLabel
        assert len(result.SeriesDescription) <= 64
        assert result.SeriesDescription.endswith("50.0%")
        assert tags["SeriesDescription"] in result.StructureSetDescription


def test_description_is_written_in_ascii():
    series = make_series(SpecificCharacterSet="ISO_IR 192", SeriesDescription="Lunge spät 胸")
    assert write_result(series).StructureSetName.endswith(": Lunge spat ?")


@pytest.mark.parametrize("has_contour", [True, False])
def test_provisional_result_references_predecessor_only_with_contour(has_contour):
    revision = Revision(2, supersedes=True, predecessor=Predecessor("1.2.3", "AI S1 abcd"))
    revision = Lineage(revision, is_provisional=True).get_revision(has_contour=has_contour)
    result = write_result(make_series(), revision=revision)
    assert ("PredecessorStructureSetSequence" in result) == has_contour
    assert ('"AI S1 abcd" (UID 1.2.3)' in result.StructureSetDescription) == has_contour
