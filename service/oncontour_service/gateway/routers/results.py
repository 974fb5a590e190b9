"""A job's result as a file."""

from fastapi import APIRouter, Response

from oncontour_service.application import results
from oncontour_service.gateway.dependencies import JobId, PrincipalDep, ServiceDep
from oncontour_service.gateway.downloads import (
    DICOM_MEDIA_TYPE,
    describe_file_response,
    make_file_response,
)
from oncontour_service.gateway.problems import JOB_NOT_FOUND_RESPONSES, describe_problems

router = APIRouter(
    tags=["Results"],
    responses=JOB_NOT_FOUND_RESPONSES | describe_problems({409: "The job has no result"}),
)

_GZIP_MEDIA_TYPE = "application/gzip"
_ERASED_RESPONSES = describe_problems(
    {410: "The images, which this format needs, have been erased"}
)


@router.get(
    "/jobs/{id}/rtstruct",
    response_class=Response,
    responses=describe_file_response(DICOM_MEDIA_TYPE),
)
def rtstruct(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Response:
    """Download the RT Structure Set. Its bytes never change."""
    download = results.download_rtstruct(service, principal, job_id)
    return make_file_response(download, DICOM_MEDIA_TYPE)


@router.get(
    "/jobs/{id}/nifti",
    response_class=Response,
    responses=describe_file_response(_GZIP_MEDIA_TYPE) | _ERASED_RESPONSES,
)
async def nifti(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Response:
    """Download all lesions as one NIfTI mask on the scan's grid."""
    download = await results.download_nifti(service, principal, job_id)
    return make_file_response(download, _GZIP_MEDIA_TYPE)


@router.get(
    "/jobs/{id}/seg",
    response_class=Response,
    responses=describe_file_response(DICOM_MEDIA_TYPE) | _ERASED_RESPONSES,
)
async def seg(service: ServiceDep, principal: PrincipalDep, job_id: JobId) -> Response:
    """Download a DICOM Segmentation with a segment for each lesion."""
    download = await results.download_seg(service, principal, job_id)
    return make_file_response(download, DICOM_MEDIA_TYPE)
