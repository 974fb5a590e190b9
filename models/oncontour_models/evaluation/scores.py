"""The metrics of one case, and `scores.csv`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from scipy import ndimage

from oncontour_core.csv_io import decode_csv, encode_csv
from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.imaging.geometry import Mask, compute_bounding_box
from oncontour_core.imaging.measures import compare
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.validation import format_validation_error
from oncontour_models.datasets.entries import CaseEntry, LabelledScan
from oncontour_models.inference.postprocessing import Finding

SCORES_FILE = "scores.csv"
MIN_COUNTED_LESION_CC = 1.0

_MIN_DETECTED_FRACTION = 0.1
_DICE_AFTER_PREFIX = "dice_after_"

METRIC_TITLES = {
    "dice": "Dice",
    "hd95_mm": "HD95, mm",
    "hd95_mean_mm": "HD95 (mean of both directions), mm",
    "assd_mm": "ASSD, mm",
    "surface_dice_2mm": "Surface Dice at 2 mm",
    "added_path_length_mm": "Added path length, mm",
    "volume_difference_cc": "Volume difference, cc",
    "false_lesions": "False lesions",
    "seconds": "Seconds",
}


class Score(BaseModel):
    """One row of `scores.csv`.

    Metrics are None where the label is empty, and distances also where the prediction is.
    """

    model_config = ConfigDict(frozen=True)

    case: str
    patient: str
    fold: int = 0
    tumour_cc: float
    dice: float | None = None
    """With every false lesion counted."""
    hd95_mm: float | None = None
    hd95_mean_mm: float | None = None
    assd_mm: float | None = None
    surface_dice_2mm: float | None = None
    added_path_length_mm: float | None = None
    volume_difference_cc: float
    lesions: int
    missed_lesions: int
    false_lesions: int
    confidence: float | None = None
    """The lowest among the lesions drawn."""
    seconds: float
    note: str = ""
    structure: str = ""
    """Empty, and no column in CSV, if the cases are labelled with one structure."""
    dice_after: tuple[float, ...] = ()
    """After each simulated correction. In CSV, the columns `dice_after_1` to `dice_after_N`."""


def score_case(
    entry: CaseEntry, case: LabelledScan, lesions: list[Finding], seconds: float
) -> Score:
    """Compare `lesions` with `case.label`. `seconds` is recorded as given."""
    label, grid = case.label, case.label.grid
    prediction = remove_ignored_voxels(
        union([Roi("", lesion.mask) for lesion in lesions], grid), case
    )
    annotated = label.voxels | case.ignored.voxels if case.ignored else label.voxels
    fractions = _measure_detected_fractions(label, prediction)
    metrics = {}
    if label.voxels.any():
        comparison = compare(prediction, label)
        metrics = vars(comparison) | {"surface_dice_2mm": comparison.surface_dice[2]}
    return Score(
        case=entry.name,
        patient=entry.patient,
        tumour_cc=label.volume_cc,
        lesions=len(fractions),
        missed_lesions=sum(fraction < _MIN_DETECTED_FRACTION for fraction in fractions),
        false_lesions=sum(
            lesion.mask.volume_cc >= MIN_COUNTED_LESION_CC
            and not annotated[grid.locate_crop(lesion.mask.grid)][lesion.mask.voxels].any()
            for lesion in lesions
        ),
        confidence=min((lesion.confidence for lesion in lesions), default=None),
        seconds=seconds,
        **{
            key: value
            for key, value in metrics.items()
            if key in METRIC_TITLES and np.isfinite(value)
        }
        | {"volume_difference_cc": prediction.volume_cc - label.volume_cc},
    )


def remove_ignored_voxels(prediction: Mask, case: LabelledScan) -> Mask:
    """Return `prediction` without the voxels that count neither for nor against it."""
    if case.ignored is None:
        return prediction
    return Mask(prediction.voxels & (case.label.voxels | ~case.ignored.voxels), prediction.grid)


def list_metric_titles(scores: Sequence[Score]) -> dict[str, str]:
    """Return the title of each column that is a measure, those of the corrections included."""
    return METRIC_TITLES | list_correction_columns(scores)


def list_correction_columns(scores: Sequence[Score]) -> dict[str, str]:
    """Return the title of each column `dice_after_N` that `scores` fill."""
    count = max((len(score.dice_after) for score in scores), default=0)
    return {f"{_DICE_AFTER_PREFIX}{n}": f"Dice after correction {n}" for n in range(1, count + 1)}


def group_by_structure(scores: Sequence[Score]) -> dict[str, list[Score]]:
    """Return the scores of each `Score.structure`, in the order of first occurrence."""
    groups: dict[str, list[Score]] = {}
    for score in scores:
        groups.setdefault(score.structure, []).append(score)
    return groups


def average_by_patient(scores: Sequence[Score], metric: str) -> dict[str, float]:
    """Return each patient's mean of `metric`, since one patient's cases are not independent."""
    values: dict[str, list[float]] = {}
    for score in scores:
        if (value := _flatten_score(score).get(metric)) is not None:
            values.setdefault(score.patient, []).append(value)
    return {patient: float(np.mean(patient_values)) for patient, patient_values in values.items()}


def write_scores(scores: Sequence[Score], path: Path) -> None:
    """Write `scores` to the CSV file `path`, atomically."""
    columns = [*Score.model_fields, *list_correction_columns(scores)]
    columns.remove("dice_after")
    if not any(score.structure for score in scores):
        columns.remove("structure")
    rows = ({column: row.get(column) for column in columns} for row in map(_flatten_score, scores))
    write_atomically(path, encode_csv(columns, rows))


def read_scores(path: Path) -> list[Score]:
    """Return the scores in the CSV file `path`. Raises `UnusableInput` if it is invalid."""
    try:
        return [_parse_row(row) for row in decode_csv(path.read_bytes(), required_columns=["case"])]
    except ValidationError as error:
        raise UnusableInput(
            f"{path} is not as it was written: {format_validation_error(error)}",
            code="invalid_scores",
        ) from error
    except (OSError, UnicodeDecodeError) as error:
        raise UnusableInput(f"{path} cannot be read: {error}", code="unreadable_scores") from error


def _flatten_score(score: Score) -> dict[str, Any]:
    after = {f"{_DICE_AFTER_PREFIX}{n}": value for n, value in enumerate(score.dice_after, start=1)}
    return dict(score) | after


def _parse_row(row: dict[str, str]) -> Score:
    after = [value for column, value in row.items() if column.startswith(_DICE_AFTER_PREFIX)]
    return Score.model_validate({**row, "dice_after": after})


def _measure_detected_fractions(label: Mask, prediction: Mask) -> list[float]:
    """Return the predicted fraction of each labelled lesion of `MIN_COUNTED_LESION_CC` or more."""
    if not label.voxels.any():
        return []
    box = compute_bounding_box(label.voxels)
    labels, count = ndimage.label(label.voxels[box], np.ones((3, 3, 3)))
    lesions = (
        Mask(labels == label_value, label.grid.crop(box)) for label_value in range(1, count + 1)
    )
    return [
        float(prediction.voxels[box][lesion.voxels].mean())
        for lesion in lesions
        if lesion.volume_cc >= MIN_COUNTED_LESION_CC
    ]
