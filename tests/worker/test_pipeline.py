"""The report and QA checks, with a predictor that thresholds the painted intensities."""

import io

import numpy as np
import pydicom
import pytest

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image
from oncontour_core.imaging.phantom.thorax import CENTRE_MM
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.prompts import parse_near
from oncontour_models.inference.runtime import Runtime
from oncontour_models.inference.segmenter import Segmenter
from oncontour_worker.pipeline.run import run_pipeline
from tests.support import models, scans
from tests.support.environment import SHARED_DATA
from tests.support.errors import raises_code
from tests.support.service import get_roi_names

THORAX = scans.make_coarse_thorax(lesion=False)
OFFSETS_MM = (
    np.array([THORAX.grid.compute_slice_points_mm(z) for z in range(len(THORAX.voxels))])
    - CENTRE_MM
)
RIGHT, LEFT = (-75, 10, 10), (75, 10, 20)
MODEL = models.make_model_metadata()


@pytest.fixture
def contour_balls(tmp_path):
    def contour(
        *balls,
        certainty=6,
        slices=np.s_[:],
        metal=None,
        scan=THORAX,
        near=None,
        exported=(),
        model=MODEL,
        **tags,
    ):
        """Each ball is a centre and a radius. Its 600 HU are more than any tissue's but metal's."""
        voxels = scan.voxels.copy()
        for centre, radius in balls:
            voxels[np.linalg.norm(OFFSETS_MM - centre, axis=-1) <= radius] = 600
        if metal:
            voxels[np.linalg.norm(OFFSETS_MM - metal[0], axis=-1) <= metal[1]] = 3071
        image = Image(voxels, scan.grid).crop((slices, np.s_[:], np.s_[:]))

        def predict(windows):
            log_odds = np.where(windows[:, 0] > 0.97, certainty, -certainty).astype(np.float32)
            return np.stack([np.zeros_like(log_odds), log_odds], axis=1)

        segmenter = Segmenter(model, Runtime(predict, "f32"))
        files = scans.set_attributes(ct_slices(image), **tags)
        files += [scans.make_hint_structure_set(files, CENTRE_MM + points) for points in exported]
        (tmp_path / "scan.zip").write_bytes(scans.encode_zip(files))
        return run_pipeline(tmp_path / "scan.zip", segmenter, prompts=parse_near(near))

    return contour


def get_reason_codes(result):
    return {reason.code for reason in result.report.qa.reasons}


def read_roi_names(result):
    return get_roi_names(pydicom.dcmread(io.BytesIO(result.rtstruct)))


def test_each_lesion_is_measured_and_written_as_roi_largest_first(contour_balls):
    result = contour_balls((RIGHT, 15), (LEFT, 25))
    assert read_roi_names(result) == list(result.masks) == ["GTVp^AI", "GTVp2^AI"]
    assert result.report.qa.verdict == "pass"
    assert [entry.side for entry in result.report.structures] == ["left", "right"]
    larger, mask = result.report.structures[0], result.masks["GTVp^AI"]
    assert larger.centre_mm == pytest.approx(CENTRE_MM + LEFT, abs=1)
    assert larger.longest_diameter_mm == pytest.approx(48, abs=3)
    assert larger.volume_cc == pytest.approx(mask.volume_cc, abs=0.01)
    assert larger.mean_intensity == pytest.approx(result.image.voxels[mask.voxels].mean(), abs=0.1)
    assert larger.confidence == pytest.approx(1 / (1 + np.exp(-6)), abs=0.001)


def test_side_is_independent_of_scanner_origin(contour_balls):
    grid = THORAX.grid
    moved = Grid.from_slices(
        grid.origins_mm + np.array([200, 0, 0]), grid.step_y_mm, grid.step_x_mm, grid.shape_yx
    )
    (lesion,) = contour_balls((RIGHT, 15), scan=Image(THORAX.voxels, moved)).report.structures
    assert (lesion.side, lesion.centre_mm[0] > 0) == ("right", True)


def test_empty_result_is_valid_structure_set(contour_balls):
    result = contour_balls()
    assert (result.report.status, read_roi_names(result), result.masks) == (
        "nothing_found",
        ["AI_NONE_FOUND"],
        {},
    )


def test_dropped_candidates_are_reported(contour_balls):
    result = contour_balls((RIGHT, 20), (LEFT, 6.5), ((-110, 0, 128), 18))
    assert [entry.reason for entry in result.report.qa.dropped] == [
        "it is more than 25 mm from any lung",
        "it is smaller than 0.5 cc",
    ]
    assert get_reason_codes(result) == {"large_candidate_dropped"}


@pytest.mark.parametrize(
    ("balls", "options", "expected"),
    [
        ([(RIGHT, 20)], {"slices": np.s_[:30]}, {"touches_edge", "lungs_cut_off"}),
        ([(RIGHT, 20)], {"slices": np.s_[15:]}, {"lungs_cut_off"}),
        ([((-70, 0, -10), 68)], {}, {"implausible_volume"}),
        ([((x, 10, z), 13) for x in (-70, 70) for z in (-20, 30)], {}, {"many_lesions"}),
        ([(RIGHT, 20)], {"certainty": 1.8}, {"low_confidence"}),
        ([(RIGHT, 20)], {"LossyImageCompression": "01"}, {"lossy_compression"}),
        ([(RIGHT, 20)], {"SliceThickness": 2.5}, {"incomplete_series"}),
        ([(RIGHT, 20)], {"SeriesDescription": "4D MIP"}, {"intensity_projection"}),
        ([(RIGHT, 20)], {"metal": (RIGHT, 4)}, {"metal"}),
        ([(RIGHT, 20)], {"metal": ((75, -130, 10), 9)}, {"metal"}),
    ],
)
def test_each_qa_reason_marks_roi_name(contour_balls, balls, options, expected):
    result = contour_balls(*balls, **options)
    assert (result.report.qa.verdict, get_reason_codes(result)) == ("check", expected)
    assert read_roi_names(result)[0] == "GTVp^AI_CHECK"
    description = pydicom.dcmread(io.BytesIO(result.rtstruct)).StructureSetDescription
    assert result.report.qa.reasons[0].message in description


def test_distant_metal_is_flagged_only_for_empty_result(contour_balls):
    metal = ((75, -130, 70), 9)
    assert "metal" not in get_reason_codes(contour_balls((RIGHT, 20), metal=metal))
    assert "metal" in get_reason_codes(contour_balls(metal=metal, certainty=0.5))


def test_qa_reason_marks_roi_name_of_empty_result(contour_balls):
    result = contour_balls(slices=np.s_[:30])
    assert (result.report.status, read_roi_names(result)) == ("nothing_found", ["AI_NONE_CHECK"])


def test_truncated_end_is_named_in_patient_terms(contour_balls):
    assert "cut off above." in contour_balls(slices=np.s_[:30]).report.qa.reasons[0].message


def test_gas_filled_pelvis_is_refused_despite_chest_tag(contour_balls):
    voxels = np.where(THORAX.voxels[30] > -900, 40, -1000) * np.ones_like(THORAX.voxels)
    voxels[np.linalg.norm(OFFSETS_MM * (0.6, 1, 1), axis=-1) < 60] = -1000
    with raises_code("no_lungs", UnusableInput, match="shows 0 cc of lung"):
        contour_balls(scan=Image(voxels, THORAX.grid), BodyPartExamined="CHEST")


def test_spacing_outside_model_range_is_refused(contour_balls):
    with raises_code("slice_step_out_of_range", UnusableInput, match=r"is 10\.00 mm"):
        contour_balls(slices=np.s_[::2])
    with raises_code("pixel_spacing_out_of_range", UnusableInput, match=r"is 4\.00 mm"):
        contour_balls(PixelSpacing=[4, 2])


@pytest.mark.shared
def test_real_head_scan_is_refused(contour_balls):
    _, head = scans.load_scan(SHARED_DATA / "awkward/tilted-uneven-ct.zip")
    with raises_code("no_lungs", UnusableInput):
        contour_balls(scan=head)


def format_points(*points):
    return ":".join(",".join(map(str, CENTRE_MM + point)) for point in points)


@pytest.mark.parametrize("offset", [(0, 0, 0), (0, 24, 0)])
def test_point_prompt_selects_only_nearby_lesion(contour_balls, offset):
    result = contour_balls((RIGHT, 15), (LEFT, 25), near=format_points(np.add(RIGHT, offset)))
    (lesion,) = result.report.structures
    assert lesion.centre_mm == pytest.approx(CENTRE_MM + RIGHT, abs=1.5)
    assert parse_near(result.report.hint)[0].low_mm == pytest.approx(CENTRE_MM + RIGHT + offset)
    assert "Only the lesion" in pydicom.dcmread(io.BytesIO(result.rtstruct)).StructureSetDescription


def test_point_prompt_finds_faint_lesion_but_not_absent_one(contour_balls):
    assert contour_balls((RIGHT, 15), certainty=0.6).report.status == "nothing_found"
    assert read_roi_names(contour_balls((RIGHT, 15), certainty=0.6, near=format_points(RIGHT))) == [
        "GTVp^AI_CHECK"
    ]
    assert read_roi_names(contour_balls((RIGHT, 15), near=format_points(LEFT))) == ["AI_NONE_FOUND"]


def test_box_prompt_truncates_lesion(contour_balls):
    result = contour_balls(
        (LEFT, 25), near=format_points(np.subtract(LEFT, (40, 40, 0)), np.add(LEFT, 40))
    )
    (mask,) = result.masks.values()
    heights_mm = mask.compute_extent_mm()[:, 2] - CENTRE_MM[2] - LEFT[2]
    assert (heights_mm.min(), heights_mm.max()) == pytest.approx((0, 25), abs=5)
    assert (get_reason_codes(result), read_roi_names(result)) == (
        {"cut_by_hint"},
        ["GTVp^AI_CHECK"],
    )


@pytest.mark.parametrize(
    ("balls", "expected_name"), [([(RIGHT, 20)], "GTVp^AI_CHECK"), ([], "AI_NONE_CHECK")]
)
def test_scan_unlike_training_data_marks_roi_name(contour_balls, balls, expected_name):
    ranges = {"training_ranges": {"body_width_mm": {"low": 100, "high": 150}}}
    model = models.make_model_metadata(site="head", validity=dict(MODEL.task.validity) | ranges)
    result = contour_balls(
        *balls, model=model, scan=Image(THORAX.voxels.clip(max=300), THORAX.grid)
    )
    assert get_reason_codes(result) == {"unlike_training_data"}
    assert read_roi_names(result) == [expected_name]


def test_exported_hint_applies_unless_prompt_is_given(contour_balls):
    balls = (RIGHT, 15), (LEFT, 25)
    assert [
        entry.side for entry in contour_balls(*balls, exported=[[RIGHT]] * 2).report.structures
    ] == ["right"]
    prompted = contour_balls(*balls, exported=[[RIGHT]], near=format_points(LEFT))
    assert [entry.side for entry in prompted.report.structures] == ["left"]


@pytest.mark.parametrize(
    ("options", "expected_code"),
    [
        ({"near": "0,0,0"}, "prompt_outside_scan"),
        ({"near": "12,5,-140,5,-400,5"}, "invalid_prompt"),
        ({"near": "nan,1,2"}, "invalid_prompt"),
        ({"exported": [[RIGHT], [LEFT]]}, "conflicting_hints"),
        ({"exported": [[RIGHT, LEFT]]}, "ambiguous_hint"),
    ],
)
def test_invalid_prompt_is_refused(contour_balls, options, expected_code):
    with raises_code(expected_code, UnusableInput):
        contour_balls((RIGHT, 15), **options)
