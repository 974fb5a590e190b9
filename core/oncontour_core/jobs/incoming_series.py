"""Series that are still arriving. A row survives a restart, and its ID becomes the job ID."""

import dataclasses
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select, update

from oncontour_core.jobs.records import Source
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import arrivals, get_row_values


@dataclass(frozen=True)
class IncomingSeries:
    """A row of the `arrivals` table."""

    id: str
    route: str
    series_instance_uid: str
    source: Source
    sender: str
    transfer_ok: bool
    """Whether every transfer so far was released normally, or was completed by a resend."""
    series_key: str | None = None
    """Hash of patient, study and series. None in a row of an earlier release."""


def load_incoming_series(store: Store) -> list[IncomingSeries]:
    """Return every incoming series."""
    with store.engine.connect() as connection:
        return [
            IncomingSeries(**get_row_values(arrivals, row))
            for row in connection.execute(select(arrivals))
        ]


def save_incoming_series(store: Store, incoming: IncomingSeries) -> None:
    """Insert or update the row of `incoming`."""
    values = dataclasses.asdict(incoming)
    with store.engine.begin() as connection:
        existing = update(arrivals).where(arrivals.c.id == incoming.id).values(values)
        if not connection.execute(existing).rowcount:
            connection.execute(insert(arrivals).values(values))


def delete_incoming_series(connection: Connection, incoming_id: str) -> bool:
    """Delete the row with `incoming_id`, and return whether it existed."""
    return bool(connection.execute(delete(arrivals).where(arrivals.c.id == incoming_id)).rowcount)
