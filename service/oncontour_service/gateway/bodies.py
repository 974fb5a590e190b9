"""Request bodies, streamed within the limit. Starlette's own form parser spools without one."""

import asyncio
import io
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from oncontour_core.errors import InputTooLargeError
from oncontour_core.limits import format_bytes
from oncontour_service.application.service import Service
from oncontour_service.gateway.problems import MalformedBodyError, UploadTimeoutError

UPLOAD_PROBLEMS = {
    400: "The body is cut short or malformed",
    408: "The upload stalled",
    413: "The body is past the limit",
    507: "The disk is nearly full",
}

BINARY_SCHEMA = {"type": "string", "format": "binary"}


@dataclass(frozen=True)
class PartStart:
    """The start of a multipart part. `name` is that of its Content-Disposition."""

    name: bytes | None


class PartEnd:
    """The end of a multipart part."""


def describe_request_body(media_type: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Return a route's `openapi_extra`, since FastAPI cannot infer a streamed body."""
    return {"requestBody": {"required": True, "content": {media_type: {"schema": schema}}}}


def parse_content_type(request: Request) -> tuple[bytes, dict[bytes, bytes]]:
    """Return the request's media type and its parameters."""
    return parse_options_header(request.headers.get("content-type"))


async def stream_body(
    request: Request, service: Service, limit_bytes: int | None = None
) -> AsyncIterator[bytes]:
    """Yield the body's chunks. `limit_bytes` defaults to `limits.upload_bytes`.

    Raises `InputTooLargeError` past the limit, and `UploadTimeoutError` if the body stalls.
    """
    limit_bytes = limit_bytes or service.settings.limits.upload_bytes
    check_content_length(request, limit_bytes)
    stream, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(service.settings.http.idle_timeout_seconds):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise UploadTimeoutError("The upload stalled. Send it again.") from None
        if chunk is None:
            return
        size += len(chunk)
        _check_size(size, limit_bytes)
        yield chunk


async def read_body(request: Request, service: Service, limit_bytes: int) -> bytes:
    """Return the whole body. Raises as `stream_body` does."""
    content = io.BytesIO()
    async for chunk in stream_body(request, service, limit_bytes):
        content.write(chunk)
    return content.getvalue()


async def stream_multipart(
    request: Request, service: Service
) -> AsyncIterator[PartStart | bytes | PartEnd]:
    """Yield `PartStart`, data chunks and `PartEnd` for each part, as the body arrives.

    Raises as `stream_body` does, and `MalformedBodyError`.
    """
    boundary = parse_content_type(request)[1].get(b"boundary")
    if not boundary:
        raise MalformedBodyError(
            "The multipart Content-Type names no boundary.", code="missing_boundary"
        )
    events: list[PartStart | bytes | PartEnd] = []
    header_name, header_value, headers, is_complete, part_count = (
        bytearray(),
        bytearray(),
        {},
        False,
        0,
    )

    def on_header_end() -> None:
        headers[bytes(header_name).lower()] = bytes(header_value)
        header_name.clear()
        header_value.clear()

    def on_headers_finished() -> None:
        nonlocal part_count
        if (part_count := part_count + 1) > service.settings.limits.files:
            raise InputTooLargeError(
                f"The body has more than {part_count - 1:,} parts, which is the limit.",
                code="too_many_parts",
            )
        events.append(
            PartStart(parse_options_header(headers.get(b"content-disposition"))[1].get(b"name"))
        )
        headers.clear()

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
                "on_header_end": on_header_end,
                "on_headers_finished": on_headers_finished,
                "on_part_data": lambda data, start, end: events.append(data[start:end]),
                "on_part_end": lambda: events.append(PartEnd()),
                "on_end": on_end,
            },
        )
        async for chunk in stream_body(request, service):
            parser.write(chunk)
            for event in events:
                yield event
            events.clear()
    except FormParserError as error:
        raise MalformedBodyError(f"The multipart body is malformed: {error}") from error
    if not is_complete:
        raise MalformedBodyError("The multipart body ends before its closing boundary.")


def check_content_length(request: Request, limit_bytes: int) -> int:
    """Return Content-Length, or 0 if absent. Raises `InputTooLargeError` past `limit_bytes`."""
    size = int(request.headers.get("content-length", 0))
    _check_size(size, limit_bytes)
    return size


def _check_size(size: int, limit_bytes: int) -> None:
    if size > limit_bytes:
        raise InputTooLargeError(
            f"The upload is larger than {format_bytes(limit_bytes)}, which is the limit. "
            "Send only what is needed.",
            code="upload_too_large",
        )
