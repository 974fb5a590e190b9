"""Receiving scans as a stream: one zip, or DICOM instances on a route."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from anyio import to_thread

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.prompts import Prompts
from oncontour_core.jobs.data_directory import UPLOAD_FILE, erase_path
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.records import Job
from oncontour_core.jobs.store import generate_id
from oncontour_service.application.access import require_role
from oncontour_service.application.errors import NotFoundError
from oncontour_service.application.jobs import check_queue_capacity, get_job
from oncontour_service.application.service import Service
from oncontour_service.intake.instance_receiver import InstanceReceiver, StoreResult
from oncontour_service.intake.pending_series import Transfer
from oncontour_service.intake.spool import Spool
from oncontour_service.intake.submission import JobSpec


async def segment_zip(
    service: Service,
    principal: Principal,
    chunks: AsyncIterator[bytes],
    *,
    declared_bytes: int,
    model_name: str | None,
    series_selector: str | None,
    prompts: Prompts,
    wait_for_disconnect: Callable[[], Awaitable[object]] | None,
) -> Job:
    """Store the zip in `chunks`, submit a job for it, and return the job.

    The model, the free space for `declared_bytes` and the queue are checked before any chunk is
    read. With `wait_for_disconnect`, wait until it returns, the job ends, or `http.wait_seconds`
    have passed.
    """
    require_role(principal, Role.SUBMITTER)
    job_id = generate_id()
    staging_directory = service.store.uploads_directory / job_id
    spec = JobSpec(
        id=job_id,
        source="http",
        model_name=model_name or service.settings.default_model,
        allow_model_fallback=not model_name,
        series_selector=series_selector,
        prompts=prompts,
        staging_directory=staging_directory,
    )
    service.settings.catalogue.find_bundle(spec.model_name)
    await _check_capacity(service, declared_bytes)
    try:
        staging_directory.mkdir()
        limit_bytes = service.settings.limits.upload_bytes
        spool = Spool(service.store, staging_directory / UPLOAD_FILE, limit_bytes=limit_bytes)
        await _write_chunks(chunks, spool)
        await to_thread.run_sync(service.assembler.submitter.submit_job, spec, principal)
    finally:
        erase_path(staging_directory)
    if wait_for_disconnect:
        await _wait_for_first(
            service.job_waiter.wait_for_job(job_id),
            wait_for_disconnect(),
            timeout_seconds=service.settings.http.sync_timeout_seconds,
        )
    return await to_thread.run_sync(get_job, service, principal, job_id)


async def store_instances(
    service: Service,
    principal: Principal,
    chunks: AsyncIterator[bytes | None],
    *,
    declared_bytes: int,
    route_title: str,
    study_instance_uid: str | None,
) -> list[StoreResult]:
    """Store DICOM instances on a route as one transfer, and return the result of each.

    In `chunks`, None ends an instance. With `study_instance_uid`, instances of other studies are
    rejected. Raises `NotFoundError` for an unknown `route_title`.
    """
    require_role(principal, Role.SUBMITTER)
    routes = service.settings.routes_by_title
    if route_title not in routes:
        raise NotFoundError(
            f"There is no such route. There is: {', '.join(routes)}.", code="route_not_found"
        )
    await _check_capacity(service, declared_bytes)
    transfer = Transfer(routes[route_title], "stow-rs", principal)
    receiver = InstanceReceiver(service.assembler, transfer, study_instance_uid=study_instance_uid)
    results, is_complete = [], False
    try:
        async for chunk in chunks:
            if chunk is None:
                results.append(await to_thread.run_sync(receiver.finish_instance))
            else:
                receiver.write(chunk)
        is_complete = True
    finally:
        await to_thread.run_sync(partial(receiver.close, transfer_ok=is_complete))
    return results


async def _check_capacity(service: Service, declared_bytes: int) -> None:
    service.store.check_free_space(declared_bytes)
    await to_thread.run_sync(check_queue_capacity, service)


async def _write_chunks(chunks: AsyncIterator[bytes], spool: Spool) -> None:
    try:
        async for chunk in chunks:
            spool.write(chunk)
        if spool.size == 0:
            raise UnusableInput(
                "The request holds no file. Send a zip as the body or as the field `file`.",
                code="empty_upload",
            )
        await to_thread.run_sync(spool.sync)
    except BaseException:
        spool.discard()
        raise


async def _wait_for_first(*awaitables: Awaitable[object], timeout_seconds: float) -> None:
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
