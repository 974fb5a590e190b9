"""`oncontour evaluate` and `oncontour compare`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from oncontour.commands import console, options
from oncontour_core.errors import UnusableInput

if TYPE_CHECKING:
    from oncontour_models.evaluation.case_evaluation import HintType
    from oncontour_models.evaluation.corrections import CorrectionOptions
    from oncontour_models.evaluation.scores import Score


def evaluate(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    data: Annotated[Path, typer.Option(help=options.DATA_HELP)],
    output_directory: Annotated[
        Path, typer.Option("--out", help="A new directory for scores.csv and report.html.")
    ],
    roi: options.RoiOption = None,
    ignore: options.IgnoreOption = None,
    series: options.SeriesOption = None,
    hinted: Annotated[bool, typer.Option("--hinted", help="Point at each tumour.")] = False,
    boxed: Annotated[bool, typer.Option("--boxed", help="Draw a box around it instead.")] = False,
    corrections: Annotated[
        int, typer.Option(min=0, max=20, help="Also score after each of this many corrections.")
    ] = 0,
    prompt: Annotated[
        Literal["point", "slice"], typer.Option(help="What each simulated correction is.")
    ] = "point",
    config: options.ConfigOption = None,
) -> None:
    """Score a model on labelled scans."""
    from oncontour_models.evaluation.corrections import CorrectionOptions
    from oncontour_models.evaluation.exclusions import read_exclusions

    hint_type: HintType | None = "box" if boxed else "point" if hinted else None
    correction_options = CorrectionOptions(corrections, prompt) if corrections else None
    with console.exit_on_error():
        scores = _evaluate_model(
            model,
            data,
            output_directory,
            roi,
            ignore,
            series,
            config,
            hint_type=hint_type,
            corrections=correction_options,
        )
    console.print_scores(scores, exclusions=read_exclusions(output_directory))
    console.print_line(f"Report: {output_directory / 'report.html'}")


def compare(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Training runs or evaluations; with --data, models. The first is the control."
        ),
    ],
    data: Annotated[Path | None, typer.Option(help=options.DATA_HELP)] = None,
    roi: options.RoiOption = None,
    ignore: options.IgnoreOption = None,
    series: options.SeriesOption = None,
    config: options.ConfigOption = None,
) -> None:
    """Print the papers' tables and tests for several models, in Markdown."""
    from oncontour_models.evaluation.comparison import render_comparison
    from oncontour_models.evaluation.exclusions import read_exclusions

    exclusions: list[tuple[str, str]] = []

    def load_scores(model: str) -> list["Score"]:
        if data is None:
            path = Path(model)
            exclusions.extend(read_exclusions(path.parent if path.is_file() else path))
            return _read_saved_scores(path)
        with tempfile.TemporaryDirectory() as directory:
            output_directory = Path(directory, "out")
            result = _evaluate_model(model, data, output_directory, roi, ignore, series, config)
            exclusions.extend(read_exclusions(output_directory))
            return result

    with console.exit_on_error():
        short_names = [Path(model).name.removesuffix(".run") for model in models]
        names = short_names if len(set(short_names)) == len(short_names) else models
        for line in render_comparison(
            dict(zip(names, map(load_scores, models), strict=True))
        ).splitlines():
            console.print_line(line)
    if exclusions:
        console.print_line("")
        console.print_exclusions(list(dict.fromkeys(exclusions)))


def _evaluate_model(
    model: str,
    data: Path,
    output_directory: Path,
    roi: list[str] | None,
    ignore: list[str] | None,
    series: str | None,
    config: Path | None,
    *,
    hint_type: "HintType | None" = None,
    corrections: "CorrectionOptions | None" = None,
) -> list["Score"]:
    from oncontour.settings import load_settings
    from oncontour_models.datasets.selection import CaseSelection
    from oncontour_models.evaluation import report
    from oncontour_models.inference.segmenter import Segmenter

    def print_score(score: "Score") -> None:
        dice = "no tumour" if score.dice is None else f"Dice {score.dice:.3f}"
        name = f"{score.case}, {score.structure}" if score.structure else score.case
        console.print_status(f"{name}: {dice}, {score.false_lesions} false")

    settings = load_settings(config)
    segmenter = Segmenter.load(settings.catalogue.resolve_bundle(model), settings.runtime)
    selection = CaseSelection.from_task(
        data, segmenter.task, rois=roi or (), ignored=ignore or (), series=series
    )
    return report.evaluate_model(
        segmenter,
        selection,
        output_directory,
        hint_type=hint_type,
        corrections=corrections,
        on_score=print_score,
    )


def _read_saved_scores(path: Path) -> list["Score"]:
    from oncontour_models.evaluation.scores import SCORES_FILE, read_scores

    for file in (path, path / SCORES_FILE, Path(f"{path}.run", SCORES_FILE)):
        if file.is_file():
            return read_scores(file)
    raise UnusableInput(
        f"{path} holds no {SCORES_FILE}. Give a finished run, an evaluation, or --data.",
        code="scores_not_found",
    )
