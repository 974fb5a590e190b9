"""The two stages and prompts, with predictors that mark what each test has painted."""

import numpy as np
import pytest

from oncontour_core.errors import UnusableInput, UnusableModel
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.measures import compute_dice
from oncontour_core.imaging.phantom.thorax import CENTRE_MM
from oncontour_core.imaging.prompts import (
    BoxPrompt,
    LocationPrompt,
    OutlinePrompt,
    PointPrompt,
    parse_near,
    rasterise_prompts,
)
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_models.datasets.entries import LabelledScan
from oncontour_models.evaluation.corrections import CorrectionOptions, simulate_corrections
from oncontour_models.inference.correction import correct_lesion
from oncontour_models.inference.hinted_findings import restrict_findings
from oncontour_models.inference.postprocessing import Finding
from oncontour_models.inference.preprocessing import NormalisedScan
from oncontour_models.inference.refiner import Refiner
from oncontour_models.inference.runtime import Runtime
from oncontour_models.inference.segmenter import Segmenter
from tests.support import models, scans
from tests.support.errors import raises_code

THORAX = scans.make_coarse_thorax(lesion=False)
GRID = THORAX.grid
OFFSETS_MM = (
    np.array([GRID.compute_slice_points_mm(z) for z in range(GRID.shape_zyx[0])]) - CENTRE_MM
)
RIGHT, LEFT = (-75, 10, 10), (75, 10, 20)
REFINER = {"spacing_zyx_mm": (2.5, 2, 2), "window_zyx": (24, 32, 32), "mirrors": (0, 2)}
CLEAN_UP = {"threshold": 0.3, "min_volume_cc": 0.5, "min_confidence": 0.3}


def make_ball(centre, radius_mm):
    return Mask(np.linalg.norm(OFFSETS_MM - centre, axis=-1) <= radius_mm, GRID)


def paint_scan(*masks):
    voxels = THORAX.voxels.clip(max=150)
    for mask in masks:
        voxels[mask.voxels] = 1200
    return Image(voxels, GRID)


def make_logits(is_lesion):
    return np.stack([np.zeros_like(is_lesion, "f"), np.where(is_lesion, 6, -6).astype("f")], axis=1)


def mark_bright(windows):
    return make_logits(windows[:, 0] > 0.8)


def mark_bright_or_prompted(windows):
    return make_logits(((windows[:, 0] > 0.8) | (windows[:, 2] > 0)) & (windows[:, 3] == 0))


def make_segmenter(refine=mark_bright_or_prompted, detect=mark_bright, **changes):
    model = models.make_model_metadata(refiner=refine and REFINER | changes, clean_up=CLEAN_UP)
    refiner = refine and Refiner(model.task.refiner_task, Runtime(refine, "f32"))
    return Segmenter(model, Runtime(detect, "f32"), refiner=refiner)


def merge_lesions(result):
    return union([Roi("", lesion.mask) for lesion in result.lesions], GRID)


def make_location(*offsets):
    return LocationPrompt.from_points(CENTRE_MM + np.array(offsets, float))


BOTH_KINDS = pytest.mark.parametrize(
    "refine", [None, mark_bright_or_prompted], ids=["one stage", "two stages"]
)


@pytest.mark.parametrize("radius_mm", [14, 45])
def test_refiner_outlines_whole_lesion_from_part_that_detector_found(radius_mm):
    """The larger ball is wider than the refiner's window of 64 mm."""
    ball, scan = make_ball(RIGHT, radius_mm), paint_scan(make_ball(RIGHT, radius_mm))
    scan.voxels[ball.voxels & ~make_ball(np.add(RIGHT, (0, 2, 3)), 0.7 * radius_mm).voxels] = 500
    segmenter = make_segmenter(detect=lambda windows: make_logits(windows[:, 0] > 0.99))
    segmenter.refiner.runtime.predict = lambda windows: make_logits(windows[:, 0] > 0.75)
    assert compute_dice(merge_lesions(segmenter.segment_scan(scan)), ball) > 0.85


def test_rejected_candidate_is_listed_as_dropped():
    segmenter = make_segmenter(lambda windows: make_logits(windows[:, 0] > 2))
    result = segmenter.segment_scan(paint_scan(make_ball(RIGHT, 15)))
    assert not result.lesions
    assert [finding.drop_reason for finding in result.dropped] == ["the refiner rejected it"]


def test_only_max_candidates_are_refined_and_the_rest_listed():
    scan = paint_scan(make_ball(RIGHT, 12), make_ball(LEFT, 20))
    result = make_segmenter(max_candidates=1).segment_scan(scan)
    assert compute_dice(merge_lesions(result), make_ball(LEFT, 20)) > 0.85
    assert [finding.drop_reason for finding in result.dropped] == ["other candidates rank higher"]


def test_disagreement_between_mirrors_lowers_confidence():
    def mark_one_half(windows):
        return make_logits((windows[:, 0] > 0.8) & (np.arange(32) < 19))

    scan = paint_scan(make_ball(RIGHT, 20))
    (agreed,) = make_segmenter().segment_scan(scan).lesions
    result = make_segmenter(mark_one_half).segment_scan(scan)
    (disputed,) = result.lesions + result.dropped
    assert disputed.confidence < 0.8 < 0.95 < agreed.confidence


def test_non_finite_refiner_logits_raise():
    with raises_code("non_finite_logits", UnusableModel):
        make_segmenter(lambda windows: windows * np.nan).segment_scan(
            paint_scan(make_ball(RIGHT, 15))
        )


@BOTH_KINDS
@pytest.mark.parametrize("heights_mm", [(0, 0), (-5, 0), (20, 20)])
def test_outline_on_few_slices_does_not_cut_the_lesion(refine, heights_mm):
    ball, half_width_mm = make_ball(RIGHT, 25), np.sqrt(25**2 - heights_mm[1] ** 2)
    corners = [
        np.add(RIGHT, (side * half_width_mm, side * half_width_mm, z))
        for side, z in zip((-1, 1), heights_mm, strict=True)
    ]
    result = make_segmenter(refine).segment_scan(
        paint_scan(ball), prompts=[make_location(*corners)]
    )
    assert compute_dice(merge_lesions(result), ball) > 0.88
    assert not result.qa_reasons


@BOTH_KINDS
def test_box_that_truncates_lesion_gives_qa_reason(refine):
    location = make_location(np.add(RIGHT, (-28, -28, 0)), np.add(RIGHT, 28))
    result = make_segmenter(refine).segment_scan(
        paint_scan(make_ball(RIGHT, 25)), prompts=[location]
    )
    assert merge_lesions(result).volume_cc < 0.7 * make_ball(RIGHT, 25).volume_cc
    assert [reason.code for reason in result.qa_reasons] == ["cut_by_hint"]


@BOTH_KINDS
def test_point_keeps_dropped_candidates_of_automatic_result(refine):
    scan = paint_scan(make_ball(RIGHT, 20), make_ball((-110, 0, 128), 18))
    automatic, prompted = (
        make_segmenter(refine).segment_scan(scan, prompts=prompts)
        for prompts in ([], [make_location(RIGHT)])
    )
    assert prompted.lesions[0].confidence <= automatic.lesions[0].confidence
    assert [finding.mask.volume_cc for finding in prompted.dropped] == [
        automatic.dropped[0].mask.volume_cc
    ]


@pytest.mark.parametrize(("radius_mm", "expected_confidence"), [(20, 0.4), (10, 0.9)])
def test_prompt_raises_confidence_only_if_it_changes_the_contour(radius_mm, expected_confidence):
    prompted = Finding("GTVp", make_ball(RIGHT, radius_mm), 0.9)
    (finding,) = restrict_findings([prompted], [Finding("GTVp", make_ball(RIGHT, 20), 0.4)])
    assert finding.confidence == expected_confidence


def test_search_refuses_correction_prompt():
    with raises_code("unsupported_prompt", UnusableInput):
        make_segmenter().segment_scan(THORAX, prompts=[PointPrompt((0, 0, 0), include=False)])


@BOTH_KINDS
def test_lesion_crop_gives_only_central_lesion(refine):
    scan = paint_scan(make_ball(RIGHT, 12), make_ball(np.add(RIGHT, (0, 30, 0)), 10))
    cube = scan.crop(
        GRID.compute_enclosing_box(make_location(RIGHT).compute_corners_mm(margin_mm=44))
    )
    (lesion,) = make_segmenter(refine).segment_lesion_crop(cube).lesions
    assert lesion.mask.centre_mm == pytest.approx(CENTRE_MM + RIGHT, abs=2)


@BOTH_KINDS
def test_correction_obeys_every_prompt(refine):
    ball, segmenter = make_ball(RIGHT, 20), make_segmenter(refine)
    z = round(GRID.patient_to_index(CENTRE_MM + RIGHT)[0])
    outline = make_ball(np.add(RIGHT, (6, 0, 0)), 11).crop(np.s_[z : z + 1, :, :])
    inside, outside = (CENTRE_MM + RIGHT + offset for offset in ((0, 24, 10), (0, 0, -10)))
    prompts = [
        OutlinePrompt.from_mask(outline),
        PointPrompt.from_array(inside, include=True),
        PointPrompt.from_array(outside, include=False),
    ]
    scan = NormalisedScan.from_scan(paint_scan(ball), segmenter.task)
    mask = correct_lesion(segmenter.refiner, scan, ball, prompts)
    assert np.array_equal(mask.voxels[z], outline.voxels[0])
    indices = np.rint(GRID.patient_to_index([inside, outside])).astype(int)
    assert mask.voxels[*indices.T].tolist() == [True, False]
    assert compute_dice(mask, ball) > 0.7


@pytest.mark.parametrize("step_mm", [1, 2.5, 5, 10])
def test_slice_prompt_fills_exactly_one_layer_of_any_grid(step_mm):
    outline = make_ball(RIGHT, 20).crop(np.s_[29:30, :, :])
    grid = Grid.axial((8, 30, 30), outline.centre_mm, (step_mm, 2, 2))
    inside, outside = rasterise_prompts([OutlinePrompt.from_mask(outline)], grid)
    assert sorted((inside | outside).sum(axis=(1, 2))) == [0] * 7 + [900]
    area_mm2 = outline.voxels.sum() * GRID.spacing_zyx_mm[1:].prod()
    assert 4 * inside.sum() == pytest.approx(area_mm2, rel=0.1)


def test_later_prompt_overrides_earlier_and_far_prompt_changes_nothing():
    grid = Grid.axial((9, 9, 9), (0, 0, 0), (2, 2, 2))
    box, point = (
        BoxPrompt(*parse_near("-9,-9,-9:0,9,9")),
        PointPrompt((6, 0, 0), True),
    )
    assert rasterise_prompts([box, point], grid)[:, 4, 4, 7].tolist() == [True, False]
    assert rasterise_prompts([point, box], grid)[:, 4, 4, 7].tolist() == [False, True]
    assert not rasterise_prompts([PointPrompt((500, 500, 500), True)], grid).any()


@pytest.mark.parametrize("prompt", ["point", "slice"])
def test_each_simulated_correction_raises_dice(prompt):
    label, scan = make_ball(RIGHT, 20), paint_scan(make_ball(np.add(RIGHT, (9, 0, 0)), 16))
    segmenter = make_segmenter(None)
    result = segmenter.segment_scan(scan)
    dices = simulate_corrections(
        LabelledScan((scan,), (label,)), result.lesions, segmenter, CorrectionOptions(3, prompt)
    )
    assert len(dices) == 3
    assert (np.diff([compute_dice(merge_lesions(result), label), *dices]) > 0).all()
