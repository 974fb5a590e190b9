"""A job as it is stored, and as users see it."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from oncontour_core.imaging.prompts import Prompts
from oncontour_core.report import Report, Status

Source = Literal["http", "c-store", "stow-rs"]
Rating = Literal["as_is", "minor_edits", "major_edits", "unusable"]
RejectionCode = Literal["transfer_interrupted", "partial_export", "patient_mismatch"]

UNFINISHED_STATUSES = (Status.QUEUED, Status.RUNNING)
SUCCEEDED_STATUSES = (Status.CONTOURED, Status.NOTHING_FOUND)


class DeliveryStatus(StrEnum):
    """The state of a delivery."""

    WAITING = "waiting"
    """The job has not finished."""
    PENDING = "pending"
    DELIVERED = "delivered"
    SUPERSEDED = "superseded"
    NOTHING_TO_SEND = "nothing_to_send"
    """The scan's patient is ambiguous, so no error structure set can be written."""


@dataclass(frozen=True, kw_only=True)
class JobParameters:
    """The columns of a job that its submitter sets."""

    id: str
    source: Source
    model_name: str
    model_sha256: str | None = None
    allow_model_fallback: bool | None = None
    """Whether a model for the scan's modality may replace `model_name`."""
    route: str | None = None
    series_selector: str | None = None
    """The UID, number or description of the series to use."""
    prompts: Prompts = ()
    series_instance_uid: str | None = None
    """Of the planning series. An upload has none until its job has finished."""
    series_key: str | None = None
    """Hash of patient, study and series, for a job on a route."""
    fingerprint: str | None = None
    """Hash of the images, which identifies an identical resend."""
    rejection_code: RejectionCode | None = None
    """The fault of the transfer, if any. The job is then refused without inference."""
    rejection_reason: str | None = None
    """The message for `rejection_code`."""
    revision: int = 1
    supersedes: str | None = None


@dataclass(frozen=True, kw_only=True)
class JobRow(JobParameters):
    """A row of the `jobs` table."""

    number: int
    sender: str
    """`Principal.actor`."""
    status: str
    patient_id: str | None
    patient_name: str | None
    description: str | None
    frame_of_reference_uid: str | None
    search_text: str | None
    """Patient ID, name and series description, case-folded."""
    verdict: str | None
    rating: Rating | None
    comment: str | None
    superseded_by: str | None
    attempt: int
    due_at: float
    """When its lease expires or, while it is queued, when it was last enqueued."""
    lease_seconds: float | None
    """Of the worker that claimed it last."""
    created_at: float
    ended_at: float | None
    report: dict[str, Any] | None
    has_rtstruct: bool
    has_images: bool


class Delivery(BaseModel):
    """The sending of a result to one destination."""

    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)

    ae_title: str
    status: DeliveryStatus
    attempts: int
    error: str | None
    delivered_at: datetime | None
    warning: str | None = None
    """The destination stored the result, but answered with this warning status."""


class Approval(BaseModel):
    """A result against the GTV of the structure set that the clinic sent back."""

    model_config = ConfigDict(frozen=True, from_attributes=True, use_attribute_docstrings=True)

    job_id: str
    received_at: datetime
    sender: str
    marked_approved: bool
    """Whether the file's Approval Status is APPROVED."""
    rois: list[str]
    model_name: str
    model_version: str
    model_sha256: str
    hinted: bool
    approved_cc: float
    dice: float
    surface_dice_2mm: float
    hd95_mm: float | None
    """None where nothing was drawn."""
    added_path_length_mm: float
    volume_difference_cc: float
    """Positive where the automatic contour is the larger."""


class Job(Report):
    """A job with its report, deliveries and review."""

    id: str
    source: Source
    sender: str
    """The API key's name or the calling AE title, and the address."""
    route: str | None
    series_instance_uid: str | None
    patient_id: str | None
    """From the images' headers, like `patient_name` and `description`, even without a `scan`."""
    patient_name: str | None
    description: str | None
    near: str | None
    """The hint that the job was given."""
    created_at: datetime
    ended_at: datetime | None
    attempts: int
    supersedes: str | None
    """The earlier job on this series, which had other images or another hint."""
    superseded_by: str | None
    """The job whose result replaces this one's."""
    has_rtstruct: bool
    has_images: bool
    deliveries: list[Delivery]
    rating: Rating | None
    comment: str | None
    approval: Approval | None
