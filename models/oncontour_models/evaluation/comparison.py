"""The papers' tables for several models, in Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from oncontour_core.errors import UnusableInput
from oncontour_models.evaluation import statistics
from oncontour_models.evaluation.scores import (
    METRIC_TITLES,
    Score,
    average_by_patient,
    group_by_structure,
)

ScoresByModel = Mapping[str, Sequence[Score]]

_SUMMARY_METRICS = ("dice", "hd95_mean_mm", "assd_mm", "false_lesions", "seconds")
_TESTED_METRICS = ("dice", "hd95_mean_mm", "assd_mm")
_MIN_PATIENTS = 4


def render_comparison(models: ScoresByModel) -> str:
    """Return the Markdown tables for each structure. The first model is the tests' control.

    Raises `UnusableInput` unless all models were scored on the same cases and structures.
    """
    first, *others = (
        {(score.case, score.structure) for score in scores} for scores in models.values()
    )
    if not first or any(cases != first for cases in others):
        raise UnusableInput(
            "The models were not scored on the same cases. Give --data, or train them with the "
            "same data, seed and folds.",
            code="different_cases",
        )
    groups = {name: group_by_structure(scores) for name, scores in models.items()}
    tables: list[Iterable[str]] = []
    for structure in next(iter(groups.values())):
        selected = {name: by_structure[structure] for name, by_structure in groups.items()}
        if structure:
            tables.append([f"## {structure}"])
        tables += [_render_means(selected), *_render_folds(selected)]
        if len(selected) > 1:
            tables += [_render_tests(selected, metric) for metric in _TESTED_METRICS]
    return "\n\n".join("\n".join(table) for table in tables) + "\n"


def _render_means(models: ScoresByModel) -> Iterator[str]:
    yield "Mean ± standard deviation over patients. Distances leave out scans with nothing drawn.\n"
    yield from _format_header(
        "Model", *(METRIC_TITLES[metric] for metric in _SUMMARY_METRICS), "Lesions missed"
    )
    for name, scores in models.items():
        missed_count, lesion_count = (
            sum(getattr(score, key) for score in scores) for key in ("missed_lesions", "lesions")
        )
        yield _format_row(
            name,
            *(_format_mean(scores, metric) for metric in _SUMMARY_METRICS),
            f"{missed_count} of {lesion_count}",
        )


def _render_folds(models: ScoresByModel) -> Iterator[list[str]]:
    folds = sorted({score.fold for scores in models.values() for score in scores})
    for metric in ("dice", "assd_mm") if len(folds) > 1 else ():
        rows = (
            _format_row(
                name,
                *(
                    _format_mean([score for score in scores if score.fold == fold], metric)
                    for fold in folds
                ),
            )
            for name, scores in models.items()
        )
        yield [*_format_header(METRIC_TITLES[metric], *(f"Fold {fold}" for fold in folds)), *rows]


def _render_tests(models: ScoresByModel, metric: str) -> Iterator[str]:
    values = [average_by_patient(scores, metric) for scores in models.values()]
    patients = sorted(set.intersection(*map(set, values)))
    groups = [[by_patient[patient] for patient in patients] for by_patient in values]
    if len(patients) < _MIN_PATIENTS or not all(map(np.ptp, groups)):
        yield f"{METRIC_TITLES[metric]}: too few patients or too little spread for tests."
        return
    (first, *names), (control, *others) = models, groups
    yield (
        f"{METRIC_TITLES[metric]}, on the {len(patients)} patients for whom every model has it: "
        f"one-way ANOVA p = {statistics.compute_anova_p(groups):.3f}. "
        f"The p-values below are against {first}.\n"
    )
    yield from _format_header(
        "Model",
        "Normality (Kolmogorov-Smirnov)",
        "Dunnett",
        "Dunnett's T3",
        "Paired Wilcoxon, unadjusted",
    )
    yield _format_row(first, f"{statistics.compute_normality_p(control):.3f}", "", "", "")
    for name, other, dunnett in zip(
        names, others, statistics.compute_dunnett_p(control, others), strict=True
    ):
        t3 = statistics.compute_dunnett_t3_p(control, other, group_count=len(groups))
        p_values = (
            statistics.compute_normality_p(other),
            dunnett,
            t3,
            statistics.compute_wilcoxon_p(control, other),
        )
        yield _format_row(name, *(f"{p:.3f}" for p in p_values))


def _format_mean(scores: Sequence[Score], metric: str) -> str:
    if not (values := list(average_by_patient(scores, metric).values())):
        return ""
    summary, digits = statistics.summarise_sample(values), 3 if metric == "dice" else 2
    return f"{summary.mean:.{digits}f} ± {summary.standard_deviation:.{digits}f}"


def _format_header(*titles: str) -> list[str]:
    return [_format_row(*titles), "|---" * len(titles) + "|"]


def _format_row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"
