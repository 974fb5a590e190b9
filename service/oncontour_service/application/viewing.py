"""A job's images and contours, for the viewer. Without a result they raise `ConflictError`."""

from typing import BinaryIO

from anyio import to_thread

from oncontour_core.imaging.geometry import Plane
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.records import JobRow
from oncontour_service.application.access import load_job, record_access, require_role
from oncontour_service.application.errors import ImagesErasedError, NotFoundError
from oncontour_service.application.executors import run_slice_task, run_volume_task
from oncontour_service.application.results import check_succeeded
from oncontour_service.application.service import Service
from oncontour_service.review import view_cache, volume_cache


async def open_views(service: Service, principal: Principal, job_id: str) -> BinaryIO:
    """Return an open file with the job's `Views` as JSON. The caller closes it. It is audited."""
    job = await to_thread.run_sync(_load_viewable_job, service, principal, job_id)
    file = await to_thread.run_sync(view_cache.open_cached_views, service.store, job)
    if file is None:
        file = await run_volume_task(_build_views, service, principal, job_id)
    try:
        await to_thread.run_sync(record_access, service, principal, "viewed", job_id)
    except BaseException:
        file.close()
        raise
    return file


async def read_view_slice(
    service: Service, principal: Principal, job_id: str, plane: Plane, slice_index: int
) -> bytes:
    """Return the pixels of `volume_cache.read_slice`, decoding the scan first if necessary.

    Raises `ImagesErasedError`, or `NotFoundError` if `slice_index` is out of range.
    """
    job = await to_thread.run_sync(_load_viewable_job, service, principal, job_id)
    content = await run_slice_task(_read_cached_slice, service, job, plane, slice_index)
    if content is None:
        job = await run_volume_task(_decode_scan, service, principal, job_id)
        content = await run_slice_task(_read_cached_slice, service, job, plane, slice_index)
    if content is None:
        raise ImagesErasedError
    return content


def _load_viewable_job(service: Service, principal: Principal, job_id: str) -> JobRow:
    require_role(principal, Role.VIEWER)
    job = load_job(service, principal, job_id)
    check_succeeded(job)
    return job


def _decode_scan(service: Service, principal: Principal, job_id: str) -> JobRow:
    """Loads the job again, since it may have been erased while this task was queued."""
    job = load_job(service, principal, job_id)
    if job.has_images:
        volume_cache.decode_volume(service.store, job)
    return job


def _build_views(service: Service, principal: Principal, job_id: str) -> BinaryIO:
    job = _decode_scan(service, principal, job_id)
    return view_cache.build_views(service.store, job, _get_geometry(service, job))


def _read_cached_slice(
    service: Service, job: JobRow, plane: Plane, slice_index: int
) -> bytes | None:
    if not job.has_images or not volume_cache.is_decoded(service.store, job):
        return None
    geometry = _get_geometry(service, job)
    if not 0 <= slice_index < geometry.views[plane].shape_zyx[0]:
        raise NotFoundError("The view has no such slice.", code="slice_not_found")
    return volume_cache.read_slice(service.store, job, geometry, plane, slice_index)


def _get_geometry(service: Service, job: JobRow) -> volume_cache.ViewGeometry:
    if (geometry := volume_cache.get_view_geometry(service.store, job)) is None:
        raise ImagesErasedError
    return geometry
