"""Selecting a structure set's GTV, and matching the structure set to jobs."""

import io
import zlib
from pathlib import Path

import numpy as np

from oncontour_core.errors import InputTooLargeError
from oncontour_core.imaging.dicom.files import read_header, translate_parse_errors
from oncontour_core.imaging.dicom.sources import SourceFile
from oncontour_core.imaging.geometry import Box, Grid, Mask, is_box_empty
from oncontour_core.imaging.structures.gtv import (
    AmbiguousGtvError,
    GtvRule,
    list_gtv_candidates,
    select_gtv,
)
from oncontour_core.imaging.structures.labels import StructureSet, StructureSetSummary
from oncontour_core.imaging.structures.reading import RoiContours, rasterise_contours
from oncontour_core.jobs import queries
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, JobRow
from oncontour_core.jobs.series_summary import sanitise_text
from oncontour_core.jobs.store import Store
from oncontour_core.report import ModelIdentity
from oncontour_service.feedback.limits import (
    NotScoredError,
    check_boxes,
    check_outlines,
    check_point_count,
)
from oncontour_service.settings import FeedbackSettings

MAX_RTSTRUCT_BYTES = 128 * 2**20

_NO_GTV_MESSAGE = (
    "The structure set has no contoured region that is named or typed as a GTV. "
    "Rename the GTV, or add its name to feedback.gtv_names."
)


def parse_structure_set(content: bytes) -> StructureSet:
    """Parse an RT Structure Set that has at most `MAX_RTSTRUCT_BYTES`, also once inflated.

    Raises `UnusableInput` if it is larger, damaged, or another kind of file.
    """
    file = read_header(
        SourceFile("The structure set", lambda: io.BytesIO(content), lambda: content)
    )
    size = len(content)
    if file and file.syntax.is_transfer_syntax and file.syntax.is_deflated:
        with translate_parse_errors(file.source.name):
            inflater = zlib.decompressobj(-zlib.MAX_WBITS)
            size = len(inflater.decompress(content[file.body_start :], MAX_RTSTRUCT_BYTES + 1))
    if size > MAX_RTSTRUCT_BYTES:
        raise InputTooLargeError(
            f"A structure set may have {MAX_RTSTRUCT_BYTES:,} bytes. Export fewer regions.",
            code="structure_set_too_large",
        )
    if file is None or not (parsed := StructureSet.parse(content)).summary.is_structure_set:
        raise NotScoredError(
            "The file is not an RT Structure Set. Send one, on its own and not zipped.",
            code="not_a_structure_set",
        )
    return parsed


def read_structure_set(path: Path) -> StructureSet:
    """Read the file and apply `parse_structure_set`. Call it through `submit_serially`."""
    with path.open("rb") as file:
        return parse_structure_set(file.read(min(path.stat().st_size, MAX_RTSTRUCT_BYTES + 1)))


def read_gtv_candidates(
    structure_set: StructureSet, settings: FeedbackSettings
) -> list[RoiContours]:
    """Return the contoured ROIs that may be the GTV. Raises `NotScoredError` if there is none."""
    summary = structure_set.summary
    if not summary.reviewed_names:
        raise NotScoredError(
            "The structure set is rejected, or is our own work that nobody has approved. "
            "Approve it, and send it again.",
            code="not_reviewed",
        )
    names = list_gtv_candidates(summary, build_gtv_rule(settings))
    check_point_count(structure_set, names)
    regions = [region for region in structure_set.read_contours(names=names) if region.outlines_mm]
    if not regions:
        raise NotScoredError(_NO_GTV_MESSAGE, code="gtv_not_found")
    return regions


def select_gtv_regions(
    candidates: list[RoiContours],
    summary: StructureSetSummary,
    settings: FeedbackSettings,
    grid: Grid,
    predictions: list[RoiContours],
) -> list[RoiContours]:
    """Return those of `candidates` that are the GTV on `grid`, given the results' `predictions`.

    Raises `NotScoredError` if none is, if the choice is ambiguous, or if they are past a limit.
    """
    boxes = []

    def load_mask(name: str) -> Mask | None:
        if not (regions := [region for region in candidates if region.name == name]):
            return None
        boxes.append(find_box(regions, grid))
        check_boxes(boxes)
        check_outlines(regions, grid)
        return fill_gtv(regions, grid, boxes[-1])

    masks = [mask for region in predictions if (mask := rasterise_contours(region, grid))]
    try:
        names = select_gtv(summary, build_gtv_rule(settings), grid, load_mask, masks)
    except AmbiguousGtvError:
        raise NotScoredError(
            "The structure set's GTV is ambiguous, so nothing was scored: several regions could be "
            "it. Name the right one GTVp and remove its drafts, or list it in feedback.gtv_names.",
            code="ambiguous_gtv",
        ) from None
    if not names:
        raise NotScoredError(_NO_GTV_MESSAGE, code="gtv_not_found")
    return [region for region in candidates if region.name in names]


def build_gtv_rule(settings: FeedbackSettings) -> GtvRule:
    """Return the standard rule, with the site's `gtv_names` and `further_names`."""
    return GtvRule(settings.gtv_names, settings.additional_roi_names)


def find_box(regions: list[RoiContours], grid: Grid) -> Box:
    """Return the box of `grid` around the outlines of `regions`, with a margin of one voxel."""
    outlines_mm = [outline for region in regions for outline in region.outlines_mm]
    return grid.compute_enclosing_box(np.concatenate(outlines_mm), margin=1)


def fill_regions(regions: list[RoiContours], grid: Grid, box: Box) -> Mask:
    """Return the union of `regions` on `box` of `grid`, filling one region at a time."""
    crop = grid.crop(box)
    voxels = np.zeros(crop.shape_zyx, bool)
    for region in regions:
        if mask := rasterise_contours(region, grid):
            voxels[crop.locate_crop(mask.grid)] |= mask.voxels
    return Mask(voxels, crop)


def fill_gtv(regions: list[RoiContours], grid: Grid, box: Box) -> Mask:
    """As `fill_regions`, but raises `NotScoredError` if the union holds no voxel."""
    if not is_box_empty(box):
        mask = fill_regions(regions, grid, box)
        if mask.voxels.any():
            return mask
    raise NotScoredError(
        "The structure set's GTV holds no voxel of the scan.", code="gtv_outside_scan"
    )


def list_referenced_jobs(store: Store, summary: StructureSetSummary) -> list[JobRow]:
    """Return the patient's jobs on a referenced series or else frame of reference, newest first."""
    rows = queries.list_patient_jobs(store, sanitise_text(summary.patient_id))
    if summary.series_instance_uids:
        return [row for row in rows if row.series_instance_uid in summary.series_instance_uids]
    return [row for row in rows if row.frame_of_reference_uid in summary.frame_of_reference_uids]


def list_scorable_jobs(store: Store, summary: StructureSetSummary) -> list[JobRow]:
    """Return each model hash's latest result with a hint and without, newest first.

    A poor result that was rerun with a hint still counts against its model. Raises
    `NotScoredError` if no series matches, or several do.
    """
    rows = [row for row in list_referenced_jobs(store, summary) if row.status in SUCCEEDED_STATUSES]
    if not rows:
        raise NotScoredError(
            "The structure set matches no result by patient ID and series. "
            "Send it after its scan has been contoured, with the UIDs unchanged.",
            code="no_matching_result",
        )
    if len({row.series_instance_uid for row in rows}) > 1:
        raise NotScoredError(
            "The structure set fits several series that have been contoured. "
            "Export it with a reference to the one that it was drawn on.",
            code="ambiguous_series",
        )
    latest: dict[tuple[str, bool], JobRow] = {}
    for row in rows:
        latest.setdefault((get_model(row).sha256, is_hinted(row)), row)
    return list(latest.values())


def get_model(row: JobRow) -> ModelIdentity:
    """Return the model that drew the result of `row`, which must have one."""
    return ModelIdentity.model_validate((row.report or {})["model"])


def is_hinted(row: JobRow) -> bool:
    """Return whether the job's result was drawn with a hint."""
    return bool((row.report or {}).get("hint"))
