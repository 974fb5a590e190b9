"""Reading, rating, rerunning, resending and deleting jobs, and reading the audit trail."""

from oncontour_core.imaging.prompts import Prompts
from oncontour_core.jobs import audit, deliveries, queries, retention, reviews
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.records import Job
from oncontour_service.application.access import load_job, require_role
from oncontour_service.application.errors import ConflictError, UnavailableError
from oncontour_service.application.results import check_has_rtstruct, check_succeeded
from oncontour_service.application.schemas import AuditFilter, AuditPage, JobPage, Opinion
from oncontour_service.application.service import Service
from oncontour_service.intake import reruns


def list_jobs(service: Service, principal: Principal, job_filter: queries.JobFilter) -> JobPage:
    """Return one page of the jobs that match `job_filter`."""
    require_role(principal, Role.VIEWER)
    rows = queries.list_rows(service.store, job_filter)
    cursor = rows[-1].number if len(rows) == job_filter.limit else None
    return JobPage(jobs=queries.build_jobs(service.store, rows), next=cursor)


def get_job(service: Service, principal: Principal, job_id: str) -> Job:
    """Return the job with its report, deliveries and approval."""
    return queries.build_jobs(service.store, [load_job(service, principal, job_id)])[0]


def delete_job(service: Service, principal: Principal, job_id: str) -> None:
    """Erase the job with its files, and stop its deliveries."""
    require_role(principal, Role.ADMIN)
    job = load_job(service, principal, job_id)
    with service.assembler.lock:  # so that no new job supersedes one that is being deleted
        retention.delete_job(service.store, job, principal.actor)


def resend_result(service: Service, principal: Principal, job_id: str) -> Job:
    """Queue the stored RTSTRUCT for each destination of the job's route.

    Raises `ConflictError` if there is no destination or RTSTRUCT, or the job is superseded.
    """
    require_role(principal, Role.CLINICIAN)
    job = load_job(service, principal, job_id)
    route = service.settings.routes_by_title.get(job.route or "")
    if not route or not route.destinations:
        raise ConflictError(
            "The job has no route with a destination. Results go nowhere else.",
            code="no_destination",
        )
    if job.superseded_by:
        raise ConflictError(
            f"Job {job.superseded_by} supersedes this one. Resend that.", code="job_superseded"
        )
    check_has_rtstruct(job)
    with service.store.engine.begin() as connection:
        deliveries.request_deliveries(connection, job.id, route.destinations)
        audit.record_entry(connection, principal.actor, "resend", job.id)
    return queries.build_jobs(service.store, [job])[0]


def rate_job(service: Service, principal: Principal, job_id: str, opinion: Opinion) -> Job:
    """Save the rating, replacing an earlier one. Raises `ConflictError` without a result."""
    require_role(principal, Role.CLINICIAN)
    check_succeeded(load_job(service, principal, job_id))
    reviews.save_rating(service.store, job_id, principal.actor, opinion.rating, opinion.comment)
    return get_job(service, principal, job_id)


def rerun_job(service: Service, principal: Principal, job_id: str, prompts: Prompts) -> Job:
    """Submit the job's images again with `prompts`, and return the new job.

    Raises `ConflictError` if the job's state forbids it, and `UnusableInput` for a prompt outside
    the scan.
    """
    require_role(principal, Role.CLINICIAN)
    job = load_job(service, principal, job_id)
    check_queue_capacity(service)
    try:
        rerun_id = reruns.submit_rerun(service.assembler, job.id, prompts, principal)
    except reruns.RerunConflictError as error:
        raise ConflictError(str(error), code=error.code) from error
    return get_job(service, principal, rerun_id)


def list_audit_entries(
    service: Service, principal: Principal, audit_filter: AuditFilter
) -> AuditPage:
    """Return one page of the audit trail."""
    require_role(principal, Role.ADMIN)
    with service.store.engine.connect() as connection:
        entries = audit.list_entries(connection, **dict(audit_filter))
    cursor = entries[-1].number if len(entries) == audit_filter.limit else None
    return AuditPage(entries=entries, next=cursor)


def check_queue_capacity(service: Service) -> None:
    """Raise `UnavailableError` if `max_queued_jobs` jobs are unfinished."""
    job_count = queries.count_unfinished_jobs(service.store)
    if job_count >= service.settings.max_queued_jobs:
        raise UnavailableError(
            f"The queue is full ({job_count} jobs). Try again later.", code="queue_full"
        )
