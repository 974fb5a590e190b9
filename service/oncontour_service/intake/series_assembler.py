"""Assembling instances into series. DICOM marks no end of a series, so an idle timeout does."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from oncontour_core.files import sync_directory
from oncontour_core.imaging.prompts import Prompts
from oncontour_core.jobs import audit, ignored_objects, incoming_series, prompts, transitions
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.incoming_series import IncomingSeries
from oncontour_core.jobs.records import JobRow, RejectionCode
from oncontour_core.jobs.store import Store, generate_id
from oncontour_core.logs import get_logger
from oncontour_service.intake.exports import are_parts_of_one_scan
from oncontour_service.intake.finalisation import (
    finalise_series,
    plan_submission,
)
from oncontour_service.intake.history import find_series_key
from oncontour_service.intake.instances import DESCRIPTION_MISMATCH_REASON, Instance, get_uid_hash
from oncontour_service.intake.pending_series import PendingSeries
from oncontour_service.intake.pending_series import Transfer as Transfer
from oncontour_service.intake.spool import Spool
from oncontour_service.intake.submission import JobSubmitter
from oncontour_service.settings import Route, ServiceSettings

_log = get_logger(__name__)

_FINALISE_RETRY_SECONDS = 2
_INCOMPLETE_TIMEOUT_FACTOR = 12
_RELEASE_INTERVAL_SECONDS = 0.5


class SeriesAssembler:
    """Tracks pending series and open transfers. A data directory must have only one."""

    def __init__(
        self, store: Store, settings: ServiceSettings, enqueue_job: Callable[[str], None]
    ) -> None:
        self.store = store
        self.settings = settings
        self.submitter = JobSubmitter(store, enqueue_job)
        self.lock = threading.Lock()
        """Held while a job is submitted, so that no two jobs supersede the same one."""
        self._pending: dict[tuple[str, str], list[PendingSeries]] = {}
        """By route and series UID, which several patients may share."""
        self._held_since: dict[str, float] = {}
        self._next_release_at = 0.0
        for incoming in incoming_series.load_incoming_series(store):
            if incoming.route not in settings.routes_by_title:
                _log.warning("series_waits_for_its_route", route=incoming.route, job=incoming.id)
            self._add_series(PendingSeries.from_incoming(store, incoming))

    @property
    def pending_series_count(self) -> int:
        """The number of series that have no job yet."""
        return len(self._list_pending())

    @property
    def incomplete_timeout_seconds(self) -> float:
        """The idle timeout of a series with evidence of missing slices."""
        dicom = self.settings.dicom
        seconds = min(
            _INCOMPLETE_TIMEOUT_FACTOR * dicom.series_timeout_seconds, dicom.resend_timeout_seconds
        )
        return max(seconds, dicom.series_timeout_seconds)

    def is_arriving(self, job: JobRow) -> bool:
        """Return whether more of `job`'s series, for the same patient and study, is arriving."""
        peers = self._get_peers(job.route or "", job.series_instance_uid or "")
        return any(peer.incoming.series_key == find_series_key(self.store, job) for peer in peers)

    def is_incomplete(self, incoming: IncomingSeries) -> bool:
        """Return whether `incoming` waits `incomplete_timeout_seconds` for missing slices."""
        peers = self._get_peers(incoming.route, incoming.series_instance_uid)
        return any(peer.is_incomplete for peer in peers if peer.incoming.id == incoming.id)

    def list_pending_series(self) -> list[tuple[IncomingSeries, int, bool]]:
        """Return each series with its image count, and whether it waits for a resend."""
        return [
            (
                series.incoming,
                len(series.sizes),
                series.interrupted_at is not None and not series.transfers,
            )
            for series in self._list_pending()
            if series.sizes
        ]

    def apply_hint(self, transfer: Transfer, key: prompts.PromptKey, hint: Prompts) -> None:
        """Store `hint`, and make each series with a job under `key` pending, without images."""
        with self.lock:
            with self.store.engine.begin() as connection:
                prompts.save_hint(connection, key, hint)
                audit.record_entry(connection, transfer.sender, "hinted", None, key.route)
            for job in prompts.list_jobs_by_prompt_key(self.store, key):
                series_key = find_series_key(self.store, job)
                if series_key and job.series_instance_uid and not self.is_arriving(job):
                    incoming = _make_incoming_series(transfer, job.series_instance_uid, series_key)
                    incoming_series.save_incoming_series(self.store, incoming)
                    self._add_series(PendingSeries.from_incoming(self.store, incoming))

    def store_instance(self, transfer: Transfer, instance: Instance, spool: Spool) -> None:
        """Move `spool` into its series or to the ignored objects, and sync it to disk.

        Raises `InputTooLargeError` if the series would exceed a limit.
        """
        name, limits = instance.file_name, self.settings.limits
        if instance.exclusion_reason:
            _commit_file(spool, ignored_objects.prepare_path(self.store, spool.path, name))
            self._audit_ignored_series(
                transfer, instance.series_instance_uid, instance.exclusion_reason
            )
            return
        with self.lock:
            series = self._join_series(transfer, instance)
            series.save_state()
            series.update_owner(instance.owner)
            series.count_file(
                name, spool.size, max_files=limits.files, max_bytes=limits.unpacked_bytes
            )
            directory = create_directory(series.directory)
        _commit_file(spool, directory / name)
        transfer.file_names[series].add(name)
        series.unmark_missing(get_uid_hash(name))

    def record_rejection(self, transfer: Transfer, instance: Instance | None) -> None:
        """Mark `transfer` as faulty, and a rejected slice, if identified, as missing."""
        transfer.has_errors = True
        if instance and not instance.exclusion_reason:
            with self.lock:
                self._join_series(transfer, instance).mark_missing(get_uid_hash(instance.file_name))

    def end_transfer(self, transfer: Transfer, *, transfer_ok: bool) -> None:
        """Start the idle timeout of the series in `transfer`. Later calls do nothing."""
        with self.lock:
            if transfer.has_ended:
                return
            transfer.has_ended, now = True, time.monotonic()
            for series, names in transfer.file_names.items():
                series.transfers.discard(transfer)
                series.idle_since = now
                if not transfer_ok or transfer.has_errors:
                    series.interrupted_at = now
                    continue
                if not series.transfers:
                    with suppress(OSError):  # the pipeline refuses two versions of an image
                        series.remove_replaced_images(names)
                if not series.missing_uid_hashes and transfer.started_at >= (
                    series.interrupted_at or 0
                ):
                    series.interrupted_at = None
            for series in transfer.file_names:
                series.save_state()

    def finalise_idle_series(self) -> None:
        """Turn each series that has waited long enough into a job, and release held results."""
        for series in self._list_pending():
            route = self.settings.routes_by_title.get(series.incoming.route)
            if route is None or not self._has_timed_out(series):
                continue
            try:
                series.read_images()  # before the lock is taken, so that no transfer waits for it
                self._finalise_if_complete(series, route)
            except Exception:
                _log.exception("sealing_failed", job=series.incoming.id)
                series.idle_since = time.monotonic() + _FINALISE_RETRY_SECONDS
        if time.monotonic() >= self._next_release_at:
            self._next_release_at = time.monotonic() + _RELEASE_INTERVAL_SECONDS
            self._release_held_results()

    def _release_held_results(self) -> None:
        """Deliver each result with cut-off lungs once no more of its series has come in time."""
        now = time.monotonic()
        jobs = transitions.list_held_jobs(self.store)
        self._held_since = {job.id: self._held_since.get(job.id, now) for job in jobs}
        for job in jobs:
            is_due = now - self._held_since[job.id] >= self.incomplete_timeout_seconds
            if is_due and not self.is_arriving(job):
                transitions.release_deliveries(self.store, job)

    def _finalise_if_complete(self, series: PendingSeries, route: Route) -> None:
        with self.lock:
            if not self._has_timed_out(series):
                return
            incoming, images = series.incoming, series.read_images()
            peers = self._get_peers(incoming.route, incoming.series_instance_uid)
            for peer in peers:
                if peer is not series and are_parts_of_one_scan(images, peer.read_images()):
                    series.is_split = peer.is_split = True
            plan = plan_submission(self.store, incoming, images)
            series.is_incomplete = plan.is_incomplete and not series.is_split
            if not self._has_timed_out(series):
                return
            code: RejectionCode | None = None
            if series.is_split:
                code = "patient_mismatch"
            elif series.interrupted_at is not None:
                code = "transfer_interrupted"
            job_id = finalise_series(self.submitter, incoming, route, plan, rejection_code=code)
            peers.remove(series)
            if not peers:
                del self._pending[incoming.route, incoming.series_instance_uid]
        _log.info("series_received", job=job_id, route=incoming.route, images=len(images))

    def _add_series(self, series: PendingSeries) -> PendingSeries:
        key = (series.incoming.route, series.incoming.series_instance_uid)
        self._pending.setdefault(key, []).append(series)
        return series

    def _get_peers(self, route: str, series_instance_uid: str) -> list[PendingSeries]:
        return self._pending.get((route, series_instance_uid), [])

    def _list_pending(self) -> list[PendingSeries]:
        return [series for peers in list(self._pending.values()) for series in peers]

    def _join_series(self, transfer: Transfer, instance: Instance) -> PendingSeries:
        series_key = instance.owner.compute_key(instance.series_instance_uid)
        peers = self._get_peers(transfer.route.called_ae_title, instance.series_instance_uid)
        matches = [peer for peer in peers if peer.incoming.series_key == series_key]
        if matches := matches or [peer for peer in peers if peer.accepts_instance(instance)]:
            series = matches[0]
        else:
            incoming = _make_incoming_series(transfer, instance.series_instance_uid, series_key)
            series = self._add_series(PendingSeries(self.store, incoming, instance.owner))
        transfer.file_names.setdefault(series, set())
        series.transfers.add(transfer)
        return series

    def _has_timed_out(self, series: PendingSeries) -> bool:
        timeout_seconds = self.settings.dicom.series_timeout_seconds
        if series.interrupted_at is not None:
            timeout_seconds = self.settings.dicom.resend_timeout_seconds
        elif series.is_incomplete:
            timeout_seconds = self.incomplete_timeout_seconds
        return not series.transfers and time.monotonic() - series.idle_since >= timeout_seconds

    def _audit_ignored_series(
        self, transfer: Transfer, series_instance_uid: str, reason: str
    ) -> None:
        if (series_instance_uid, reason) not in transfer.ignored_series:
            with self.store.engine.begin() as connection:
                detail = f"{series_instance_uid}: {reason}"
                is_mismatch = reason == DESCRIPTION_MISMATCH_REASON
                code = "description_mismatch" if is_mismatch else "not_a_slice"
                audit.record_entry(
                    connection, transfer.sender, "set_aside", None, detail, code=code
                )
            transfer.ignored_series.add((series_instance_uid, reason))


def _make_incoming_series(
    transfer: Transfer, series_instance_uid: str, series_key: str
) -> IncomingSeries:
    route = transfer.route.called_ae_title
    return IncomingSeries(
        generate_id(),
        route,
        series_instance_uid,
        transfer.source,
        transfer.sender,
        transfer_ok=True,
        series_key=series_key,
    )


def _commit_file(spool: Spool, path: Path) -> None:
    spool.sync()
    sync_directory(spool.path.replace(path).parent)
