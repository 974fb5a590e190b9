"""Uploading approved structure sets, and reading the agreement over time."""

from fastapi import APIRouter, Request, Response

from oncontour_service.application.quality import (
    export_quality_csv,
    get_quality,
    score_structure_set,
)
from oncontour_service.application.schemas import MAX_RTSTRUCT_BYTES, Approval, Quality
from oncontour_service.gateway import bodies
from oncontour_service.gateway.dependencies import PrincipalDep, ServiceDep
from oncontour_service.gateway.downloads import (
    DICOM_MEDIA_TYPE,
    describe_file_response,
    make_file_response,
)
from oncontour_service.gateway.problems import describe_problems

router = APIRouter(tags=["Quality"])


@router.post(
    "/approvals",
    responses=describe_problems(bodies.UPLOAD_PROBLEMS),
    openapi_extra=bodies.describe_request_body(DICOM_MEDIA_TYPE, bodies.BINARY_SCHEMA),
)
async def approve(request: Request, service: ServiceDep, principal: PrincipalDep) -> list[Approval]:
    """Score an approved RT Structure Set, the raw body, against each result that it matches."""
    chunks = bodies.stream_body(request, service, MAX_RTSTRUCT_BYTES)
    return await score_structure_set(service, principal, chunks)


@router.get("/quality")
def quality(service: ServiceDep, principal: PrincipalDep) -> Quality:
    """Get the control charts of each model version, and the ratings of each model."""
    return get_quality(service, principal)


@router.get("/quality.csv", response_class=Response, responses=describe_file_response("text/csv"))
def quality_csv(service: ServiceDep, principal: PrincipalDep) -> Response:
    """Download a row for each charted result. It names patients."""
    return make_file_response(export_quality_csv(service, principal), "text/csv")
