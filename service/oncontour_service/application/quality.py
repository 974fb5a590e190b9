"""Scoring approved structure sets, and reporting the agreement over time."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from anyio import to_thread

from oncontour_core.csv_io import encode_csv
from oncontour_core.jobs import reviews
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.records import Approval
from oncontour_core.jobs.store import generate_id
from oncontour_service.application.access import record_access, require_role
from oncontour_service.application.schemas import Download, Quality
from oncontour_service.application.service import Service
from oncontour_service.feedback.control_charts import compute_model_quality
from oncontour_service.feedback.limits import submit_serially
from oncontour_service.feedback.matching import MAX_RTSTRUCT_BYTES, read_structure_set
from oncontour_service.feedback.scoring import score_approval
from oncontour_service.intake.spool import Spool

_CSV_FILENAME = "quality.csv"


async def score_structure_set(
    service: Service, principal: Principal, chunks: AsyncIterator[bytes]
) -> list[Approval]:
    """Score the RT Structure Set in `chunks` against each result that it matches.

    Raises `UnusableInput` if it cannot be scored.
    """
    require_role(principal, Role.CLINICIAN)
    store, settings = service.store, service.settings.feedback
    spool = Spool(store, store.uploads_directory / generate_id(), limit_bytes=MAX_RTSTRUCT_BYTES)
    try:
        async for chunk in chunks:
            await to_thread.run_sync(spool.write, chunk)
        await to_thread.run_sync(spool.flush)
        future = submit_serially(
            lambda: score_approval(store, settings, read_structure_set(spool.path), principal.actor)
        )
        return await asyncio.wrap_future(future)
    finally:
        spool.discard()


def get_quality(service: Service, principal: Principal) -> Quality:
    """Return the control charts of every model version, and the rating counts."""
    require_role(principal, Role.VIEWER)
    baseline_cases = service.settings.feedback.baseline_cases
    return Quality(
        baseline_cases=baseline_cases,
        models=compute_model_quality(service.store, baseline_cases),
        ratings=reviews.count_ratings(service.store),
    )


def export_quality_csv(service: Service, principal: Principal) -> Download:
    """Return a CSV row for each charted result. It names patients, so it is audited."""
    require_role(principal, Role.VIEWER)
    rows = map(_format_csv_row, reviews.iterate_approvals_with_jobs(service.store))
    content = encode_csv([*Approval.model_fields, *reviews.JOB_COLUMNS], rows)
    record_access(service, principal, "exported", None, _CSV_FILENAME)
    return Download(_CSV_FILENAME, content)


def _format_csv_row(row: dict[str, Any]) -> dict[str, Any]:
    received_at = datetime.fromtimestamp(row["received_at"], UTC).isoformat(" ", "seconds")
    return row | {"received_at": received_at, "rois": " + ".join(row["rois"])}
