"""The report on one scan, which every interface returns."""

from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from oncontour_core.errors import OncontourError, UnusableInput


class Status(StrEnum):
    """The state of a job."""

    QUEUED = "queued"
    RUNNING = "running"
    CONTOURED = "contoured"
    NOTHING_FOUND = "nothing_found"
    REFUSED = "refused"
    FAILED = "failed"


class _ReportModel(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Lesion(_ReportModel):
    """The measurements of one connected region."""

    side: Literal["left", "right", "midline"]
    """The patient's, judged from the middle of the body."""
    volume_cc: float
    centre_mm: tuple[float, float, float]
    """In DICOM patient coordinates: x to the left, y to the back, z to the head."""
    confidence: float
    """The Dice to expect, if the model is calibrated; else its mean probability in the lesion."""


class Structure(Lesion):
    """A lesion that is written as an ROI."""

    name: str
    """The ROI name in the structure set."""
    longest_diameter_mm: float
    """In any direction."""
    mean_intensity: float
    """In Hounsfield units for CT."""


class Dropped(Lesion):
    """A candidate that is not written, and why."""

    reason: str


class Reason(_ReportModel):
    """One finding of a QA check."""

    code: Literal[
        "touches_edge",
        "lungs_cut_off",
        "implausible_volume",
        "many_lesions",
        "low_confidence",
        "lossy_compression",
        "metal",
        "large_candidate_dropped",
        "incomplete_series",
        "intensity_projection",
        "model_changed",
        "cut_by_hint",
        "unlike_training_data",
        "input_partial_coverage",
    ]
    message: str
    lesion: int | None = None
    """Its position in `structures`, from 1, where the reason is about one lesion."""


class Qa(_ReportModel):
    """The outcome of the QA checks."""

    verdict: Literal["pass", "check"]
    """`pass` means that no check gave a reason. A clinician still reviews the contour."""
    reasons: list[Reason]
    dropped: list[Dropped]
    """The candidates that postprocessing dropped."""


class ModelIdentity(_ReportModel):
    """The model that ran, and where."""

    name: str
    version: str
    sha256: str
    """Of the bundle's manifest, which holds the hashes of the weights."""
    runtime: str
    device: str
    precision: str


class Scan(_ReportModel):
    """The series that was contoured."""

    patient_id: str
    patient_name: str
    study_instance_uid: str
    series_instance_uid: str
    description: str
    modality: str
    shape_zyx: tuple[int, int, int]
    spacing_zyx_mm: tuple[float, float, float]
    length_mm: float | None = None
    """From the first slice to the last. None in a report of an earlier release."""
    set_aside: dict[str, int]
    """The number of files of each kind that were ignored."""


class InputSeries(_ReportModel):
    """The series that was read for one of the model's inputs."""

    name: str
    """Of the input, in the model's manifest."""
    modality: str
    series_instance_uid: str
    description: str


class Report(_ReportModel):
    """The outcome of one scan."""

    status: Status
    code: str | None = None
    """The cause in snake case, for `refused` and `failed`. None in an earlier release's report."""
    message: str | None = None
    """The cause and the remedy, for `refused` and `failed`."""
    structures: list[Structure] = []
    """Largest first."""
    qa: Qa | None = None
    timing: dict[str, float] = Field(default_factory=dict)
    """Seconds for each stage, and their `total`."""
    model: ModelIdentity | None = None
    scan: Scan | None = None
    """The series on which the structure set is written."""
    inputs: list[InputSeries] = []
    """One for each of the model's inputs, that of `scan` first. Empty in an earlier release's."""
    hint: str | None = None
    """The point or box that selected the lesion, if one was given."""

    @staticmethod
    def from_error(error: OncontourError) -> "Report":
        """Return the `refused` report of an `UnusableInput`, or else a `failed` one."""
        status = Status.REFUSED if isinstance(error, UnusableInput) else Status.FAILED
        # A file name in the message may hold surrogates, which JSON cannot encode.
        message = str(error).encode(errors="replace").decode()
        return Report(status=status, code=error.code, message=message)
