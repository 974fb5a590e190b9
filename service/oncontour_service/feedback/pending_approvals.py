"""Approved structure sets that arrive before their result, as in a whole-patient export.

The C-STORE has been acknowledged, so the file is kept on disk and scored later.
"""

import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from urllib.parse import quote, unquote

from oncontour_core.errors import UnusableInput
from oncontour_core.files import write_atomically
from oncontour_core.imaging.structures.labels import StructureSet, StructureSetSummary
from oncontour_core.jobs import audit, queries
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, UNFINISHED_STATUSES
from oncontour_core.jobs.store import Store
from oncontour_core.logs import get_logger
from oncontour_service.feedback.inheritance import ApprovalInheritance
from oncontour_service.feedback.limits import NotScoredError, submit_serially
from oncontour_service.feedback.matching import list_referenced_jobs, read_gtv_candidates
from oncontour_service.feedback.scoring import score_approval
from oncontour_service.settings import FeedbackSettings

_log = get_logger(__name__)

_SCAN_TIMEOUT_SECONDS = 3600
_OFF_SLICE_MESSAGE = (
    "The structure set's contours do not lie on the scan's slices. Export it again."
)


def score_or_defer_approval(
    store: Store, settings: FeedbackSettings, structure_set: StructureSet, sender: str
) -> None:
    """Score the structure set if its result is ready, or else store its GTV candidates.

    Call it through `submit_serially`. Raises `UnusableInput` if it cannot be scored.
    """
    summary = structure_set.summary
    names = [region.name for region in read_gtv_candidates(structure_set, settings)]
    if settings.require_approved and summary.approval != "APPROVED":
        raise NotScoredError(
            "The structure set is not marked APPROVED. If the planning system never marks "
            "one so, set feedback.require_approved to false.",
            code="not_marked_approved",
        )
    if _is_result_ready(store, summary):
        score_approval(store, settings, structure_set, sender)
    else:
        gtv = structure_set.encode_subset(names)
        store.check_free_space(len(gtv))
        write_atomically(
            store.pending_approvals_directory / f"{time.time_ns()}-{quote(sender, safe='')}.dcm",
            gtv,
        )


class PendingApprovals:
    """The deferred structure sets in `pending_approvals_directory`."""

    def __init__(self, store: Store, settings: FeedbackSettings) -> None:
        self._store = store
        self._settings = settings
        self._summaries: dict[Path, StructureSetSummary] = {}
        self._inheritance = ApprovalInheritance(store, settings)

    def score_ready_approvals(self) -> None:
        """Score deferred structure sets in order of arrival, then later results of approved scans.

        A failure is logged, and does not block the remaining files.
        """
        paths = sorted(self._store.pending_approvals_directory.glob("[0-9]*-*.dcm"))
        self._summaries = {path: self._summaries[path] for path in paths if path in self._summaries}
        for path in paths:
            try:
                submit_serially(partial(self._score_if_ready, path)).result()
            except Exception:
                if path.exists():  # otherwise its patient was deleted meanwhile
                    _log.exception("scoring_failed")
        self._inheritance.score_new_results()

    def _score_if_ready(self, path: Path) -> None:
        store, (nanoseconds, _, quoted_sender) = self._store, path.stem.partition("-")
        received_at, sender = int(nanoseconds) / 1e9, unquote(quoted_sender)
        if path not in self._summaries:
            self._summaries[path] = StructureSet.parse(path.read_bytes()).summary
        summary, deadline = self._summaries[path], received_at + _SCAN_TIMEOUT_SECONDS
        # An upload's patient is unknown until its job ends, so any unfinished job may match.
        if not _is_result_ready(store, summary) and (
            time.time() < deadline or queries.has_unfinished_jobs(store, created_before=deadline)
        ):
            return
        try:
            received_time = datetime.fromtimestamp(received_at, UTC)
            score_approval(
                store,
                self._settings,
                StructureSet.parse(path.read_bytes()),
                sender,
                received_at=received_time,
            )
        except UnusableInput as error:
            reason = str(error) if isinstance(error, NotScoredError) else _OFF_SLICE_MESSAGE
            with store.engine.begin() as connection:
                audit.record_entry(connection, sender, "not_used", None, reason, code=error.code)
        path.unlink(missing_ok=True)


def _is_result_ready(store: Store, summary: StructureSetSummary) -> bool:
    statuses = {row.status for row in list_referenced_jobs(store, summary)}
    return statuses.isdisjoint(UNFINISHED_STATUSES) and not statuses.isdisjoint(SUCCEEDED_STATUSES)
