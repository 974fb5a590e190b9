"""The clinic's own cases against the tolerances that a commissioning must meet."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from oncontour.commissioning.record import Check, Tolerances
from oncontour_models.evaluation.scores import Score, average_by_patient, group_by_structure


def check_cases(scores: Sequence[Score], tolerances: Tolerances) -> list[Check]:
    """Return the checks of each score, then those of each structure's mean Dice over patients."""
    checks = [check for score in scores for check in _check_case(score, tolerances)]
    for structure, group in group_by_structure(scores).items():
        suffix = f", {structure}" if structure else ""
        patient_dices = average_by_patient(group, "dice").values()
        if not patient_dices:
            name = f"Cases with a tumour{suffix}"
            checks.append(Check(name=name, expected="1 or more", found="0", passed=False))
        elif tolerances.min_mean_dice is not None:
            mean_dice = fmean(patient_dices)
            checks.append(_check_dice(f"Mean Dice{suffix}", mean_dice, tolerances.min_mean_dice))
    return checks


def format_case_name(score: Score) -> str:
    """Return the name of the score's case, and of its structure if the model has several."""
    return f"{score.case}, {score.structure}" if score.structure else score.case


def _check_case(score: Score, tolerances: Tolerances) -> Iterator[Check]:
    name = format_case_name(score)
    if score.dice is not None:
        yield _check_dice(f"{name}, Dice", score.dice, tolerances.min_dice)
        if tolerances.max_hd95_mm is not None:
            yield Check(
                name=f"{name}, HD95",
                expected=f"{tolerances.max_hd95_mm:g} mm or less",
                found="nothing drawn" if score.hd95_mm is None else f"{score.hd95_mm:.1f} mm",
                passed=score.hd95_mm is not None and score.hd95_mm <= tolerances.max_hd95_mm,
            )
    yield Check(
        name=f"{name}, false lesions",
        expected=f"at most {tolerances.max_false_lesions}",
        found=str(score.false_lesions),
        passed=score.false_lesions <= tolerances.max_false_lesions,
    )


def _check_dice(name: str, dice: float, min_dice: float) -> Check:
    return Check(
        name=name, expected=f"{min_dice:g} or more", found=f"{dice:.3f}", passed=dice >= min_dice
    )
