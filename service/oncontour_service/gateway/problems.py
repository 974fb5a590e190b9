"""Errors as RFC 9457 problem documents."""

from collections.abc import Mapping
from http import HTTPMethod, HTTPStatus
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict
from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from oncontour_core.errors import (
    IncompleteErasureError,
    InputTooLargeError,
    InsufficientStorageError,
    OncontourError,
    UnusableInput,
    UnusableModel,
)
from oncontour_core.logs import get_logger
from oncontour_service.application.errors import (
    AccessDeniedError,
    ConflictError,
    ImagesErasedError,
    NotFoundError,
    UnavailableError,
)
from oncontour_service.application.schemas import Job

_log = get_logger(__name__)

MEDIA_TYPE = "application/problem+json"
BEARER_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class MalformedBodyError(OncontourError):
    """The request's body is not what its Content-Type declares."""

    code = "malformed_body"


class UploadTimeoutError(OncontourError):
    """No part of the request's body arrived for `http.idle_seconds`."""

    code = "upload_timeout"


class UnsupportedMediaTypeError(OncontourError):
    """The route does not accept the request's Content-Type."""

    code = "unsupported_media_type"


# A subclass comes before its base class.
_STATUS_BY_ERROR: dict[type[OncontourError], int] = {
    MalformedBodyError: 400,
    NotFoundError: 404,
    UploadTimeoutError: 408,
    ConflictError: 409,
    ImagesErasedError: 410,
    InputTooLargeError: 413,
    UnsupportedMediaTypeError: 415,
    UnusableInput: 422,
    UnusableModel: 500,
    IncompleteErasureError: 500,
    UnavailableError: 503,
    InsufficientStorageError: 507,
}
_HEADERS_BY_STATUS = {
    401: BEARER_CHALLENGE,
    408: {"Connection": "close"},
    503: {"Retry-After": "30"},
    507: {"Retry-After": "30"},
}


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    type: str = "about:blank"
    title: str
    status: int
    code: str
    """The cause in snake case, for programs. Unlike the wording of `detail`, it is stable."""
    detail: str
    """The cause and the remedy."""
    job: Job | None = None
    """The job, if it was refused or failed."""


def make_problem_response(
    status: int,
    code: str,
    detail: str,
    *,
    job: Job | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    """Return a `Problem` response, with `headers` and those that `status` calls for."""
    title = HTTPStatus(status).phrase
    problem = Problem(title=title, status=status, code=code, detail=detail, job=job)
    content = problem.model_dump(mode="json", exclude=None if job else {"job"})
    headers = {**_HEADERS_BY_STATUS.get(status, {}), **(headers or {})}
    return JSONResponse(content, status, headers, MEDIA_TYPE)


def make_unauthorised_response() -> JSONResponse:
    """Return the 401 response that asks for an API key."""
    return make_problem_response(
        401,
        "key_required",
        "Send an API key as `Authorization: Bearer KEY`: one of http.api_keys or, if that is not "
        "set, the one in the file `api-key` in data_dir.",
    )


def describe_problems(descriptions: dict[int, str]) -> dict[int | str, dict[str, Any]]:
    """Return a route's OpenAPI `responses` for problems, given their descriptions by status."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {"description": text, "content": content} for status, text in descriptions.items()
    }


JOB_NOT_FOUND_RESPONSES = describe_problems({404: "There is no such job"})


def add_exception_handlers(app: FastAPI) -> None:
    """Make `app` answer every exception with a `Problem`."""
    for error_type in (
        *_STATUS_BY_ERROR,
        AccessDeniedError,
        HTTPException,
        RequestValidationError,
        ClientDisconnect,
        OperationalError,
        PoolTimeoutError,
        OSError,
        Exception,
    ):
        app.add_exception_handler(error_type, _handle_exception)


def _list_allowed_methods(request: Request) -> str:
    """Starlette lists only those of the path's first route. RFC 9110 15.5.6 requires all."""
    scope = {key: request.scope[key] for key in ("type", "path", "root_path", "headers")}
    return ", ".join(
        method
        for method in HTTPMethod
        for route in request.app.routes
        if route.matches(scope | {"method": method})[0] == Match.FULL
    )


def _handle_exception(request: Request, error: Exception) -> JSONResponse:
    match error:
        case AccessDeniedError():  # every API key has all roles, so the caller sent none
            return make_unauthorised_response()
        case HTTPException(status_code=405) if methods := _list_allowed_methods(request):
            return make_problem_response(
                405, "method_not_allowed", f"Use one of {methods}.", headers={"Allow": methods}
            )
        case HTTPException(status_code=status):
            code = HTTPStatus(status).name.lower()
            return make_problem_response(status, code, error.detail, headers=error.headers)
        case RequestValidationError():
            detail = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
            return make_problem_response(422, "invalid_parameter", detail)
        case ClientDisconnect():
            return make_problem_response(400, "upload_interrupted", "The upload was interrupted.")
        case OperationalError() | PoolTimeoutError() | OSError():
            _log.error("storage_unavailable", exc_info=(type(error), error, error.__traceback__))
            detail = "The database or the disk is not available. Try again."
            return make_problem_response(503, "storage_unavailable", detail)
    for error_type, status in _STATUS_BY_ERROR.items():
        if isinstance(error, error_type):
            return make_problem_response(status, error.code, str(error))
    return make_problem_response(500, "internal_error", "The service failed. Its log says where.")
