"""`oncontour backup` and `oncontour restore`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oncontour.commands import console, options
from oncontour_core.errors import UnusableInput

if TYPE_CHECKING:
    from oncontour_service.settings import ServiceSettings

_STOP_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


def backup(
    directory: Annotated[Path, typer.Argument(help="A new directory.")],
    data_dir: options.DataDirOption = None,
    config: options.ConfigOption = None,
) -> None:
    """Copy and verify the jobs, scans, results and installed models. The service may be running."""
    from oncontour_core.jobs import backups, site_record

    _exit_on_stop_signals()
    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        models_directory = _find_models_directory(settings)
        job_count = backups.create_backup(settings, directory, models_directory=models_directory)
    console.print_line(
        f"Jobs backed up: {job_count:,}, from {settings.data_dir} and "
        f"{site_record.get_database_kind(settings)}. Every file is verified. "
        f"{directory} holds patients' data, unencrypted."
    )


def restore(
    directory: Annotated[Path, typer.Argument(help="As `oncontour backup` made it.")],
    data_dir: options.DataDirOption = None,
    config: options.ConfigOption = None,
) -> None:
    """Verify a backup, and fill an empty, stopped service from it, on SQLite or PostgreSQL."""
    from oncontour_core.jobs import backups

    _exit_on_stop_signals()
    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        job_count = backups.restore_backup(
            directory, settings, models_directory=settings.models_dir
        )
    console.print_line(f"Jobs restored: {job_count:,}.")


def _find_models_directory(settings: "ServiceSettings") -> Path | None:
    """Return `models_dir`, or else the running service's. It must hold each configured model."""
    from oncontour_core.jobs import site_record

    if not settings.models_dir and (record := site_record.read_record(settings)):
        settings = settings.model_copy(update={"models_dir": record.models_directory})
    model_names = {settings.default_model, *(route.model for route in settings.routes)}
    if missing := sorted(model_names - settings.catalogue.list_model_directories().keys()):
        raise UnusableInput(
            f"The settings name the model {missing[0]}, which is not in "
            f"{settings.catalogue.models_directory}. Check models_dir.",
            code="model_not_found",
        )
    return settings.models_dir


def _exit_on_stop_signals() -> None:
    """Raise `SystemExit` on a stop signal that is not ignored, so that cleanup code runs."""

    def exit_once(signal_number: int, _frame: object) -> None:
        for stop_signal in _STOP_SIGNALS:
            signal.signal(stop_signal, signal.SIG_IGN)
        sys.exit(128 + signal_number)

    for stop_signal in _STOP_SIGNALS:
        if signal.getsignal(stop_signal) != signal.SIG_IGN:
            signal.signal(stop_signal, exit_once)
