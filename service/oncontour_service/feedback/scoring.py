"""Scoring results against an approved structure set, from the two files and the scan's grid.

Call these functions through `submit_serially`, which also prevents races between them.
"""

import math
from dataclasses import dataclass
from datetime import UTC, datetime

from oncontour_core.files import write_atomically
from oncontour_core.imaging.geometry import Grid
from oncontour_core.imaging.measures import compare
from oncontour_core.imaging.structures.labels import StructureSet
from oncontour_core.imaging.structures.reading import RoiContours, read_contours
from oncontour_core.jobs import audit, reviews, scans
from oncontour_core.jobs.data_directory import erase_path
from oncontour_core.jobs.records import Approval, JobRow
from oncontour_core.jobs.series_summary import sanitise_text
from oncontour_core.jobs.store import Store
from oncontour_service.feedback import limits, matching
from oncontour_service.feedback.limits import NotScoredError
from oncontour_service.feedback.training_cases import save_training_case
from oncontour_service.settings import FeedbackSettings

_NODAL_ROI_PREFIX = "GTVn"
_NO_GRID_MESSAGE = "The scan was erased before its geometry was put on record."


@dataclass(frozen=True)
class _Provenance:
    sender: str
    received_at: datetime
    marked_approved: bool


def score_approval(
    store: Store,
    settings: FeedbackSettings,
    structure_set: StructureSet,
    sender: str,
    *,
    received_at: datetime | None = None,
) -> list[Approval]:
    """Score and save each result that the structure set matches. Raises `UnusableInput`."""
    summary = structure_set.summary
    candidates = matching.read_gtv_candidates(structure_set, settings)
    provenance = _Provenance(
        sender, received_at or datetime.now(UTC), summary.approval == "APPROVED"
    )
    jobs = matching.list_scorable_jobs(store, summary)
    job_ids = [job.id for job in matching.list_referenced_jobs(store, summary)]
    earlier_approvals = reviews.get_approvals_by_job(store, job_ids).values()
    if not provenance.marked_approved and any(
        approval.marked_approved for approval in earlier_approvals
    ):
        raise NotScoredError(
            "The structure set is not marked APPROVED, and an earlier one was.",
            code="not_marked_approved",
        )
    if received_at and any(approval.received_at > received_at for approval in earlier_approvals):
        raise NotScoredError(
            "A later structure set on the same scan has been scored.", code="approval_outdated"
        )
    grids = {job.id: grid for job in jobs if (grid := scans.get_job_grid(store, job))}
    if not (jobs := [job for job in jobs if job.id in grids]):
        raise NotScoredError(_NO_GRID_MESSAGE, code="images_erased")
    results = {job.id: _read_result(store, job) for job in jobs}
    predictions = [region for result in results.values() for region in result]
    regions = matching.select_gtv_regions(
        candidates, summary, settings, grids[jobs[0].id], predictions
    )
    approvals = [
        _measure_agreement(job, results[job.id], grids[job.id], regions, provenance) for job in jobs
    ]
    gtv_content = structure_set.encode_subset([region.name for region in regions])
    _save_approvals(store, settings, jobs, approvals, gtv_content)
    return approvals


def inherit_approval(
    store: Store, settings: FeedbackSettings, job: JobRow, source: Approval
) -> None:
    """Score `job` against the GTV of `source`, which is another job's approval of the same scan.

    Raises `UnusableInput` if that GTV does not fit the job's images.
    """
    if (grid := scans.get_job_grid(store, job)) is None:
        raise NotScoredError(_NO_GRID_MESSAGE, code="images_erased")
    gtv_content = store.get_approved_rtstruct_path(source.job_id).read_bytes()
    regions = [region for region in read_contours(gtv_content) if region.outlines_mm]
    provenance = _Provenance(source.sender, source.received_at, source.marked_approved)
    approval = _measure_agreement(job, _read_result(store, job), grid, regions, provenance)
    _save_approvals(store, settings, [job], [approval], gtv_content)


def _save_approvals(
    store: Store,
    settings: FeedbackSettings,
    jobs: list[JobRow],
    approvals: list[Approval],
    gtv_content: bytes,
) -> None:
    for approval in approvals:
        write_atomically(store.get_approved_rtstruct_path(approval.job_id), gtv_content)
        with store.engine.begin() as connection:
            reviews.save_approval(connection, approval)
            audit.record_entry(connection, approval.sender, "approved", approval.job_id)
    if settings.retain_cases:
        save_training_case(store, jobs[0], gtv_content)
    if not store.get_results_directory(jobs[0].id).exists():  # the job was deleted meanwhile
        erase_path(store.get_training_case_directory(jobs[0].id))


def _read_result(store: Store, job: JobRow) -> list[RoiContours]:
    return read_contours(store.get_rtstruct_path(job.id, job.attempt).read_bytes())


def _measure_agreement(
    job: JobRow,
    result: list[RoiContours],
    grid: Grid,
    regions: list[RoiContours],
    provenance: _Provenance,
) -> Approval:
    if any(region.frame_of_reference_uid != result[0].frame_of_reference_uid for region in regions):
        raise NotScoredError(
            "The structure set's GTV is in another frame of reference than the scan.",
            code="frame_of_reference_mismatch",
        )
    predictions = [region for region in result if not region.name.startswith(_NODAL_ROI_PREFIX)]
    box = matching.find_box(predictions + regions, grid)
    limits.check_boxes([box])
    reference = matching.fill_gtv(regions, grid, box)
    limits.check_surface(reference)
    agreement = compare(matching.fill_regions(predictions, grid, box), reference)
    model = matching.get_model(job)
    return Approval(
        job_id=job.id,
        received_at=provenance.received_at,
        sender=provenance.sender,
        marked_approved=provenance.marked_approved,
        rois=[sanitise_text(region.name) for region in regions],
        model_name=model.name,
        model_version=model.version,
        model_sha256=model.sha256,
        hinted=matching.is_hinted(job),
        approved_cc=reference.volume_cc,
        dice=agreement.dice,
        surface_dice_2mm=agreement.surface_dice[2.0],
        hd95_mm=agreement.hd95_mm if math.isfinite(agreement.hd95_mm) else None,
        added_path_length_mm=agreement.added_path_length_mm,
        volume_difference_cc=agreement.volume_difference_cc,
    )
