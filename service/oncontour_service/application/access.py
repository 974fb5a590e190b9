"""Authorisation, and the audit entries of reads."""

from oncontour_core.jobs import audit, queries
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.records import JobRow
from oncontour_service.application.errors import AccessDeniedError, NotFoundError
from oncontour_service.application.service import Service


def require_role(principal: Principal, role: Role) -> None:
    """Raise `AccessDeniedError` unless `principal` has `role`."""
    if role not in principal.roles:
        raise AccessDeniedError(f"This operation needs the role {role}.")


def load_job(service: Service, principal: Principal, job_id: str) -> JobRow:
    """Return the job's row. Raises `NotFoundError` or `AccessDeniedError`."""
    if not job_id.isalnum() or (job := queries.find_row(service.store, job_id)) is None:
        raise NotFoundError("There is no such job. It may have been deleted.", code="job_not_found")
    if not principal.may_access_job(job):
        raise AccessDeniedError("The job belongs to another caller.")
    return job


def record_access(
    service: Service,
    principal: Principal,
    action: audit.Action,
    job_id: str | None,
    detail: str = "",
) -> None:
    """Add an audit entry in a transaction of its own."""
    with service.store.engine.begin() as connection:
        audit.record_entry(connection, principal.actor, action, job_id, detail)
