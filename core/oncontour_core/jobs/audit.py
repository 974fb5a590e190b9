"""The audit trail. Entries remain after their job is deleted, and hold no patient identity."""

import time
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict
from sqlalchemy import Connection, insert, select

from oncontour_core.jobs.tables import audit

Action = Literal[
    "sent",
    "set_aside",
    "hinted",
    "approved",
    "not_used",
    "fetched",
    "viewed",
    "exported",
    "rated",
    "resend",
    "delivered",
    "erased_images",
    "deleted",
    "acknowledged_model",
]

SERVICE_ACTOR = "oncontour"


class Entry(BaseModel):
    """One audited action."""

    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)

    number: int
    at: datetime
    actor: str
    action: Action
    job_id: str | None
    detail: str
    code: str | None
    """The reason for a `set_aside` or `not_used` action, for programs."""


def record_entry(
    connection: Connection,
    actor: str,
    action: Action,
    job_id: str | None,
    detail: str = "",
    *,
    code: str | None = None,
) -> None:
    """Append an entry. `actor` is a `Principal.actor` or `SERVICE_ACTOR`."""
    statement = insert(audit).values(
        at=time.time(), actor=actor, action=action, job_id=job_id, detail=detail
    )
    # A backup is written at its database's own schema revision, which may lack the `code` column.
    connection.execute(statement.values(code=code) if code else statement)


def list_entries(
    connection: Connection, *, job_id: str | None, before: int | None, limit: int
) -> list[Entry]:
    """Return up to `limit` entries with a number below `before`, newest first."""
    query = select(audit).order_by(audit.c.number.desc()).limit(limit)
    if job_id:
        query = query.where(audit.c.job_id == job_id)
    if before:
        query = query.where(audit.c.number < before)
    return [Entry.model_validate(row) for row in connection.execute(query)]
