"""`oncontour train` and `oncontour export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from oncontour.commands import console, options
from oncontour_core.errors import UnusableInput
from oncontour_core.files import check_directory_unused

if TYPE_CHECKING:
    from oncontour_models.training.run_directory import RunDirectory


def train(
    recipe_name: Annotated[
        str,
        typer.Argument(metavar="RECIPE", help="A TOML file, or a name such as `lung-ct-compact`."),
    ],
    data: Annotated[Path, typer.Option(help=options.DATA_HELP)],
    bundle_directory: Annotated[
        Path | None, typer.Option("--out", help="The bundle to write. OUT.run holds the rest.")
    ] = None,
    roi: options.RoiOption = None,
    series: options.SeriesOption = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only list what would be used.")
    ] = False,
    time_budget_minutes: Annotated[
        float | None, typer.Option("--minutes", min=0.01, help="Fit each fold into this time.")
    ] = None,
    fold_count: Annotated[
        int | None, typer.Option("--folds", min=2, help="Cross-validate, and export an ensemble.")
    ] = None,
    fold: Annotated[
        int | None, typer.Option(min=0, help="Train only this fold, and export nothing.")
    ] = None,
    stage: Annotated[
        Literal["detector", "refiner"] | None,
        typer.Option(help="Train only this stage, and export nothing."),
    ] = None,
    initial_model: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change the recipe.")
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(help="Keep the prepared cases here for other runs.")
    ] = None,
    config: options.ConfigOption = None,
) -> None:
    """Train a model. After an interruption, the same command resumes."""
    with console.exit_on_error():
        with console.require_extra("train"):
            from oncontour.settings import load_settings
            from oncontour_models.datasets.discovery import discover_cases, require_cases
            from oncontour_models.training import run
            from oncontour_models.training.distributed import join_process_group
            from oncontour_models.training.recipe import load_recipe
            from oncontour_models.training.run_directory import RunDirectory

        recipe = load_recipe(recipe_name, overrides or ())
        if bundle_directory and not dry_run:
            check_directory_unused(bundle_directory)
        elif not dry_run:
            raise UnusableInput("Give --out, or --dry-run.", code="missing_option")
        initial_bundle = (
            load_settings(config).catalogue.resolve_bundle(initial_model) if initial_model else None
        )
        selection = recipe.make_case_selection(data, rois=tuple(roi or ()), series=series)
        with join_process_group() as distributed:
            console.set_quiet(not distributed.is_main_process)
            inventory = discover_cases(selection)
            if dry_run:
                console.print_patients(inventory)
            console.print_totals(inventory)
            require_cases(inventory, selection)
            if bundle_directory is None or dry_run:
                return
            training_options = run.TrainingOptions(
                time_budget_minutes=time_budget_minutes,
                fold_count=fold_count,
                only_fold=fold,
                only_stage=stage,
                initial_bundle=initial_bundle,
                cache_directory=cache,
            )
            run_directory = RunDirectory.from_path(bundle_directory)
            exclusion_count = len(inventory.excluded)
            progress_printer = console.ProgressPrinter(
                fold_count=fold_count if fold is None else None
            )
            run.train_model(
                recipe, inventory, run_directory, training_options, distributed, progress_printer
            )
            for name, reason in inventory.excluded[exclusion_count:]:
                console.print_line(f"Left out: {name}: {reason}")
        console.print_line(f"Split, scores and curves: {run_directory.path}")
        if distributed.is_main_process and fold is None and stage is None:
            _export_bundle(run_directory, bundle_directory, None)


def export(
    run: Annotated[Path, typer.Argument(help="A training run's directory, finished or not.")],
    bundle_directory: Annotated[Path, typer.Option("--out", help="The bundle to write.")],
    fold: Annotated[
        list[int] | None, typer.Option(min=0, help="Only this fold. Repeat for several.")
    ] = None,
) -> None:
    """Make a bundle from a training run."""
    with console.exit_on_error():
        with console.require_extra("train"):
            from oncontour_models.training.run_directory import RunDirectory
        _export_bundle(RunDirectory.from_path(run), bundle_directory, fold)


def _export_bundle(run: "RunDirectory", bundle_directory: Path, folds: list[int] | None) -> None:
    from oncontour_models.evaluation.scores import SCORES_FILE, read_scores
    from oncontour_models.training.export import export_run

    bundle = export_run(run, bundle_directory, folds)
    if (run.path / SCORES_FILE).exists():
        console.print_scores(read_scores(run.path / SCORES_FILE), is_validation=True)
    console.print_line(f"Bundle: {bundle.directory}")
