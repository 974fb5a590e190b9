"""The whole service in one process: gateway, DICOM node, sweeper and, with no broker, a worker."""

import signal
from collections.abc import Callable
from contextlib import ExitStack

from oncontour_core.concurrency import run_periodically
from oncontour_core.jobs import retention, retention_clock, site_record
from oncontour_core.jobs.data_directory import lock_data_directory
from oncontour_core.jobs.leases import LeaseMonitor
from oncontour_core.jobs.store import Store
from oncontour_core.logs import get_logger
from oncontour_service.application.service import Service
from oncontour_service.feedback.model_changes import record_route_models
from oncontour_service.feedback.pending_approvals import PendingApprovals
from oncontour_service.gateway.server import create_http_server, open_listening_socket
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.node.delivery import run_delivery_threads
from oncontour_service.node.scp import run_storage_scp
from oncontour_service.settings import ServiceSettings
from oncontour_worker.tasks.queues import open_queue

_log = get_logger(__name__)

_FINALISE_INTERVAL_SECONDS = 0.05
_REQUEUE_INTERVAL_SECONDS = 1
_CLOCK_INTERVAL_SECONDS = 1
_SCORE_INTERVAL_SECONDS = 2
_ERASE_INTERVAL_SECONDS = 60
_ORPHAN_INTERVAL_SECONDS = 3600


def run_service(settings: ServiceSettings) -> None:
    """Run the service until SIGINT or SIGTERM. Raises `ConfigurationError` if it cannot start."""
    models = settings.list_configured_models()
    with ExitStack() as stack:
        # The lock comes first: opening migrates the database, which a running release may be using.
        stack.enter_context(lock_data_directory(settings))
        store = stack.enter_context(Store.open(settings))
        site_record.write_record(settings, settings.models_dir)
        retention_clock.read_clock(store)
        retention.finish_deletions(store)
        retention.erase_temporary_files(store)
        record_route_models(store, settings)
        listener = stack.enter_context(open_listening_socket(settings.http))
        enqueue_job = stack.enter_context(open_queue(store, settings, models))
        assembler = SeriesAssembler(store, settings, enqueue_job)
        server = create_http_server(Service(settings, store, assembler))
        dicom_port = stack.enter_context(run_storage_scp(settings, assembler))
        stack.enter_context(run_delivery_threads(store, settings))
        leases = LeaseMonitor(store, timeout_seconds=settings.worker.lease_seconds)
        for name, task, interval_seconds in (
            ("sealing", assembler.finalise_idle_series, _FINALISE_INTERVAL_SECONDS),
            (
                "sweeping",
                lambda: _requeue_stale_jobs(leases, enqueue_job),
                _REQUEUE_INTERVAL_SECONDS,
            ),
            (
                "scoring",
                PendingApprovals(store, settings.feedback).score_ready_approvals,
                _SCORE_INTERVAL_SECONDS,
            ),
            ("clock", lambda: retention_clock.read_clock(store), _CLOCK_INTERVAL_SECONDS),
            ("deleting", lambda: retention.finish_deletions(store), _ERASE_INTERVAL_SECONDS),
            ("erasing", lambda: retention.erase_expired_data(store), _ERASE_INTERVAL_SECONDS),
            ("orphans", lambda: retention.erase_orphaned_scans(store), _ORPHAN_INTERVAL_SECONDS),
        ):
            stack.enter_context(run_periodically(name, task, interval_seconds=interval_seconds))
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn re-raises it at exit
            signal.signal(signal_number, server.handle_exit)
        _log.info(
            "listening",
            url=settings.http.format_url(listener.getsockname()[1]),
            dicom_port=dicom_port,
            ae_titles=list(settings.routes_by_title),
            data_dir=str(settings.data_dir),
        )
        server.run([listener])


def _requeue_stale_jobs(leases: LeaseMonitor, enqueue_job: Callable[[str], None]) -> None:
    for job_id in leases.requeue_stale_jobs():
        enqueue_job(job_id)
