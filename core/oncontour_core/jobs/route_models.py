"""The model that each route is acknowledged to run, so that a change of model can be detected."""

from contextlib import suppress

from pydantic import BaseModel, ConfigDict
from sqlalchemy import ColumnElement, insert, select, update
from sqlalchemy.exc import IntegrityError

from oncontour_core.jobs import audit
from oncontour_core.jobs.records import SUCCEEDED_STATUSES, JobRow
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import jobs, route_models


class ModelVersion(BaseModel):
    """A bundle's name, version and manifest hash."""

    model_config = ConfigDict(frozen=True, from_attributes=True)

    name: str
    version: str
    sha256: str


def get_acknowledged_model(store: Store, route: str) -> ModelVersion | None:
    """Return the model on record for the called AE title `route`, if there is one."""
    with store.engine.connect() as connection:
        row = connection.execute(select(route_models).filter_by(route=route)).first()
    return ModelVersion.model_validate(row) if row else None


def record_initial_model(
    store: Store, route: str, model_name: str, installed: ModelVersion | None = None
) -> ModelVersion | None:
    """Return the acknowledged model of `route`, after recording one if it has none.

    That is the model of the route's latest result, else of the latest result of `model_name`,
    else `installed`. A database from before an upgrade thus keeps the model that it last ran.
    """
    if model := get_acknowledged_model(store, route):
        return model
    model = (
        _find_latest_model(store, jobs.c.route == route)
        or _find_latest_model(store, jobs.c.model_name == model_name)
        or installed
    )
    if model is None:
        return None
    # The gateway and a worker may both insert the row. The first one counts.
    with suppress(IntegrityError), store.engine.begin() as connection:
        connection.execute(insert(route_models).values(route=route, **model.model_dump()))
    return get_acknowledged_model(store, route)


def get_acknowledged_sha256(store: Store, job: JobRow) -> str | None:
    """Return the model hash that the result of `job` must have to go unmarked.

    None if any will do: the job has no route, is pinned, or is the first of its model.
    """
    if job.route is None or job.model_sha256:
        return None
    model = record_initial_model(store, job.route, job.model_name)
    return model.sha256 if model else None


def acknowledge_model(store: Store, route: str, model: ModelVersion, actor: str) -> None:
    """Replace the recorded model of `route` with `model`, and audit a change under `actor`."""
    changed = (route_models.c.route == route) & (route_models.c.sha256 != model.sha256)
    statement = update(route_models).where(changed).values(model.model_dump())
    with store.engine.begin() as connection:
        if connection.execute(statement).rowcount:
            detail = f"{route}: {model.name} {model.version}, sha256 {model.sha256}"
            audit.record_entry(connection, actor, "acknowledged_model", None, detail)


def _find_latest_model(store: Store, condition: ColumnElement[bool]) -> ModelVersion | None:
    query = select(jobs.c.report).where(condition, jobs.c.status.in_(SUCCEEDED_STATUSES))
    with store.engine.connect() as connection:
        report = connection.scalar(query.order_by(jobs.c.number.desc()).limit(1))
    model = (report or {}).get("model")
    return ModelVersion.model_validate(model) if model else None
