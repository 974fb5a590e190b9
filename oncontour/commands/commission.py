"""`oncontour commission`."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from oncontour.commands import console, options


def commission(
    output_directory: Annotated[Path, typer.Option("--out", help="The records' directory.")] = Path(
        "commissioning"
    ),
    model: Annotated[str | None, typer.Option(help="An installed model's name.")] = None,
    route: Annotated[
        str | None,
        typer.Option(help="A route of the running service. Its destinations get the results."),
    ] = None,
    cases: Annotated[Path | None, typer.Option(help="The clinic's own labelled scans.")] = None,
    roi: options.RoiOption = None,
    ignore: options.IgnoreOption = None,
    series: options.SeriesOption = None,
    min_dice: Annotated[float, typer.Option(min=0, max=1, help="For each case.")] = 0.7,
    min_mean_dice: Annotated[
        float | None, typer.Option(min=0, max=1, help="For the mean over patients.")
    ] = None,
    max_hd95_mm: Annotated[float | None, typer.Option(min=0, help="For each case.")] = None,
    max_false_lesions: Annotated[int, typer.Option(min=0, help="For each case.")] = 0,
    accept: Annotated[
        bool, typer.Option("--accept", help="Compare later runs with this one, if it passes.")
    ] = False,
    description: Annotated[str, typer.Option(help="Of the phantoms' series.")] = "Thorax phantom",
    calling_ae_title: Annotated[str, typer.Option(help="With --route.")] = "COMMISSION",
    host: Annotated[str | None, typer.Option(help="With --route: the service's name.")] = None,
    ca: Annotated[Path | None, typer.Option(help="With --route: its certificate's CA.")] = None,
    config: options.ConfigOption = None,
) -> None:
    """Send phantoms through the whole path, write a record, and compare it with the saved one."""
    from oncontour.commissioning import record, run
    from oncontour.commissioning.record import Tolerances
    from oncontour.settings import load_settings

    commissioning_options = run.CommissioningOptions(
        model=model,
        route=route,
        cases_directory=cases,
        rois=tuple(roi or ()),
        description=description,
        calling_ae_title=calling_ae_title,
        host=host,
        ca=ca,
        ignored=tuple(ignore or ()),
        series=series,
        tolerances=Tolerances(
            min_dice=min_dice,
            min_mean_dice=min_mean_dice,
            max_hd95_mm=max_hd95_mm,
            max_false_lesions=max_false_lesions,
        ),
    )
    run_directory = output_directory / f"{datetime.now().astimezone():%Y%m%d-%H%M%S}"
    with console.exit_on_error():
        accepted_record = record.read_accepted_record(output_directory)
        current_record = run.run_commissioning(
            load_settings(config), commissioning_options, run_directory, console.print_line
        )
        console.print_exclusions(current_record.exclusions)
        exit_code = record.save_record(
            current_record, accepted_record, run_directory, console.print_line, accept=accept
        )
    raise typer.Exit(exit_code)
