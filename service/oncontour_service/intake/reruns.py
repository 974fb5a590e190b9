"""Running a job again on the same images, with other prompts."""

from oncontour_core.errors import OncontourError
from oncontour_core.imaging.prompts import Prompts, find_location
from oncontour_core.jobs import queries, scans, supersession
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.records import UNFINISHED_STATUSES, JobRow
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.store import Store, generate_id
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.intake.submission import JobSpec


class RerunConflictError(OncontourError):
    """The job's state does not allow a rerun."""


def submit_rerun(
    assembler: SeriesAssembler, job_id: str, prompts: Prompts, principal: Principal
) -> str:
    """Submit a job with the images and the route of `job_id`, and return its ID.

    It supersedes the earlier job, but with `prompts` it supersedes a contour only by a contour.
    Raises `UnusableInput` if the location in `prompts` is outside the scan, and
    `RerunConflictError`.
    """
    store = assembler.store
    _check_location(store, job_id, prompts)  # may read the series, so not under the lock
    with assembler.lock:
        job = queries.find_row(store, job_id)
        if job is None or not job.has_images:
            raise RerunConflictError(
                "The job's images have been erased. Send the scan again.", code="images_erased"
            )
        _check_may_rerun(assembler, job)
        route = assembler.settings.routes_by_title.get(job.route or "")
        spec = JobSpec(
            id=generate_id(),
            source=job.source,
            model_name=route.model if route else job.model_name,
            model_sha256=route.model_sha256 if route else job.model_sha256,
            route=job.route,
            series_selector=job.series_selector,
            prompts=prompts,
            series_instance_uid=job.series_instance_uid,
            series_key=job.series_key,
            fingerprint=job.fingerprint,
            revision=supersession.get_next_revision(store, job),
            supersedes=job.id,
            linked_files=[
                path for path in store.get_scan_directory(job.id).glob("[!.]*") if path.is_file()
            ],
            destinations=route.destinations if route else (),
            series_summary=_get_series_summary(job),
            is_provisional=bool(prompts) and supersession.may_have_contour(job),
        )
        assembler.submitter.submit_job(spec, principal)
    return spec.id


def _check_location(store: Store, job_id: str, prompts: Prompts) -> None:
    location, job = find_location(prompts), queries.find_row(store, job_id)
    if location and job and (grid := scans.get_job_grid(store, job)):
        location.check_within_scan(grid)


def _check_may_rerun(assembler: SeriesAssembler, job: JobRow) -> None:
    if job.superseded_by and queries.find_row(assembler.store, job.superseded_by):
        raise RerunConflictError(
            f"Job {job.superseded_by} supersedes this one. Run that again.", code="job_superseded"
        )
    if job.status in UNFINISHED_STATUSES:
        raise RerunConflictError(
            f"The job is still {job.status}. Wait for it to end.", code="job_unfinished"
        )
    if supersession.has_pending_rerun(assembler.store, job):
        raise RerunConflictError(
            "The job is already being run again. Wait for that to end.", code="rerun_pending"
        )
    if job.rejection_reason:
        raise RerunConflictError(job.rejection_reason, code=job.rejection_code)
    if assembler.is_arriving(job):
        raise RerunConflictError(
            "More of the series is arriving. Wait for the job that follows.", code="series_arriving"
        )


def _get_series_summary(job: JobRow) -> SeriesSummary | None:
    if job.patient_id is None:
        return None
    texts = (job.patient_name, job.description, job.frame_of_reference_uid)
    return SeriesSummary(job.patient_id, *(text or "" for text in texts))
