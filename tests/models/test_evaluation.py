from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.phantom.thorax import lesion_mask
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.entries import LabelledScan, NiftiEntry
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.evaluation import statistics
from oncontour_models.evaluation.case_evaluation import evaluate_case
from oncontour_models.evaluation.comparison import render_comparison
from oncontour_models.evaluation.exclusions import read_exclusions
from oncontour_models.evaluation.report import evaluate_model
from oncontour_models.evaluation.scores import read_scores, score_case, write_scores
from oncontour_models.inference.postprocessing import Finding
from oncontour_models.inference.runtime import Runtime
from oncontour_models.inference.segmenter import Segmenter
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, run_program
from tests.support.errors import raises_code
from tests.support.models import make_model_metadata, make_two_input_model, write_nifti

GRID = Grid.axial((10, 20, 40), (0, 0, 0), (5, 5, 5))


def make_blocks(*columns):
    """Return a block of 8 cc at each of `columns`."""
    voxels = np.zeros(GRID.shape_zyx, bool)
    for column in columns:
        voxels[2:6, 2:6, column : column + 4] = True
    return Mask(voxels, GRID)


def score_masks(label, predictions, ignored=None, name="A"):
    case = LabelledScan((Image(label.voxels, GRID),), (label,), ignored)
    return score_case(
        NiftiEntry(name, name, (), None, None),
        case,
        [Finding("GTVp", mask, 0.9) for mask in predictions],
        1,
    )


def test_false_and_missed_lesions_count_and_ignored_ones_do_not():
    result = score_masks(
        make_blocks(0, 10),
        [make_blocks(1), make_blocks(20), make_blocks(30)],
        ignored=make_blocks(30),
    )
    assert (result.lesions, result.missed_lesions, result.false_lesions) == (2, 1, 1)
    assert result.dice == pytest.approx(2 * 6 / 32)
    nothing = score_masks(make_blocks(0), [])
    assert (nothing.dice, nothing.hd95_mm, nothing.volume_difference_cc) == (0, None, -8)
    normal = score_masks(make_blocks(), [make_blocks(0)])
    assert (normal.dice, normal.false_lesions) == (None, 1)


def test_dunnetts_t3_is_welchs_test_for_two_groups_and_stricter_for_more():
    first, second = np.random.default_rng(0).normal([[0], [1]], [[1], [2]], (2, 12))
    welch = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert statistics.compute_dunnett_t3_p(first, second, group_count=2) == pytest.approx(
        welch, abs=1e-4
    )
    assert welch < statistics.compute_dunnett_t3_p(first, second, group_count=4) < 6 * welch


def test_bootstrap_interval_approximates_normal_theory():
    values = stats.norm.ppf(np.linspace(0.01, 0.99, 50), loc=5).tolist()
    expected = stats.norm.interval(0.95, 5, stats.sem(values))
    assert statistics.summarise_sample(values).interval == pytest.approx(expected, abs=0.02)
    assert statistics.summarise_sample([2, 2, 2]).interval == (2, 2)
    assert statistics.summarise_sample([1, 2]).interval is None


def test_scores_of_one_structure_keep_their_columns(tmp_path):
    write_scores([score_masks(make_blocks(0), [])], tmp_path / "scores.csv")
    assert (tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()[0] == (
        "case,patient,fold,tumour_cc,dice,hd95_mm,hd95_mean_mm,assd_mm,surface_dice_2mm,"
        "added_path_length_mm,volume_difference_cc,lesions,missed_lesions,false_lesions,"
        "confidence,seconds,note"
    )


@pytest.mark.parametrize("hint_type", [None, "point"])
def test_each_annotated_structure_is_scored_against_its_own_label(tmp_path, hint_type):
    def predict(windows):
        return 20 * np.stack([np.full_like(windows[:, 0], 0.5), *windows.swapaxes(0, 1)], axis=1)

    def evaluate(name, *labels):
        inputs = tuple(Image(1000 * make_blocks(x).voxels.astype("f"), GRID) for x in (4, 20))
        entry = SimpleNamespace(
            name=name, patient=name, load_case=lambda: LabelledScan(inputs, labels)
        )
        return evaluate_case(entry, segmenter, hint_type=hint_type).scores

    model = make_two_input_model(spacing_zyx_mm=(5, 5, 5), window_zyx=(10, 20, 40))
    segmenter = Segmenter(model, Runtime(predict, "f32"))
    scores = evaluate("A", make_blocks(4), make_blocks(21)) + evaluate("B", None, make_blocks(20))
    write_scores(scores, tmp_path / "scores.csv")
    assert [
        (row.case, row.structure, row.dice) for row in read_scores(tmp_path / "scores.csv")
    ] == [("A", "GTVp", 1), ("A", "GTVn", 0.75), ("B", "GTVn", 1)]
    primary_tables, nodal_tables = render_comparison({"model": scores}).split("## GTVn")
    assert "| model | 1.000 ±" in primary_tables
    assert "| model | 0.875 ±" in nodal_tables


def test_normality_test_rejects_skewed_sample():
    quantiles = np.linspace(0.02, 0.98, 40)
    assert statistics.compute_normality_p(stats.norm.ppf(quantiles)) > 0.5
    assert statistics.compute_normality_p(stats.lognorm.ppf(quantiles, 1.5)) < 0.01


def test_comparison_detects_difference_and_refuses_different_cases():
    def make_scores(shifts):
        return [
            score_masks(make_blocks(0), [make_blocks(shift)], name=f"P{n}").model_copy(
                update={"fold": n % 2}
            )
            for n, shift in enumerate(shifts)
        ]

    good, poor = make_scores([0, 1] * 4), make_scores([2, 3] * 4)
    tables = render_comparison({"good": good, "a|b": poor})
    assert "| good | 0.875 ± 0.134 |" in tables
    assert "| a\\|b | 0.500 ± 0.000 | 0.250 ± 0.000 |" in tables
    assert "| 0.000 | 0.000 | 0.008 |" in tables
    with raises_code("different_cases", UnusableInput):
        render_comparison({"good": good, "poor": poor[1:]})


@pytest.mark.parametrize(("hint_type", "max_volume_cc"), [("point", 200), ("box", 60)])
def test_box_prompt_truncates_lesion_and_point_does_not(tmp_path, hint_type, max_volume_cc):
    grid = Grid.axial((30, 30, 70), (0, 0, 0), (3, 2, 2))
    hu, label = np.full(grid.shape_zyx, -1000), np.zeros(grid.shape_zyx)
    hu[10:20, 5:25, 5:65], label[10:20, 5:25, 5:15] = 600, 1
    write_nifti(tmp_path / "A.nii", hu, grid)
    write_nifti(tmp_path / "A_mask.nii", label, grid)
    (entry,) = discover_cases(CaseSelection(tmp_path, "CT")).entries
    runtime = Runtime(
        lambda windows: 10 * np.stack([1 - windows[:, 0], windows[:, 0]], axis=1), "f32"
    )
    segmenter = Segmenter(make_model_metadata(window_zyx=(32, 32, 72)), runtime)
    (lesion,) = evaluate_case(entry, segmenter, hint_type=hint_type).lesions
    assert max_volume_cc / 2 < lesion.mask.volume_cc < max_volume_cc


def test_commands_write_report_with_escaped_names(tmp_path):
    scan, name = scans.make_coarse_thorax(), "=1+<img src=x>"
    write_nifti(tmp_path / f"data/{name}.nii", scan.voxels, scan.grid)
    write_nifti(tmp_path / f"data/{name}_mask.nii", lesion_mask(scan.grid).voxels, scan.grid)
    write_nifti(tmp_path / "data/misplaced.nii", scan.voxels, scan.grid)
    write_nifti(tmp_path / "data/misplaced_mask.nii", make_blocks(0).voxels, GRID)
    command = [
        *ONCONTOUR_COMMAND,
        "evaluate",
        "lung-ct",
        "--data",
        str(tmp_path / "data"),
        "--hinted",
        "--out",
    ]
    summary, excluded, _ = run_program(command, tmp_path / "out").stdout.splitlines()
    assert summary.startswith("Mean Dice on 1 patients: 0.")
    assert summary.endswith("1 more left out")
    ((case, reason),) = read_exclusions(tmp_path / "out")
    assert (case, excluded) == ("misplaced", f"Left out: misplaced: {reason}")
    (result,) = read_scores(tmp_path / "out/scores.csv")
    assert (result.case, result.missed_lesions) == (name, 0)
    assert result.dice > 0.8
    assert f"\r\n'{name},".encode() in (tmp_path / "out/scores.csv").read_bytes()
    html = (tmp_path / "out/report.html").read_text()
    assert "=1+&lt;img src=x&gt;" in html
    assert html.index("left out") < html.index("Mean") < html.index("misplaced")
    assert html.count("<img") == html.count("data:image/png") == 1
    assert "exists" in run_program(command, tmp_path / "out", check=False).stderr
    tables = run_program(ONCONTOUR_COMMAND, "compare", tmp_path / "out").stdout
    assert f"| out | {result.dice:.3f}" in tables
    assert excluded in tables


def test_evaluation_is_refused_if_every_image_fails_to_load(tmp_path):
    write_nifti(tmp_path / "data/A.nii", make_blocks(0).voxels, GRID)
    write_nifti(tmp_path / "data/A_mask.nii", make_blocks(0).voxels, GRID)
    (tmp_path / "data/A.nii").write_bytes((tmp_path / "data/A.nii").read_bytes()[:-100])
    segmenter = Segmenter(make_model_metadata(), Runtime(lambda windows: windows, "f32"))
    with pytest.raises(UnusableInput, match="1 left out"):
        evaluate_model(segmenter, CaseSelection(tmp_path / "data", "CT"), tmp_path / "out")
    assert not (tmp_path / "out").exists()
