"""`oncontour serve` and `oncontour worker`."""

from typing import Annotated

import typer

from oncontour.commands import console, options
from oncontour_core.errors import ConfigurationError


def serve(
    data_dir: options.DataDirOption = None,
    http_port: Annotated[
        int | None, typer.Option(help="8000 unless set; 0 takes a free one.")
    ] = None,
    dicom_port: Annotated[
        int | None, typer.Option(help="11112 unless set; 0 takes a free one.")
    ] = None,
    config: options.ConfigOption = None,
) -> None:
    """Run the HTTP gateway, the DICOM node and, unless a broker is set, a worker."""
    from oncontour_core.logs import configure_logs
    from oncontour_service import serving

    with console.exit_on_error():
        settings = options.load_settings_with_options(
            config, data_dir=data_dir, http_port=http_port, dicom_port=dicom_port
        )
        configure_logs()
        serving.run_service(settings)


def worker(data_dir: options.DataDirOption = None, config: options.ConfigOption = None) -> None:
    """Run one worker for a gateway that has database_url and broker_url set."""
    from oncontour_core.jobs.store import Store
    from oncontour_core.logs import configure_logs
    from oncontour_worker.tasks.celery_queue import run_celery_worker
    from oncontour_worker.tasks.worker import Worker

    with console.exit_on_error():
        settings = options.load_settings_with_options(config, data_dir=data_dir)
        if settings.broker_url is None:
            raise ConfigurationError(
                "broker_url and database_url must be set. "
                "One machine needs only `oncontour serve`.",
                code="broker_not_configured",
            )
        configure_logs()
        models = settings.list_configured_models()
        run_celery_worker(
            settings.broker_url.get_secret_value(), Worker(Store.open(settings), settings, models)
        )
