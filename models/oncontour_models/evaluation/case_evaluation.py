"""Scoring a model on one labelled case, through the inference that the service runs."""

import time
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Literal

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.geometry import Mask
from oncontour_core.imaging.prompts import LocationPrompt, Prompts
from oncontour_models.datasets.entries import CaseEntry, LabelledScan
from oncontour_models.evaluation.corrections import (
    CorrectionOptions,
    find_deepest_point,
    simulate_corrections,
)
from oncontour_models.evaluation.scores import Score, score_case
from oncontour_models.inference.input_validation import check_content, check_layout
from oncontour_models.inference.postprocessing import Finding
from oncontour_models.inference.segmenter import Segmenter
from oncontour_models.inference.sites import get_site

HintType = Literal["point", "box"]

_BOX_MARGIN_MM = 5


@dataclass(frozen=True, eq=False)
class CaseResult:
    """A case with the model's lesions and scores."""

    case: LabelledScan
    lesions: list[Finding]
    """Of the annotated structures."""
    scores: list[Score]
    """One for each annotated structure, in the task's order."""

    @property
    def score(self) -> Score:
        """Of the first annotated structure."""
        return self.scores[0]


@dataclass(frozen=True, eq=False)
class _Prediction:
    lesions: list[Finding]
    note: str
    seconds: float


def evaluate_case(
    entry: CaseEntry,
    segmenter: Segmenter,
    *,
    hint_type: HintType | None = None,
    corrections: CorrectionOptions | None = None,
) -> CaseResult:
    """Score each structure that a case annotates, and again after each simulated correction.

    `hint_type` prompts the model with the location of each structure's label. A scan that the
    service would refuse is scored, with a note. In a lesion crop the central lesion is outlined.
    """
    started_at = time.perf_counter()
    case = entry.load_case()
    load_seconds = time.perf_counter() - started_at
    predict = cache(partial(_predict, case, segmenter))
    all_lesions, scores = [], []
    for structure, label in zip(segmenter.task.structures, case.labels, strict=False):
        if label is None:
            continue
        prompts = (_PROMPT_MAKERS[hint_type](label),) if hint_type and label.voxels.any() else ()
        prediction, structure_case = predict(prompts), replace(case, labels=(label,))
        lesions = [lesion for lesion in prediction.lesions if lesion.structure == structure]
        score = score_case(entry, structure_case, lesions, load_seconds + prediction.seconds)
        fields: dict[str, object] = {"note": prediction.note}
        if len(case.labels) > 1:
            fields["structure"] = structure
        if corrections:
            fields["dice_after"] = simulate_corrections(
                structure_case, lesions, segmenter, corrections
            )
        all_lesions += lesions
        scores.append(score.model_copy(update=fields))
    return CaseResult(case, all_lesions, scores)


def score_refiner(entry: CaseEntry, segmenter: Segmenter) -> Score:
    """Score the refiner alone, in a window centred on the label, which must not be empty."""
    started_at, case = time.perf_counter(), entry.load_case()
    result = segmenter.segment_lesion_crop(case.scan, prompts=[_make_point_prompt(case.label)])
    return score_case(entry, case, result.lesions, time.perf_counter() - started_at)


def _predict(case: LabelledScan, segmenter: Segmenter, prompts: Prompts) -> _Prediction:
    started_at, (scan, *additional_scans), note = time.perf_counter(), case.scans, ""
    if get_site(segmenter.task).is_lesion_crop(scan.grid):
        result = segmenter.segment_lesion_crop(
            scan, additional_scans=additional_scans, prompts=prompts
        )
        note = "A close-up: the lesion was outlined, and not searched for."
    else:
        result = segmenter.segment_scan(
            scan, additional_scans=additional_scans, prompts=prompts, validate_input=False
        )
        try:
            check_layout(scan.grid, segmenter.model)
            check_content(scan.grid, result.anatomy, segmenter.model)
        except UnusableInput as error:
            note = f"The service would refuse it. {error}"
    return _Prediction(result.lesions, note, time.perf_counter() - started_at)


def _make_point_prompt(label: Mask) -> LocationPrompt:
    return LocationPrompt.from_points(find_deepest_point(label)[0][None])


def _make_box_prompt(label: Mask) -> LocationPrompt:
    """Return the label's bounding box, with the margin that a user would leave."""
    return LocationPrompt.from_points(label.compute_extent_mm(margin_mm=_BOX_MARGIN_MM))


_PROMPT_MAKERS = {"point": _make_point_prompt, "box": _make_box_prompt}
