"""The series that a job reads, each with its role."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, insert

from oncontour_core.jobs.tables import job_inputs
from oncontour_core.report import Report

InputRole = Literal["planning", "phase", "sequence", "pet"]


class JobInput(NamedTuple):
    """One series of a job. The result is written on the `planning` series."""

    role: InputRole
    series_uid: str


def save_inputs(connection: Connection, job_id: str, inputs: Iterable[JobInput]) -> None:
    """Replace the recorded inputs of a job."""
    connection.execute(delete(job_inputs).filter_by(job_id=job_id))
    for job_input in set(inputs):
        connection.execute(insert(job_inputs).values(job_id=job_id, **job_input._asdict()))


def list_report_inputs(report: Report) -> list[JobInput]:
    """Return the series that `report` names, which are none if no scan was read."""
    if report.scan is None:
        return []
    planning_uid = report.scan.series_instance_uid
    return [JobInput("planning", planning_uid)] + [
        JobInput("pet" if series.modality == "PT" else "sequence", series.series_instance_uid)
        for series in report.inputs
        if series.series_instance_uid != planning_uid
    ]
