"""Hints that a route received in structure sets, stored for the series that they refer to."""

import time
from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, func, insert, select

from oncontour_core.imaging.prompts import Prompts
from oncontour_core.jobs import queries
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.store import Store
from oncontour_core.jobs.tables import hints, jobs


@dataclass(frozen=True, repr=False)
class PromptKey:
    """The route, patient and frame of reference in which a hint's coordinates are valid."""

    route: str
    patient_id: str
    frame_of_reference_uid: str


def save_hint(connection: Connection, key: PromptKey, prompts: Prompts) -> None:
    """Store `prompts` under `key`. An unchanged hint keeps its age, and displaces no later one."""
    if connection.scalar(select(hints.c.prompts).filter_by(**asdict(key))) != prompts:
        last_job_number = connection.scalar(select(func.max(jobs.c.number))) or 0
        connection.execute(delete(hints).filter_by(**asdict(key)))
        connection.execute(
            insert(hints).values(
                **asdict(key),
                prompts=prompts,
                received_at=time.time(),
                last_job_number=last_job_number,
            )
        )


def find_new_hint(store: Store, key: PromptKey, last_job: JobRow | None) -> Prompts:
    """Return the hint under `key`, unless `last_job`, the series' newest, was created after it."""
    query = select(hints.c.prompts).filter_by(**asdict(key))
    if last_job and has_prompt_key(last_job, key):
        query = query.where(hints.c.last_job_number >= last_job.number)
    with store.engine.connect() as connection:
        prompts: Prompts | None = connection.scalar(query)
    return prompts or ()


def has_prompt_key(job: JobRow, key: PromptKey) -> bool:
    """Return whether `job` has the route, the patient and the frame of reference of `key`."""
    return all(getattr(job, name) == value for name, value in asdict(key).items())


def list_jobs_by_prompt_key(store: Store, key: PromptKey) -> list[JobRow]:
    """Return the jobs that have `key`, newest first."""
    return [
        job for job in queries.list_patient_jobs(store, key.patient_id) if has_prompt_key(job, key)
    ]


def erase_job_hints(connection: Connection, job: JobRow) -> None:
    """Delete the hint under the key of `job`."""
    connection.execute(
        delete(hints).filter_by(
            route=job.route,
            patient_id=job.patient_id,
            frame_of_reference_uid=job.frame_of_reference_uid,
        )
    )
