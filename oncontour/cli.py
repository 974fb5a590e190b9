"""The command line. Each command imports what it needs when it runs."""

from typing import Annotated

import typer

from oncontour.commands import (
    backup,
    commission,
    demo,
    evaluate,
    models,
    secrets,
    segment,
    serve,
    train,
)
from oncontour.commands.repeated_options import SingleValueCommand
from oncontour_core.version import VERSION

app = typer.Typer(
    help="Draws the gross tumour volume on a planning scan. A clinician must review every contour.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

for command in (
    segment.segment,
    serve.serve,
    serve.worker,
    train.train,
    train.export,
    evaluate.evaluate,
    evaluate.compare,
    commission.commission,
    backup.backup,
    backup.restore,
    demo.demo,
    secrets.secrets,
):
    app.command()(command)
app.add_typer(models.app, name="models")
for group in (app, *(subgroup.typer_instance for subgroup in app.registered_groups)):
    for command_info in group.registered_commands if group else ():
        command_info.cls = SingleValueCommand


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(VERSION)
        raise typer.Exit


@app.callback()
def _add_global_options(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
