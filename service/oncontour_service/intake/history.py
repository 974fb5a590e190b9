"""A route's earlier jobs on one patient's series."""

from collections.abc import Sequence
from dataclasses import dataclass

from oncontour_core.jobs import queries
from oncontour_core.jobs.incoming_series import IncomingSeries
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.series_summary import read_series_summary
from oncontour_core.jobs.store import Store
from oncontour_service.intake.exports import StoredImage, read_image
from oncontour_service.intake.instances import list_image_paths


@dataclass(frozen=True)
class SeriesHistory:
    """The jobs that a new job on a series relates to. Each is None if the series has had none."""

    newest: JobRow | None
    current: JobRow | None
    """The newest that is not superseded, with which received images are compared."""
    predecessor: JobRow | None
    """What a new job supersedes: `current`, or while that is provisional, the job it reruns."""


def load_history(
    store: Store, incoming: IncomingSeries, received: Sequence[StoredImage]
) -> SeriesHistory:
    """Return the jobs of the patient, study and series that `incoming` and its images name."""
    jobs = [
        job
        for job in queries.list_series_jobs(store, incoming.route, incoming.series_instance_uid)
        if _is_of_series(store, job, incoming, received)
    ]
    current_jobs = {job.id: job for job in jobs if not job.superseded_by}
    current = next(iter(current_jobs.values()), None)
    predecessor = current_jobs.get(current.supersedes or "", current) if current else None
    return SeriesHistory(next(iter(jobs), None), current, predecessor)


def find_series_key(store: Store, job: JobRow) -> str | None:
    """Return the series key of a route's `job`. One of an earlier release has it in its images."""
    if job.series_key or not job.series_instance_uid:
        return job.series_key
    paths = list_image_paths(store.get_scan_directory(job.id))
    return read_image(paths[0]).owner.compute_key(job.series_instance_uid) if paths else None


def _is_of_series(
    store: Store, job: JobRow, incoming: IncomingSeries, received: Sequence[StoredImage]
) -> bool:
    if series_key := find_series_key(store, job):
        return series_key == incoming.series_key
    summary = read_series_summary(received[0].path, store.settings.limits) if received else None
    if summary is None or not summary.patient_id or summary.patient_id != job.patient_id:
        return False
    scan = (job.report or {}).get("scan")
    return not scan or scan["study_instance_uid"].encode() == received[0].owner.study_instance_uid
