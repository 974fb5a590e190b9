"""The model card that a training run writes. Bundles get shared, so it names no patient."""

from torch import nn

from oncontour_models.bundles.bundle import Bundle
from oncontour_models.bundles.card import render_card_header
from oncontour_models.evaluation.scores import (
    MIN_COUNTED_LESION_CC,
    Score,
    average_by_patient,
    group_by_structure,
)
from oncontour_models.evaluation.statistics import summarise_sample
from oncontour_models.training.recipe import Recipe
from oncontour_models.training.run_directory import FoldResult, TrainingPlan

_POOR_DICE_THRESHOLD = 0.5


def describe_stage(recipe: Recipe, members: list[nn.Module], results: list[FoldResult]) -> str:
    """Return one stage's network and training, given each fold's network and finished `results`."""
    millions = sum(parameter.numel() for parameter in members[0].parameters()) / 1e6
    ensemble = f", as an ensemble of {len(members)} folds" if len(members) > 1 else ""
    training = "; ".join(
        f"{result.steps:,} steps in {result.minutes:.1f} minutes on {result.device}"
        for result in results
    )
    if len(results) < len(members):
        training = "Stopped before its end"
    return f"{recipe.network}, {millions:.1f} million parameters{ensemble}. {training}"


def render_card(
    bundle: Bundle, plan: TrainingPlan, stages: dict[str, str], scores: list[Score]
) -> str:
    """Return the card as Markdown. `stages` holds a row of its table for each stage."""
    data, recipe = plan.data, plan.recipe
    rows = {
        **stages,
        **({"Fine-tuned from": f"`{plan.started_from}`"} if plan.started_from else {}),
        "Data": f"{data.patients} patients, those left out included. Cases: "
        + ", ".join(f"{count} {kind}" for kind, count in data.kinds.items()),
        "Seen in them": f"Pixels of {_format_range(data.pixel_spacing_mm)} mm, steps of "
        f"{_format_range(data.slice_step_mm)} mm, tumours of {_format_range(data.tumour_cc)} cc",
    }
    lines = [*render_card_header(bundle, rows), "", "## Patients left out of training", ""]
    if average_by_patient(scores, "dice"):
        for structure, group in group_by_structure(scores).items():
            lines += _render_summary(structure, group)
        lines += _render_table(scores)
    else:
        lines.append("No tumour was scored, so the model is untested.")
    if recipe.data.attribution:
        lines += ["", "## Data and licence", "", recipe.data.attribution.strip()]
    return "\n".join(lines) + "\n"


def _render_summary(structure: str, scores: list[Score]) -> list[str]:
    dices = list(average_by_patient(scores, "dice").values())
    if not dices:
        return [f"No {structure} was scored, so that structure is untested.", ""]
    lesion_count = sum(score.lesions for score in scores)
    missed_count = sum(score.missed_lesions for score in scores)
    false_count = sum(score.false_lesions for score in scores)
    poor_count = sum(dice < _POOR_DICE_THRESHOLD for dice in dices)
    return [
        f"Mean Dice{f' of {structure}' if structure else ''} is {summarise_sample(dices)} over "
        f"{len(dices)} patients, false lesions counted.",
        f"It failed on {poor_count} of them, with a Dice under {_POOR_DICE_THRESHOLD}. "
        f"Of {lesion_count} lesions",
        f"of {MIN_COUNTED_LESION_CC:g} cc or more it missed {missed_count}, and it drew "
        f"{false_count} false ones of",
        f"that size in {len(scores)} scans. Each fold is scored alone.",
        "",
    ]


def _render_table(scores: list[Score]) -> list[str]:
    return [
        "| Row of `scores.csv` | Tumour, cc | Dice | Missed | False |",
        "|---|---|---|---|---|",
        *(
            f"| {row}{f' ({score.structure})' if score.structure else ''} "
            f"| {score.tumour_cc:.1f} "
            f"| {'' if score.dice is None else f'{score.dice:.2f}'} "
            f"| {score.missed_lesions} | {score.false_lesions} |"
            for row, score in enumerate(scores, start=1)
        ),
    ]


def _format_range(bounds: tuple[float, float]) -> str:
    return "{:.3g} to {:.4g}".format(*(round(end, 1) for end in bounds))
