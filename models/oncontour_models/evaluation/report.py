"""A model on a labelled directory: `scores.csv`, `left_out.csv` and a one-file HTML report."""

import base64
from collections.abc import Callable
from pathlib import Path

import jinja2

from oncontour_core.errors import UnusableInput
from oncontour_core.files import create_directory_atomically
from oncontour_core.imaging.geometry import compute_bounding_box
from oncontour_core.imaging.preview import encode_preview
from oncontour_core.imaging.structures.roi import Roi
from oncontour_models.datasets.discovery import discover_cases, require_cases
from oncontour_models.datasets.entries import CaseInventory
from oncontour_models.datasets.selection import CaseSelection
from oncontour_models.evaluation.case_evaluation import CaseResult, HintType, evaluate_case
from oncontour_models.evaluation.corrections import CorrectionOptions
from oncontour_models.evaluation.exclusions import write_exclusions
from oncontour_models.evaluation.scores import (
    METRIC_TITLES,
    SCORES_FILE,
    Score,
    average_by_patient,
    group_by_structure,
    list_metric_titles,
    write_scores,
)
from oncontour_models.evaluation.statistics import SummaryStatistics, summarise_sample
from oncontour_models.inference.segmenter import Segmenter

REPORT_FILE = "report.html"

_PREVIEW_COUNT = 5


def evaluate_model(
    segmenter: Segmenter,
    selection: CaseSelection,
    out: Path,
    *,
    hint_type: HintType | None = None,
    corrections: CorrectionOptions | None = None,
    on_score: Callable[[Score], None] = lambda _score: None,
) -> list[Score]:
    """Score each case of `selection`, one in memory at a time, into the new directory `out`.

    Returns a score for each case and annotated structure. `read_exclusions(out)` gives the cases
    that have none. Raises `UnusableInput` if no case can be scored.
    """
    with create_directory_atomically(out) as staging_directory:
        inventory = discover_cases(selection)
        require_cases(inventory, selection)
        scores: list[Score] = []
        previews: list[tuple[Score, str]] = []  # of the worst cases so far, the worst first
        for entry in inventory.entries:
            try:
                result = evaluate_case(
                    entry, segmenter, hint_type=hint_type, corrections=corrections
                )
            except UnusableInput as error:
                inventory.excluded.append((entry.name, str(error)))
                continue
            worst = max(result.scores, key=_compute_error)
            if len(previews) < _PREVIEW_COUNT or (
                _compute_error(worst) > _compute_error(previews[-1][0])
            ):
                previews.append((worst, _encode_case_preview(result)))
                previews.sort(key=lambda preview: -_compute_error(preview[0]))
                del previews[_PREVIEW_COUNT:]
            scores += result.scores
            for score in result.scores:
                on_score(score)
        if not scores:
            require_cases(CaseInventory(excluded=inventory.excluded), selection)
        write_scores(scores, staging_directory / SCORES_FILE)
        write_exclusions(inventory.excluded, staging_directory)
        html = _render_html(segmenter, inventory, scores, previews, hint_type)
        (staging_directory / REPORT_FILE).write_text(html, encoding="utf-8", errors="replace")
    return scores


def _compute_error(score: Score) -> float:
    """Return 1 - Dice, which ranks the previews. Without a tumour, a false lesion counts 0.5."""
    if score.dice is None:
        return 0.5 if score.false_lesions else 0
    return 1 - score.dice


def _encode_case_preview(result: CaseResult) -> str:
    label = result.case.label
    reference = label.crop(compute_bounding_box(label.voxels)) if label.voxels.any() else None
    rois = [Roi("Reference", reference)]
    rois += [
        Roi("Drawn", lesion.mask, f"{lesion.mask.volume_cc:.1f} cc") for lesion in result.lesions
    ]
    return base64.b64encode(encode_preview(result.case.scan, rois)).decode()


def _summarise_metrics(scores: list[Score]) -> dict[str, SummaryStatistics]:
    return {
        title: summarise_sample(values)
        for metric, title in list_metric_titles(scores).items()
        if (values := list(average_by_patient(scores, metric).values()))
    }


def _render_html(
    segmenter: Segmenter,
    inventory: CaseInventory,
    scores: list[Score],
    previews: list[tuple[Score, str]],
    hint_type: HintType | None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.jinja").render(
        model=segmenter.identity,
        hint_type=hint_type,
        inventory=inventory,
        scores=scores,
        metric_titles=METRIC_TITLES,
        summaries_by_structure={
            structure: _summarise_metrics(group)
            for structure, group in group_by_structure(scores).items()
        },
        previews=previews,
    )
