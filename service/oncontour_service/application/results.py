"""A job's result as a file. The mask and the SEG are derived from the stored RTSTRUCT.

Each download is audited. Without a result they raise `ConflictError`, and those that need the
images raise `ImagesErasedError`.
"""

from collections.abc import Callable

from anyio import to_thread

from oncontour_core.imaging.dicom.series import Series
from oncontour_core.imaging.nifti import encode_nifti
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.imaging.structures.seg_writer import encode_seg
from oncontour_core.jobs import scans
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, JobRow
from oncontour_core.report import ModelIdentity, Report
from oncontour_service.application.access import load_job, record_access
from oncontour_service.application.errors import ConflictError, ImagesErasedError
from oncontour_service.application.executors import run_volume_task
from oncontour_service.application.schemas import Download
from oncontour_service.application.service import Service

_Encoder = Callable[[Series, list[Roi], ModelIdentity], bytes]


def download_rtstruct(service: Service, principal: Principal, job_id: str) -> Download:
    """Return the stored RT Structure Set."""
    content = _read_rtstruct(service, load_job(service, principal, job_id))
    return _record_download(service, principal, job_id, "rtstruct.dcm", content)


async def download_nifti(service: Service, principal: Principal, job_id: str) -> Download:
    """Return the union of the ROIs as a gzipped NIfTI mask on the scan's grid."""
    return await _convert_result(service, principal, job_id, "mask.nii.gz", _encode_union)


async def download_seg(service: Service, principal: Principal, job_id: str) -> Download:
    """Return a DICOM Segmentation with one segment for each ROI."""
    return await _convert_result(service, principal, job_id, "seg.dcm", encode_seg)


def check_has_rtstruct(job: JobRow) -> None:
    """Raise `ConflictError` unless the job has an RTSTRUCT, which may be an error notice."""
    if not job.has_rtstruct:
        raise ConflictError(
            f"The job is {job.status}, and has no structure set.", code="no_rtstruct"
        )


def check_succeeded(job: JobRow) -> None:
    """Raise `ConflictError` unless the job ended as `contoured` or `nothing_found`."""
    if job.status not in SUCCEEDED_STATUSES:
        raise ConflictError(f"The job is {job.status}, and has no result.", code="no_result")


async def _convert_result(
    service: Service, principal: Principal, job_id: str, filename: str, encode: _Encoder
) -> Download:
    await to_thread.run_sync(load_job, service, principal, job_id)  # refuse before queueing
    content = await run_volume_task(_encode_result, service, principal, job_id, encode)
    return await to_thread.run_sync(_record_download, service, principal, job_id, filename, content)


def _encode_result(service: Service, principal: Principal, job_id: str, encode: _Encoder) -> bytes:
    job = load_job(service, principal, job_id)
    content, report = _read_rtstruct(service, job), Report.model_validate(job.report)
    if not (report.scan and report.model):
        raise ConflictError(f"The job is {job.status}, and has no mask.", code="no_result")
    if not job.has_images:
        raise ImagesErasedError
    with scans.open_series(service.store, job) as series:
        rois = read_rois(content, series)
    return encode(series, rois, report.model)


def _encode_union(series: Series, rois: list[Roi], _model: ModelIdentity) -> bytes:
    return encode_nifti(union(rois, series.grid))


def _read_rtstruct(service: Service, job: JobRow) -> bytes:
    check_has_rtstruct(job)
    return service.store.get_rtstruct_path(job.id, job.attempt).read_bytes()


def _record_download(
    service: Service, principal: Principal, job_id: str, filename: str, content: bytes
) -> Download:
    record_access(service, principal, "fetched", job_id, filename)
    return Download(f"{job_id}-{filename}", content)
