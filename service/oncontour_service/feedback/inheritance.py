"""An approval is of a scan, so each later result on that scan is scored against it too."""

from functools import partial

from oncontour_core.errors import UnusableInput
from oncontour_core.jobs import audit, queries, reviews
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store
from oncontour_core.logs import get_logger
from oncontour_service.feedback.limits import submit_serially
from oncontour_service.feedback.scoring import inherit_approval
from oncontour_service.settings import FeedbackSettings

_log = get_logger(__name__)

_GEOMETRY_MISMATCH_MESSAGE = (
    "The scan's approved GTV does not fit the images of a later result, which is not scored. "
    "Send the approved structure set again."
)


class ApprovalInheritance:
    """The first pass covers every job, and later passes only those that have ended since."""

    def __init__(self, store: Store, settings: FeedbackSettings) -> None:
        self._store = store
        self._settings = settings
        self._first_number = 0
        self._failed_job_ids: set[str] = set()

    def score_new_results(self) -> None:
        """Score each result that has no approval while an earlier job on its scan has one."""
        next_first_number = reviews.find_first_open_job_number(self._store)
        for job_id in reviews.list_jobs_lacking_approval(self._store, self._first_number):
            if job_id not in self._failed_job_ids:
                try:
                    submit_serially(partial(self._score_job, job_id)).result()
                except Exception:
                    self._failed_job_ids.add(job_id)
                    _log.exception("scoring_failed", job=job_id)
        self._first_number = next_first_number

    def _score_job(self, job_id: str) -> None:
        store = self._store
        if (job := queries.find_row(store, job_id)) is None:
            return
        approvals = reviews.get_approvals_by_job(
            store, [row.id for row in self._list_jobs_on_scan(job)]
        )
        if not approvals or job_id in approvals:  # deleted or approved since the query
            return
        source = max(approvals.values(), key=lambda approval: approval.received_at)
        try:
            inherit_approval(store, self._settings, job, source)
        except UnusableInput as error:
            self._failed_job_ids.add(job_id)
            with store.engine.begin() as connection:
                audit.record_entry(
                    connection,
                    source.sender,
                    "not_used",
                    job_id,
                    _GEOMETRY_MISMATCH_MESSAGE,
                    code=error.code,
                )

    def _list_jobs_on_scan(self, job: JobRow) -> list[JobRow]:
        rows = queries.list_patient_jobs(self._store, job.patient_id or "")
        return [row for row in rows if row.series_instance_uid == job.series_instance_uid]
