"""`POST /segment`: a zip in, and the finished job or its RTSTRUCT out."""

import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse

from oncontour_core.errors import UnusableInput
from oncontour_core.report import Status
from oncontour_service.application import results, uploads
from oncontour_service.application.schemas import UNFINISHED_STATUSES, Job, Text
from oncontour_service.application.service import Service
from oncontour_service.gateway import bodies
from oncontour_service.gateway.dependencies import (
    PrincipalDep,
    PromptsDep,
    ServiceDep,
    restrict_query_parameters,
)
from oncontour_service.gateway.downloads import DICOM_MEDIA_TYPE, make_file_response
from oncontour_service.gateway.problems import describe_problems, make_problem_response

router = APIRouter(tags=["Contouring"])

_REQUEST_BODY: dict[str, Any] = {
    "required": True,
    "content": {
        "multipart/form-data": {
            "schema": {
                "type": "object",
                "required": ["file"],
                "properties": {"file": bodies.BINARY_SCHEMA},
            }
        },
        "application/zip": {"schema": bodies.BINARY_SCHEMA},
    },
}


@router.post(
    "/segment",
    dependencies=[restrict_query_parameters("model", "series", "near")],
    response_model=Job,
    response_description="The job ended as `contoured` or `nothing_found`",
    responses={
        200: {"content": {DICOM_MEDIA_TYPE: {"schema": bodies.BINARY_SCHEMA}}},
        202: {"model": Job, "description": "The job is safely queued. Follow `Location`"},
        **describe_problems(
            bodies.UPLOAD_PROBLEMS
            | {
                404: "The job was deleted meanwhile",
                422: "The scan is refused",
                500: "The job failed",
            }
        ),
    },
    openapi_extra={"requestBody": _REQUEST_BODY},
)
async def segment(
    request: Request,
    service: ServiceDep,
    principal: PrincipalDep,
    prompts: PromptsDep,
    model: Annotated[Text | None, Query(description="A name from `GET /models`")] = None,
    series: Annotated[
        Text | None, Query(description="A series' UID, number or description")
    ] = None,
    prefer: Annotated[str, Header(description="`respond-async` answers 202 at once")] = "",
) -> Response:
    """Contour a zip of a DICOM series. `Accept: application/dicom` gets the RTSTRUCT itself."""
    is_async = "respond-async" in prefer.lower()
    job = await uploads.segment_zip(
        service,
        principal,
        _stream_zip(request, service),
        declared_bytes=bodies.check_content_length(request, service.settings.limits.upload_bytes),
        model_name=model,
        series_selector=series,
        prompts=prompts,
        # Once the body is read, the only message left to receive is the disconnect.
        wait_for_disconnect=None if is_async else request.receive,
    )
    headers = {"Location": f"/jobs/{job.id}"}
    if is_async or job.status in UNFINISHED_STATUSES:
        return JSONResponse(job.model_dump(mode="json"), 202, headers)
    if job.status in (Status.REFUSED, Status.FAILED):
        status = 422 if job.status == Status.REFUSED else 500
        code = job.code or f"job_{job.status}"
        return make_problem_response(status, code, job.message or "", job=job, headers=headers)
    if not _prefers_dicom(request.headers.get("accept", "")):
        return JSONResponse(job.model_dump(mode="json"), headers=headers)
    download = await run_in_threadpool(results.download_rtstruct, service, principal, job.id)
    response = make_file_response(download, DICOM_MEDIA_TYPE)
    response.headers.update(headers)
    return response


async def _stream_zip(request: Request, service: Service) -> AsyncIterator[bytes]:
    if bodies.parse_content_type(request)[0] != b"multipart/form-data":
        async for chunk in bodies.stream_body(request, service):
            yield chunk
        return
    field_count = 0
    async for event in bodies.stream_multipart(request, service):
        if isinstance(event, bodies.PartStart):
            # Ignoring a field such as `model` or `series` could contour the wrong series.
            field_count += 1
            if field_count > 1 or event.name != b"file":
                raise UnusableInput(
                    "The form must have one field, `file`, with one zip. Put options in the URL.",
                    code="unexpected_form_field",
                )
        elif isinstance(event, bytes):
            yield event


def _prefers_dicom(accept: str) -> bool:
    """Compare the quality values of an Accept header (RFC 9110 12.4.2)."""
    weights = {}
    for media_range in accept.lower().split(","):
        weight = re.search(r"; *q=(\d(\.\d*)?)", media_range)
        weights[media_range.partition(";")[0].strip()] = float(weight[1]) if weight else 1
    return 0 < weights.get(DICOM_MEDIA_TYPE, 0) >= weights.get("application/json", 0)
