"""The types that the operations take and return. Class names are the OpenAPI schema names."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from oncontour_core.jobs.audit import Entry
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.queries import JobFilter, Paging, Text
from oncontour_core.jobs.records import UNFINISHED_STATUSES, Approval, Job, Rating
from oncontour_core.jobs.route_models import ModelVersion
from oncontour_core.jobs.workers import LiveWorker
from oncontour_models.bundles.manifest import Task
from oncontour_service.feedback.control_charts import ModelQuality
from oncontour_service.feedback.matching import MAX_RTSTRUCT_BYTES
from oncontour_service.feedback.model_changes import ModelChange
from oncontour_service.intake.instance_receiver import SUCCESS, StoreResult
from oncontour_service.review.alerts import Notice
from oncontour_service.review.cards import Element
from oncontour_service.review.overlays import Views

__all__ = [
    "MAX_RTSTRUCT_BYTES",
    "SUCCESS",
    "UNFINISHED_STATUSES",
    "Approval",
    "AuditFilter",
    "AuditPage",
    "Download",
    "Echo",
    "Element",
    "Job",
    "JobFilter",
    "JobPage",
    "LiveWorker",
    "Model",
    "ModelChange",
    "ModelVersion",
    "Notice",
    "Opinion",
    "Principal",
    "Quality",
    "StoreResult",
    "Text",
    "Views",
]


class JobPage(BaseModel):
    """Jobs, newest first. `next` is the `before` of the following page."""

    jobs: list[Job]
    next: int | None


class AuditFilter(Paging):
    """A page of the audit trail, optionally of one job."""

    job_id: Text | None = None


class AuditPage(BaseModel):
    """Audit entries, newest first. `next` is the `before` of the following page."""

    entries: list[Entry]
    next: int | None


class Opinion(BaseModel):
    """A clinician's rating of a result."""

    model_config = ConfigDict(extra="forbid")

    rating: Rating
    comment: Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")] = ""


class Quality(BaseModel):
    """The control charts, and the count of each rating by model name."""

    baseline_cases: int
    models: list[ModelQuality]
    ratings: dict[str, dict[Rating, int]]


class Model(BaseModel):
    """An installed model."""

    name: str
    version: str
    sha256: str
    licence: str
    default: bool
    task: Task


class Echo(BaseModel):
    """The outcome of a C-ECHO."""

    answered: bool
    error: str | None


@dataclass(frozen=True)
class Download:
    """A file's suggested name and its content."""

    filename: str
    content: bytes
