"""The messages between a worker and its inference process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from oncontour_core.imaging.prompts import Prompts
from oncontour_core.imaging.structures.provenance import NO_LINEAGE, Lineage
from oncontour_core.jobs import route_models, supersession
from oncontour_core.jobs.records import JobRow
from oncontour_core.jobs.series_summary import SeriesSummary
from oncontour_core.jobs.store import Store
from oncontour_core.report import Report


@dataclass(frozen=True)
class InferenceRequest:
    """The inputs of the pipeline for one job."""

    scan_path: Path
    model_name: str
    model_sha256: str | None
    series_selector: str | None
    prompts: Prompts = ()
    allow_model_fallback: bool = False
    acknowledged_sha256: str | None = None
    """Of the model that the job's route last acknowledged. A result of another model is marked."""
    lineage: Lineage = NO_LINEAGE

    @classmethod
    def from_job(cls, store: Store, job: JobRow) -> Self:
        """Return the request for `job`, with what the database holds of its route and series."""
        return cls(
            scan_path=store.get_scan_directory(job.id),
            model_name=job.model_name,
            model_sha256=job.model_sha256,
            series_selector=job.series_selector,
            prompts=job.prompts,
            allow_model_fallback=bool(job.allow_model_fallback),
            acknowledged_sha256=route_models.get_acknowledged_sha256(store, job),
            lineage=supersession.load_lineage(store, job),
        )


@dataclass(frozen=True)
class InferenceResponse:
    """The outcome of one attempt at a job."""

    report: Report
    rtstruct: bytes | None
    series_summary: SeriesSummary | None = None
    model_name: str | None = None
    """Of the model that was used, which may be a fallback."""
