"""STOW-RS (PS3.18 10.5). A request counts as one association on a route."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydicom.dataset import Dataset

from oncontour_service.application import uploads
from oncontour_service.application.schemas import SUCCESS, Principal, StoreResult
from oncontour_service.application.service import Service
from oncontour_service.gateway import bodies
from oncontour_service.gateway.dependencies import PrincipalDep, ServiceDep
from oncontour_service.gateway.problems import (
    MalformedBodyError,
    UnsupportedMediaTypeError,
    describe_problems,
)

_DICOM = b"application/dicom"
_DICOM_JSON = "application/dicom+json"
_RESPONSE_CONTENT: dict[str, Any] = {"content": {_DICOM_JSON: {"schema": {"type": "object"}}}}
_MULTIPART = 'multipart/related; type="application/dicom"'
_ROUTE_OPTIONS: dict[str, Any] = {
    "response_class": Response,
    "openapi_extra": bodies.describe_request_body(_MULTIPART, bodies.BINARY_SCHEMA),
}

router = APIRouter(
    tags=["DICOMweb"],
    responses={
        200: {**_RESPONSE_CONTENT, "description": "Every object is safely stored"},
        202: {**_RESPONSE_CONTENT, "description": "Some objects were rejected"},
        409: {**_RESPONSE_CONTENT, "description": "Every object was rejected"},
        **describe_problems(
            bodies.UPLOAD_PROBLEMS | {404: "There is no such route", 415: "Not multipart/related"}
        ),
    },
)


@router.post("/dicomweb/{route}/studies", **_ROUTE_OPTIONS)
async def store_instances(
    request: Request, service: ServiceDep, principal: PrincipalDep, route: str
) -> Response:
    """Store objects on the route with this called AE title. Each series becomes a job."""
    return await _handle_store_request(request, service, principal, route, None)


@router.post("/dicomweb/{route}/studies/{study}", **_ROUTE_OPTIONS)
async def store_instances_of_study(
    request: Request, service: ServiceDep, principal: PrincipalDep, route: str, study: str
) -> Response:
    """Store objects on the route, and reject those of any other study."""
    return await _handle_store_request(request, service, principal, route, study)


async def _handle_store_request(
    request: Request,
    service: Service,
    principal: Principal,
    route_title: str,
    study_instance_uid: str | None,
) -> Response:
    media_type, parameters = bodies.parse_content_type(request)
    if (media_type, parameters.get(b"type", _DICOM).lower()) != (b"multipart/related", _DICOM):
        raise UnsupportedMediaTypeError(f"Send {_MULTIPART}.")
    results = await uploads.store_instances(
        service,
        principal,
        _stream_instances(request, service),
        declared_bytes=bodies.check_content_length(request, service.settings.limits.upload_bytes),
        route_title=route_title,
        study_instance_uid=study_instance_uid,
    )
    if not results:
        raise MalformedBodyError("The body holds no objects.", code="empty_upload")
    return _make_response(results)


async def _stream_instances(request: Request, service: Service) -> AsyncIterator[bytes | None]:
    async for event in bodies.stream_multipart(request, service):
        if isinstance(event, bytes):
            yield event
        elif isinstance(event, bodies.PartEnd):
            yield None


def _make_response(results: list[StoreResult]) -> Response:
    stored = [_make_sequence_item(result) for result in results if result.status == SUCCESS]
    failed = [result for result in results if result.status != SUCCESS]
    dataset = Dataset()
    dataset.RetrieveURL = None  # type 2: nothing can be retrieved from here
    for keyword, items in (  # in the order of their tags, PS3.18 F.2.2
        (
            "FailedSOPSequence",
            [_make_sequence_item(result) for result in failed if result.instance],
        ),
        ("ReferencedSOPSequence", stored),
        (
            "OtherFailuresSequence",
            [_make_sequence_item(result) for result in failed if not result.instance],
        ),
    ):
        if items:
            setattr(dataset, keyword, items)
    status = 200 if not failed else 202 if stored else 409
    return JSONResponse(dataset.to_json_dict(), status, media_type=_DICOM_JSON)


def _make_sequence_item(result: StoreResult) -> Dataset:
    item = Dataset()
    if result.instance:
        item.ReferencedSOPClassUID = result.instance.sop_class_uid
        item.ReferencedSOPInstanceUID = result.instance.sop_instance_uid
    if result.status == SUCCESS:
        item.RetrieveURL = None
    else:
        item.FailureReason = result.status
    return item
