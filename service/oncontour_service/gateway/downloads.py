"""Responses that are files."""

from typing import Any

from fastapi import Response

from oncontour_service.application.schemas import Download
from oncontour_service.gateway.bodies import BINARY_SCHEMA

DICOM_MEDIA_TYPE = "application/dicom"


def describe_file_response(media_type: str) -> dict[int | str, dict[str, Any]]:
    """Return a route's OpenAPI `responses` for a binary body."""
    return {200: {"content": {media_type: {"schema": BINARY_SCHEMA}}}}


def make_file_response(download: Download, media_type: str) -> Response:
    """Return `download` as an attachment."""
    headers = {"Content-Disposition": f'attachment; filename="{download.filename}"'}
    return Response(download.content, headers=headers, media_type=media_type)
