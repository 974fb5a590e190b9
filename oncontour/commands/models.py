"""`oncontour models …`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from oncontour.commands import console, options
from oncontour_core.errors import UnusableInput

app = typer.Typer(help="List, install, remove and import models.", no_args_is_help=True)


@app.command("list")
def list_models(
    data_dir: options.DataDirOption = None, config: options.ConfigOption = None
) -> None:
    """List the shipped and the installed models."""
    from oncontour_models.bundles.bundle import open_bundle

    table = Table("Name", "Version", "Draws", "On", "SHA-256", "Licence", box=None, pad_edge=False)
    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        for name, directory in settings.catalogue.list_model_directories().items():
            bundle = open_bundle(directory)
            manifest, task = bundle.manifest, bundle.manifest.task
            cells = (
                name,
                manifest.version,
                ", ".join(task.structures),
                f"{task.site} {task.modality}",
            )
            table.add_row(
                *map(
                    console.escape_control_characters,
                    (*cells, bundle.sha256[:12], manifest.licence),
                )
            )
    console.stdout_console.print(table)


@app.command("show")
def show_model(
    model: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    data_dir: options.DataDirOption = None,
    config: options.ConfigOption = None,
) -> None:
    """Print a model's card."""
    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        for line in settings.catalogue.resolve_bundle(model).read_card().splitlines():
            console.print_line(line)


@app.command("add")
def add_model(
    bundle: Annotated[Path, typer.Argument(help="A bundle's directory.")],
    name: Annotated[str | None, typer.Option(help="Instead of the manifest's name.")] = None,
    data_dir: options.DataDirOption = None,
    config: options.ConfigOption = None,
) -> None:
    """Test a bundle on one patch, and install a copy. A running service offers it at once."""
    from oncontour_models.bundles.bundle import open_bundle
    from oncontour_models.inference.runtime import RuntimeSettings
    from oncontour_models.inference.segmenter import Segmenter

    with console.exit_on_error():
        catalogue = options.load_settings_with_options(config, data_dir=data_dir).catalogue
        source_bundle = open_bundle(bundle)
        Segmenter.load(source_bundle, RuntimeSettings()).warm_up()
        installed = catalogue.install_bundle(source_bundle, name)
    directory = installed.directory
    console.print_line(f"Installed as {directory.name} ({installed.sha256}) in {directory.parent}")


@app.command("remove")
def remove_model(
    name: str, data_dir: options.DataDirOption = None, config: options.ConfigOption = None
) -> None:
    """Delete an installed model that no setting names."""
    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        configured_names = {settings.default_model, *(route.model for route in settings.routes)}
        if name in configured_names and name not in settings.catalogue.list_shipped_models():
            raise UnusableInput(
                f"default_model or a route names {name}. Change that first.", code="model_in_use"
            )
        settings.catalogue.remove_bundle(name)
    console.print_line(f"Removed {name}")


@app.command("import")
def import_nnunet(
    directory: Annotated[Path, typer.Argument(help="Holds plans.json, dataset.json and fold_N.")],
    bundle_directory: Annotated[
        Path, typer.Option("--out", help="The bundle to write. Its name is the model's.")
    ],
    label: Annotated[list[str], typer.Option(metavar="LABEL=ROI", help="Such as 1=GTVp. Repeat.")],
    site: Annotated[str, typer.Option(help="Such as `lung` or `nasopharynx`.")],
    reference: Annotated[
        Path, typer.Option(help="A NIfTI scan, stored as the training scans were.")
    ],
    prediction: Annotated[Path, typer.Option(help="nnUNetv2_predict's result on that scan.")],
    training_scan: Annotated[
        list[Path] | None,
        typer.Option(help="A NIfTI file of the training set, to compare orientations. Repeat."),
    ] = None,
    dicom: Annotated[
        Path | None, typer.Option(help="The reference scan as DICOM, to prove the bundle on.")
    ] = None,
    fold: Annotated[
        list[str] | None, typer.Option(help="Only this fold. Repeat for several.")
    ] = None,
    checkpoint: Annotated[str, typer.Option()] = "checkpoint_final.pth",
    mirrors: Annotated[bool, typer.Option(help="Off matches --disable_tta.")] = True,
    modality: Annotated[
        str | None, typer.Option(help="CT or MR, if dataset.json does not say.")
    ] = None,
    licence: Annotated[str, typer.Option()] = "Unknown",
) -> None:
    """Turn a single-channel nnU-Net v2 model into a bundle, and prove it on one scan."""
    with console.exit_on_error():
        with console.require_extra("train"):
            from oncontour_models.training.nnunet.importing import ImportOptions, import_model
            from oncontour_models.training.nnunet.trained_model import read_trained_model

        trained = read_trained_model(directory, fold or [], checkpoint)
        import_options = ImportOptions(
            labels=label,
            site=site,
            modality=modality,
            licence=licence,
            mirrors=mirrors,
            training_scans=tuple(training_scan or ()),
            dicom=dicom,
        )
        dice_by_structure = import_model(
            trained, import_options, reference, prediction, bundle_directory
        )
    for structure, dice in dice_by_structure.items():
        console.print_line(f"{structure}: Dice {dice:.4f} against nnU-Net's own prediction")
    console.print_line(f"Bundle: {bundle_directory}")
