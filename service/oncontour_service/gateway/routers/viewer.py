"""A job's images and contours, for the viewer."""

from collections.abc import Iterator
from typing import BinaryIO

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from oncontour_core.imaging.geometry import Plane
from oncontour_service.application import viewing
from oncontour_service.application.schemas import Views
from oncontour_service.gateway.dependencies import JobId, PrincipalDep, ServiceDep
from oncontour_service.gateway.downloads import describe_file_response
from oncontour_service.gateway.problems import JOB_NOT_FOUND_RESPONSES, describe_problems

router = APIRouter(
    tags=["Viewing"],
    responses=JOB_NOT_FOUND_RESPONSES
    | describe_problems({409: "The job has no result", 410: "The images have been erased"}),
)

_BINARY_MEDIA_TYPE = "application/octet-stream"
_CHUNK_BYTES = 2**18


@router.get("/jobs/{id}/views", response_model=Views)
async def views(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Response:
    """Get the three views with the automatic and approved contours. They outlast the images."""
    file = await viewing.open_views(service, principal, job_id)
    return StreamingResponse(_read_chunks(file), media_type="application/json")


@router.get(
    "/jobs/{id}/views/{plane}/{number}",
    response_class=Response,
    responses=describe_file_response(_BINARY_MEDIA_TYPE),
)
async def view_slice(
    service: ServiceDep, principal: PrincipalDep, job_id: JobId, plane: Plane, number: int
) -> Response:
    """Get a slice as little-endian int16 rows: Hounsfield units, or MR with white at 1,000."""
    content = await viewing.read_view_slice(service, principal, job_id, plane, number)
    return Response(content, media_type=_BINARY_MEDIA_TYPE)


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
