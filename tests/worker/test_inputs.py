"""A model of two series and two structures, each structure bright in one of the series."""

import io

import numpy as np
import pydicom
import pytest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.report import Report
from oncontour_models.inference.runtime import Runtime
from oncontour_models.inference.segmenter import Segmenter
from oncontour_worker.pipeline.run import run_pipeline
from tests.support import models, scans
from tests.support.errors import raises_code

GRID = Grid.axial((20, 40, 60), (0, 0, 0), (3, 2, 2))
OTHER_GRID = Grid.axial((17, 60, 90), (3, -2, 1), (4, 1.5, 1.5))
PRIMARY_MM, NODE_MM = (-25, 5, 4), (28, -8, -6)
STUDY = {"StudyInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.4"}


def make_series(description, grid, centre_mm, radius_mm, **tags):
    points_mm = np.array([grid.compute_slice_points_mm(z) for z in range(grid.shape_zyx[0])])
    voxels = 1000 * (np.linalg.norm(points_mm - centre_mm, axis=-1) <= radius_mm)
    slices = ct_slices(Image(voxels.astype(np.int16), grid))
    return scans.set_attributes(slices, SeriesDescription=description, **STUDY | tags)


def make_native(description="Native"):
    return make_series(description, GRID, PRIMARY_MM, 15)


def make_contrast(grid=OTHER_GRID, **tags):
    return make_series("Contrast", grid, NODE_MM, 11, **tags)


def predict(windows):
    return 20 * np.stack([np.full_like(windows[:, 0], 0.5), *windows.swapaxes(0, 1)], axis=1)


@pytest.fixture
def contour_files(tmp_path):
    def contour(files, series_selector=None, **task):
        model = models.make_two_input_model(window_zyx=(24, 48, 64), **task)
        (tmp_path / "study.zip").write_bytes(scans.encode_zip(files))
        segmenter = Segmenter(model, Runtime(predict, "f32"))
        segmenter.warm_up()
        return run_pipeline(tmp_path / "study.zip", segmenter, series_selector=series_selector)

    return contour


def test_each_input_is_read_by_selector_and_result_is_on_first(contour_files):
    native, contrast = make_native(), make_contrast()
    settings = {"GTVn": {"roi_type": "CTV"}}
    result = contour_files(contrast + make_native("Other") + native, structure_settings=settings)
    primary, node = result.report.structures
    assert (primary.name, node.name) == ("GTVp^AI", "GTVn^AI")
    assert [*primary.centre_mm, *node.centre_mm] == pytest.approx([*PRIMARY_MM, *NODE_MM], abs=1)
    assert [(entry.name, entry.series_instance_uid) for entry in result.report.inputs] == [
        ("planning", native[0].SeriesInstanceUID),
        ("contrast", contrast[0].SeriesInstanceUID),
    ]
    assert result.report.scan.set_aside == {"another CT series": 20}
    rtstruct = pydicom.dcmread(io.BytesIO(result.rtstruct))
    assert [item.RTROIInterpretedType for item in rtstruct.RTROIObservationsSequence] == [
        "GTV",
        "CTV",
    ]
    referenced_uids = {
        contour.ContourImageSequence[0].ReferencedSOPInstanceUID
        for roi in rtstruct.ROIContourSequence
        for contour in roi.ContourSequence
    }
    assert set() < referenced_uids < {image.SOPInstanceUID for image in native}


def test_each_structure_has_its_own_thresholds(contour_files):
    files = make_native() + make_contrast()
    primary, node = contour_files(files).report.structures
    strict = contour_files(files, structure_settings={"GTVn": {"threshold": 0.999}}).report
    assert strict.structures[0] == primary
    assert strict.structures[1].volume_cc < 0.9 * node.volume_cc
    large = contour_files(files, structure_settings={"GTVp": {"min_volume_cc": 50}}).report
    assert [entry.centre_mm for entry in large.structures] == [node.centre_mm]
    assert [entry.reason for entry in large.qa.dropped] == ["it is smaller than 50 cc"]


def test_series_selector_replaces_that_of_first_input(contour_files):
    result = contour_files(make_native("Renamed") + make_contrast(), "Renamed")
    assert [entry.description for entry in result.report.inputs] == ["Renamed", "Contrast"]


@pytest.mark.parametrize(
    ("make_files", "expected_code"),
    [
        (list, "input_missing"),
        (lambda: make_contrast() + make_contrast(), "input_ambiguous"),
        (lambda: make_contrast(PatientID="OTHER"), "input_patient_mismatch"),
        (lambda: make_contrast(PatientName="OTHER"), "input_patient_mismatch"),
        (lambda: make_contrast(StudyInstanceUID="1.9"), "input_study_mismatch"),
        (lambda: make_contrast(FrameOfReferenceUID="1.9"), "input_frame_of_reference_mismatch"),
        (lambda: make_contrast(FrameOfReferenceUID=None), "missing_uid"),
        (
            lambda: make_contrast(Grid.axial((4, 9, 9), (0, 0, 400), (3, 2, 2))),
            "input_outside_scan",
        ),
    ],
)
def test_unusable_input_is_refused_by_name(contour_files, make_files, expected_code):
    with raises_code(expected_code, UnusableInput, match="'contrast'") as caught:
        contour_files(make_native() + make_files())
    report = Report.from_error(caught.value)
    assert (report.status, report.code) == ("refused", expected_code)
    assert "OTHER" not in report.message


def test_one_series_never_serves_as_both_inputs(contour_files):
    files = make_contrast()
    with raises_code("input_missing", UnusableInput, match="'planning'"):
        contour_files(files)
    with raises_code("input_duplicate", UnusableInput):
        contour_files(files, files[0].SeriesInstanceUID)


@pytest.mark.parametrize(
    ("changes", "expected_code"),
    [
        ({"grid": OTHER_GRID.crop(np.s_[:11, :, :])}, "input_partial_coverage"),
        ({"SliceThickness": 1}, "incomplete_series"),
        ({"LossyImageCompression": "01"}, "lossy_compression"),
    ],
)
def test_qa_reason_of_additional_input_marks_every_roi(contour_files, changes, expected_code):
    report = contour_files(make_native() + make_contrast(**changes)).report
    assert [reason.code for reason in report.qa.reasons] == [expected_code]
    assert [entry.name for entry in report.structures] == ["GTVp^AI_CHECK", "GTVn^AI_CHECK"]


def test_model_selector_is_a_pattern_as_in_training(contour_files):
    native = make_native("NATIVE 3.0 B31f")
    result = contour_files(make_contrast() + native, series="native*")
    assert result.report.inputs[0].series_instance_uid == native[0].SeriesInstanceUID
