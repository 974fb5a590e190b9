"""A structure set that arrives on a route may hold a hint, an approved GTV, both or neither."""

from functools import partial
from pathlib import Path

from oncontour_core.errors import InputTooLargeError, UnusableInput
from oncontour_core.imaging.prompts import format_near, parse_near
from oncontour_core.imaging.structures.labels import StructureSet
from oncontour_core.imaging.structures.reading import HINT_ROI_NAME
from oncontour_core.imaging.structures.roi import match_roi_names
from oncontour_core.jobs import audit
from oncontour_core.jobs.prompts import PromptKey
from oncontour_core.jobs.series_summary import sanitise_text
from oncontour_service.feedback.limits import NotScoredError, check_point_count, submit_serially
from oncontour_service.feedback.matching import read_structure_set
from oncontour_service.feedback.pending_approvals import score_or_defer_approval
from oncontour_service.intake.pending_series import Transfer
from oncontour_service.intake.series_assembler import SeriesAssembler

_MAX_FRAME_COUNT = 8
_UNUSABLE_MESSAGE = (
    "The structure set is damaged, its AI_HINT is unusable, or its contours do not lie on the "
    "scan's slices. Export it again."
)


def process_structure_set(assembler: SeriesAssembler, transfer: Transfer, path: Path) -> bool:
    """Apply the file's hints, score or defer its GTV, and return whether either was used.

    An unusable file is audited and raises nothing, so that it does not fail its transfer. The
    caller must not hold `assembler.lock`.
    """
    return submit_serially(partial(_process_file, assembler, transfer, path)).result()


def _process_file(assembler: SeriesAssembler, transfer: Transfer, path: Path) -> bool:
    has_hint = is_approved = False
    try:
        structure_set = read_structure_set(path)
        has_hint = _apply_hints(assembler, transfer, structure_set)
        is_approved = structure_set.summary.approval == "APPROVED"
        if not structure_set.summary.reviewed_names:  # such as a result of this service
            return has_hint
        settings = assembler.settings.feedback
        score_or_defer_approval(assembler.store, settings, structure_set, transfer.sender)
    except UnusableInput as error:
        if is_approved or not has_hint:
            reason, code = _UNUSABLE_MESSAGE, "structure_set_unusable"
            if isinstance(error, NotScoredError | InputTooLargeError):
                reason, code = str(error), error.code
            with assembler.store.engine.begin() as connection:
                audit.record_entry(connection, transfer.sender, "not_used", None, reason, code=code)
        return has_hint
    return True


def _apply_hints(
    assembler: SeriesAssembler, transfer: Transfer, structure_set: StructureSet
) -> bool:
    """Apply the hint of each frame of reference that has one, and return whether there was any."""
    summary = structure_set.summary
    frame_uids = summary.frame_of_reference_uids
    if len(frame_uids) > _MAX_FRAME_COUNT:
        raise NotScoredError(
            f"A structure set may name {_MAX_FRAME_COUNT} frames of reference.",
            code="too_many_frames_of_reference",
        )
    if not (hint_names := match_roi_names(summary.names, [HINT_ROI_NAME])):
        return False
    check_point_count(structure_set, hint_names)
    hints = {uid: hint for uid in frame_uids if (hint := structure_set.read_hint(uid))}
    for frame_uid, hint in hints.items():
        key = PromptKey(
            transfer.route.called_ae_title,
            sanitise_text(summary.patient_id),
            sanitise_text(frame_uid),
        )
        # Rounded as in `near`, so that a hint that is exported again equals the stored one.
        assembler.apply_hint(transfer, key, parse_near(format_near([hint])))
    return bool(hints)
