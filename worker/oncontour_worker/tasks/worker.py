"""Running a job, from a thread of the gateway or from a Celery worker."""

import errno
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from sqlalchemy.exc import OperationalError

from oncontour_core.concurrency import run_periodically
from oncontour_core.errors import UnusableInput, UnusableModel
from oncontour_core.jobs import transitions, workers
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store, generate_id
from oncontour_core.logs import get_logger
from oncontour_core.report import Report, Status
from oncontour_worker.pipeline.error_rtstruct import encode_job_error_rtstruct
from oncontour_worker.settings import WorkerSettings
from oncontour_worker.tasks.messages import InferenceRequest, InferenceResponse
from oncontour_worker.tasks.supervisor import InferenceCrashError, Supervisor

_log = get_logger(__name__)

_HEARTBEATS_PER_LEASE = 4
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


class Worker:
    """Runs one job at a time in a supervised inference process, and renews its lease."""

    def __init__(self, store: Store, settings: WorkerSettings, preloaded_models: list[str]) -> None:
        self._store = store
        self._settings = settings
        self._supervisor = Supervisor(settings, preloaded_models)
        self._model_error: UnusableModel | None = None
        self._id = generate_id()
        self._job: JobRow | None = None
        self._stopping = threading.Event()

    @contextmanager
    def start_supervision(self) -> Iterator[None]:
        """Keep the inference process and the heartbeats running within the context.

        Raises `UnusableModel` on entry, or on exit if a model could no longer be loaded.
        """
        lease_seconds = self._settings.worker.lease_seconds
        try:
            self._supervisor.ensure_running()
            self._send_heartbeat()
            interval_seconds = lease_seconds / _HEARTBEATS_PER_LEASE
            # Two threads, so that a database that is down or hangs does not fail a liveness probe.
            with (
                run_periodically("lease", self._send_heartbeat, interval_seconds=interval_seconds),
                run_periodically(
                    "liveness", self._touch_heartbeat_file, interval_seconds=interval_seconds
                ),
            ):
                yield
        finally:
            self._supervisor.stop()
        with suppress(OperationalError):  # the heartbeat expires anyway
            workers.record_heartbeat(
                self._store, self._id, self._settings.runtime.device, ttl_seconds=0
            )
        if self._model_error:
            raise self._model_error

    def cancel_retries(self, **_: object) -> None:
        """Stop retrying a result that cannot be stored, as the process is about to exit."""
        self._stopping.set()

    def run_job(self, job_id: str) -> None:
        """Claim and run the job. Never raises: an unfinished job is requeued after its lease."""
        try:
            self._supervisor.ensure_running()  # first, so that a model error costs no attempt
            lease_seconds = self._settings.worker.lease_seconds
            self._job = transitions.claim_job(self._store, job_id, lease_seconds=lease_seconds)
            if self._job:
                self._run_attempt(self._job)
        except UnusableModel as error:
            self._model_error = error
            os.kill(os.getpid(), signal.SIGTERM)
        except Exception:
            _log.exception("attempt_abandoned", job=job_id)
        finally:
            self._job = None

    def _run_attempt(self, job: JobRow) -> None:
        max_attempts = self._settings.worker.max_attempts
        try:
            response = self._compute_response(job)
        except InferenceCrashError as error:
            _log.warning("attempt_crashed", job=job.id, attempt=job.attempt, cause=str(error))
            if job.attempt < max_attempts:
                transitions.release_job(self._store, job)
                return
            response = _make_failure_response(error.code, str(error), max_attempts)
        report, rtstruct = response.report, response.rtstruct
        # After `max_attempts + 1`, encoding the error structure set must be what crashes.
        if rtstruct is None and job.route and job.attempt <= max_attempts + 1:
            rtstruct = encode_job_error_rtstruct(self._store, job, report)
        job = replace(job, model_name=response.model_name or job.model_name)
        if self._publish_with_retry(job, replace(response, rtstruct=rtstruct)):
            _log.info("job_ended", job=job.id, status=report.status, timing=report.timing)

    def _publish_with_retry(self, job: JobRow, response: InferenceResponse) -> bool:
        """Retry while the disk or the database is unavailable, so that this costs no attempt."""
        deadline = time.monotonic() + self._settings.worker.timeout_seconds
        while True:
            try:
                return transitions.publish_result(
                    self._store, job, response.report, response.rtstruct, response.series_summary
                )
            except (OSError, OperationalError) as error:
                # Any other error may be this job's own, and must not block the worker indefinitely.
                is_full = isinstance(error, OSError) and error.errno in _DISK_FULL_ERRNOS
                if not is_full and time.monotonic() > deadline:
                    raise
                _log.exception("result_waits_for_storage", job=job.id)
                if self._stopping.wait(self._settings.worker.lease_seconds / _HEARTBEATS_PER_LEASE):
                    raise

    def _compute_response(self, job: JobRow) -> InferenceResponse:
        if job.rejection_code:
            error = UnusableInput(job.rejection_reason, code=job.rejection_code)
            return InferenceResponse(Report.from_error(error), None)
        if job.attempt > (max_attempts := self._settings.worker.max_attempts):
            return _make_failure_response(
                "worker_stopped", "The worker stopped in the middle of the job.", max_attempts
            )
        if not self._store.get_scan_directory(job.id).is_dir():
            return _make_failure_response(
                "scan_not_visible",
                "The worker cannot see the scan. It must share data_dir.",
                job.attempt,
            )
        return self._supervisor.run_inference(InferenceRequest.from_job(self._store, job))

    def _send_heartbeat(self) -> None:
        lease_seconds = self._settings.worker.lease_seconds
        if job := self._job:
            transitions.renew_lease(self._store, job, lease_seconds=lease_seconds)
        workers.record_heartbeat(
            self._store, self._id, self._settings.runtime.device, ttl_seconds=lease_seconds
        )

    def _touch_heartbeat_file(self) -> None:
        if heartbeat_file := self._settings.worker.heartbeat_file:
            heartbeat_file.touch()


def _make_failure_response(code: str, cause: str, attempt_count: int) -> InferenceResponse:
    message = (
        f"{cause} The job was given up after attempt {attempt_count}. The fault is the service's: "
        "see its log, then send the scan again."
    )
    return InferenceResponse(Report(status=Status.FAILED, code=code, message=message), None)
