"""Listing, reading, rating, rerunning, resending and deleting jobs, and their audit trail."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError, field_validator

from oncontour_core.errors import UnusableInput
from oncontour_core.validation import format_validation_error
from oncontour_service.application import jobs
from oncontour_service.application.schemas import (
    AuditFilter,
    AuditPage,
    Job,
    JobFilter,
    JobPage,
    Opinion,
)
from oncontour_service.gateway import bodies
from oncontour_service.gateway.dependencies import (
    JobId,
    PrincipalDep,
    PromptsDep,
    ServiceDep,
    restrict_query_parameters,
)
from oncontour_service.gateway.problems import JOB_NOT_FOUND_RESPONSES, describe_problems

router = APIRouter(tags=["Jobs"])

_MAX_RATING_BYTES = 2**14


class JobQuery(JobFilter):
    """The query parameters of `GET /jobs`."""

    @field_validator("since", "until", mode="before")
    @classmethod
    def _parse_iso_time(cls, text: str | None) -> datetime | None:
        """pydantic would read 20260131 as seconds since 1970."""
        return None if text is None else datetime.fromisoformat(text)


@router.get("/jobs")
def list_jobs(
    service: ServiceDep, principal: PrincipalDep, job_filter: Annotated[JobQuery, Query()]
) -> JobPage:
    """List jobs, newest first. Pass `next` as `before` for the following page."""
    return jobs.list_jobs(service, principal, job_filter)


@router.get("/jobs/{id}", responses=JOB_NOT_FOUND_RESPONSES)
def get_job(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Job:
    """Get a job with its report, deliveries and approval."""
    return jobs.get_job(service, principal, job_id)


@router.delete("/jobs/{id}", status_code=204, responses=JOB_NOT_FOUND_RESPONSES)
def delete_job(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> None:
    """Erase the job, its images and its result at once, and stop its deliveries."""
    jobs.delete_job(service, principal, job_id)


@router.post(
    "/jobs/{id}/deliveries",
    status_code=202,
    responses=JOB_NOT_FOUND_RESPONSES
    | describe_problems({409: "There is nothing to send, or nowhere to send it"}),
)
def resend(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Job:
    """Send the same bytes to the route's destinations again, now."""
    return jobs.resend_result(service, principal, job_id)


@router.get("/audit")
def list_audit(
    service: ServiceDep, principal: PrincipalDep, audit_filter: Annotated[AuditFilter, Query()]
) -> AuditPage:
    """List who sent, fetched and deleted what, newest first."""
    return jobs.list_audit_entries(service, principal, audit_filter)


@router.put(
    "/jobs/{id}/rating",
    responses=JOB_NOT_FOUND_RESPONSES
    | describe_problems({409: "The job has no result", 413: "The body is past the limit"}),
    openapi_extra=bodies.describe_request_body("application/json", Opinion.model_json_schema()),
)
async def rate(
    request: Request, service: ServiceDep, principal: PrincipalDep, job_id: JobId
) -> Job:
    """Rate the job's result. A later rating replaces an earlier one."""
    body = await bodies.read_body(request, service, _MAX_RATING_BYTES)
    try:
        opinion = Opinion.model_validate_json(body)
    except ValidationError as error:
        raise UnusableInput(format_validation_error(error), code="invalid_rating") from error
    return await run_in_threadpool(jobs.rate_job, service, principal, job_id, opinion)


@router.post(
    "/jobs/{id}/reruns",
    status_code=202,
    dependencies=[restrict_query_parameters("near")],
    responses=JOB_NOT_FOUND_RESPONSES
    | describe_problems({409: "The job is unfinished or superseded, or its images are erased"}),
)
def rerun(
    service: ServiceDep,
    principal: PrincipalDep,
    job_id: JobId,
    prompts: PromptsDep,
    response: Response,
) -> Job:
    """Contour the same images again. The new job supersedes this one, and has its destinations.

    If this job has a contour and the hint gives none, this job stands and nothing is delivered.
    """
    job = jobs.rerun_job(service, principal, job_id, prompts)
    response.headers["Location"] = f"/jobs/{job.id}"
    return job
