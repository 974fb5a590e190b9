"""Turning a series that has stopped arriving into a job, unless it repeats the current one."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.completeness import may_lack_slices
from oncontour_core.imaging.dicom.series import read_series
from oncontour_core.imaging.dicom.sources import open_sources
from oncontour_core.imaging.prompts import Prompts, find_location
from oncontour_core.jobs import audit, deliveries, incoming_series
from oncontour_core.jobs.data_directory import create_directory, erase_path
from oncontour_core.jobs.incoming_series import IncomingSeries
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.prompts import PromptKey, find_new_hint, has_prompt_key
from oncontour_core.jobs.records import JobRow, RejectionCode
from oncontour_core.jobs.series_summary import SeriesSummary, read_series_summary
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.supersession import may_have_contour
from oncontour_core.limits import Limits
from oncontour_core.report import Status
from oncontour_service.intake.exports import StoredImage, list_positions, merge_exports, read_image
from oncontour_service.intake.history import SeriesHistory, load_history
from oncontour_service.intake.instances import (
    MISSING_MARKER_SUFFIX,
    list_image_paths,
    list_missing_uid_hashes,
)
from oncontour_service.intake.submission import JobSpec, JobSubmitter
from oncontour_service.settings import Route

_REJECTION_MESSAGES: dict[RejectionCode, str] = {
    "transfer_interrupted": (
        "The transfer of the series broke off, or an image was turned away, and no resend "
        "followed. Slices may be missing. Send the complete series again."
    ),
    "partial_export": (
        "Part of the series came again with other pixels or positions, and the rest did not "
        "follow. Two exports are never combined. Send the complete series again."
    ),
    "patient_mismatch": (
        "The images of the series disagree on the patient or the study. "
        "Export the series again, on its own."
    ),
}
_HINT_OUTSIDE_MESSAGE = (
    "Its AI_HINT lies outside a scan that already has a result, which stands. "
    "Place the point in the tumour, and export it again."
)


@dataclass(frozen=True)
class SubmissionPlan:
    """The job that a series would become now. Valid while `SeriesAssembler.lock` is held."""

    history: SeriesHistory
    received: Sequence[StoredImage]
    reused_images: Sequence[StoredImage]
    """The images of the current job that the new one keeps."""
    missing_uid_hashes: set[str]
    """Hashes of the UIDs that the current job lacked, and that are still missing."""
    fingerprint: str
    is_partial_export: bool
    has_same_uids: bool
    """Whether the images have the same SOP Instance UIDs as the current job's."""

    @property
    def is_incomplete(self) -> bool:
        """Whether there is evidence that more slices will follow."""
        current, images = self.history.current, (*self.received, *self.reused_images)
        if not self.received or (current and current.fingerprint == self.fingerprint):
            return False
        is_readable = all(image.positions for image in images)
        return self.is_partial_export or (is_readable and may_lack_slices(list_positions(images)))

    @property
    def rejection_code(self) -> RejectionCode | None:
        """The reason to refuse these images regardless of their content, if any."""
        if self.is_partial_export and not self.reused_images:
            return "partial_export"
        return "transfer_interrupted" if self.missing_uid_hashes else None


def plan_submission(
    store: Store, incoming: IncomingSeries, received: Sequence[StoredImage]
) -> SubmissionPlan:
    """Compare the `received` images with the series' current job. Nothing is written."""
    history = load_history(store, incoming, received)
    earlier_images, was_refused, missing_uid_hashes = [], False, set()
    if current := history.current:
        directory = store.get_scan_directory(current.id)
        by_name = {image.path.name: image for image in received}
        earlier_images = [
            replace(by_name[path.name], path=path) if path.name in by_name else read_image(path)
            for path in list_image_paths(directory)
        ]
        was_refused = current.status == Status.REFUSED and not current.rejection_code
        missing_uid_hashes = list_missing_uid_hashes(directory)
        if not current.series_key:  # an earlier release may have linked in another patient's
            earlier_images = [
                image
                for image in earlier_images
                if image.owner.compute_key(incoming.series_instance_uid) == incoming.series_key
            ]
    merge = merge_exports(received, earlier_images, was_refused=was_refused)
    images = (*received, *merge.reused_images)
    uids = {image.uid_hash for image in images}
    names = " ".join(sorted(image.path.name for image in images))
    return SubmissionPlan(
        history,
        received,
        merge.reused_images,
        missing_uid_hashes=missing_uid_hashes - uids if merge.reused_images else set(),
        fingerprint=hashlib.sha256(names.encode()).hexdigest(),
        is_partial_export=merge.is_partial,
        has_same_uids=uids == {image.uid_hash for image in earlier_images},
    )


def finalise_series(
    submitter: JobSubmitter,
    incoming: IncomingSeries,
    route: Route,
    plan: SubmissionPlan,
    *,
    rejection_code: RejectionCode | None,
) -> str | None:
    """Submit the job for `incoming` and return its ID, or None if the current job remains valid.

    `rejection_code` is the fault of the transfer, if any. Safe to repeat after a crash at any
    point.
    """
    store, current = submitter.store, plan.history.current
    if current and current.id == incoming.id:  # an earlier commit raised, but succeeded
        submitter.enqueue_job(incoming.id)
        return incoming.id
    paths = [image.path for image in (*plan.received, *plan.reused_images)]
    summary = read_series_summary(paths[0], store.settings.limits) if paths else None
    prompts = _select_prompts(store, incoming, plan.history, summary, paths) if summary else ()
    if not paths or (current and _is_result_current(current, plan, prompts, route)):
        _discard_series(store, incoming, route, resent_job=current if plan.received else None)
        return None

    _prepare_scan_directory(store.get_scan_directory(incoming.id), plan)
    predecessor, rejection_code = plan.history.predecessor, rejection_code or plan.rejection_code
    spec = JobSpec(
        id=incoming.id,
        source=incoming.source,
        model_name=route.model,
        model_sha256=route.model_sha256,
        route=incoming.route,
        prompts=prompts,
        series_instance_uid=incoming.series_instance_uid,
        series_key=incoming.series_key,
        fingerprint=plan.fingerprint,
        rejection_code=rejection_code,
        rejection_reason=_REJECTION_MESSAGES[rejection_code] if rejection_code else None,
        revision=plan.history.newest.revision + 1 if plan.history.newest else 1,
        supersedes=predecessor.id if predecessor else None,
        linked_files=[image.path for image in plan.reused_images],
        destinations=route.destinations,
        series_summary=summary,
        is_provisional=(
            predecessor is not None
            and prompts not in ((), predecessor.prompts)
            and plan.has_same_uids
            and may_have_contour(predecessor)
        ),
    )
    submitter.submit_job(spec, Principal.from_actor(incoming.sender))
    return spec.id


def _discard_series(
    store: Store, incoming: IncomingSeries, route: Route, *, resent_job: JobRow | None
) -> None:
    """Delete `incoming`, and deliver the result of `resent_job` again, if there is one."""
    with store.engine.begin() as connection:
        if incoming_series.delete_incoming_series(connection, incoming.id) and resent_job:
            deliveries.request_deliveries(connection, resent_job.id, route.destinations)
            audit.record_entry(
                connection, incoming.sender, "resend", resent_job.id, "identical images"
            )
    erase_path(store.get_scan_directory(incoming.id))


def _prepare_scan_directory(directory: Path, plan: SubmissionPlan) -> None:
    """Remove the images that a failed submission linked, and mark the missing ones."""
    received_names = {image.path.name for image in plan.received}
    for path in list_image_paths(create_directory(directory)):
        if path.name not in received_names:
            path.unlink()
    for uid_hash in plan.missing_uid_hashes:
        (directory / (uid_hash + MISSING_MARKER_SUFFIX)).touch()


def _select_prompts(
    store: Store,
    incoming: IncomingSeries,
    history: SeriesHistory,
    summary: SeriesSummary,
    paths: list[Path],
) -> Prompts:
    """Return the hint received since the series' newest job, or else the current job's prompts."""
    key = PromptKey(incoming.route, summary.patient_id, summary.frame_of_reference_uid)
    current = history.current
    inherited = current.prompts if current and has_prompt_key(current, key) else ()
    prompts = find_new_hint(store, key, history.newest) or inherited
    # A refusal for such a prompt would supersede a valid result.
    if (
        current
        and prompts != current.prompts
        and current.status not in (Status.REFUSED, Status.FAILED)
        and _is_prompt_outside_scan(prompts, paths, store.settings.limits)
    ):
        with store.engine.begin() as connection:
            audit.record_entry(
                connection,
                incoming.sender,
                "not_used",
                current.id,
                _HINT_OUTSIDE_MESSAGE,
                code="prompt_outside_scan",
            )
        return inherited
    return prompts


def _is_prompt_outside_scan(prompts: Prompts, paths: list[Path], limits: Limits) -> bool:
    """Return False if `prompts` has no location, or `paths` are no readable series."""
    if location := find_location(prompts):
        try:
            with open_sources(tuple(paths), limits) as sources:
                location.check_within_scan(read_series(sources, limits=limits).grid)
        except UnusableInput as error:
            return error.code == "prompt_outside_scan"
    return False


def _is_result_current(job: JobRow, plan: SubmissionPlan, prompts: Prompts, route: Route) -> bool:
    """Return whether `job` remains the series' job, so that no new one is needed."""
    has_same_images = job.fingerprint == plan.fingerprint
    if not plan.received:  # a hint alone cannot repair a transfer or replace erased images
        return prompts == job.prompts or bool(job.rejection_code) or not has_same_images
    return (
        has_same_images
        and prompts == job.prompts
        and (job.model_name, job.model_sha256) == (route.model, route.model_sha256)
        and job.status != Status.FAILED
        and not job.rejection_code
    )
