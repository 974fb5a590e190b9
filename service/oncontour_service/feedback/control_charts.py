"""Control charts of agreement, for each model hash."""

from contextlib import suppress
from datetime import datetime

import numpy as np
from pydantic import BaseModel, ConfigDict

from oncontour_core.errors import UnusableModel
from oncontour_core.jobs import reviews
from oncontour_core.jobs.records import Approval
from oncontour_core.jobs.reviews import Cohort
from oncontour_core.jobs.store import Store
from oncontour_models.bundles.bundle import open_bundle
from oncontour_service.feedback.control_limits import (
    CHARTED_METRICS,
    REFERENCE_CASES,
    REFERENCE_LAG,
    compute_trend,
)
from oncontour_service.settings import ServiceSettings

_MAX_POINT_COUNT = 200


class Point(BaseModel):
    """One case's value, and the trend after it."""

    job_id: str
    at: datetime
    value: float
    trend: float | None


class Chart(BaseModel):
    """The control chart of one agreement metric."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    measure: str
    title: str
    centre: float | None
    """None until the baseline is complete."""
    low: float | None
    high: float | None
    """A limit is None on the side where the measure is better."""
    out_of_limits: bool
    points: list[Point]


class ModelQuality(BaseModel):
    """The control charts of one model hash, with or without hints."""

    name: str
    version: str
    sha256: str
    hinted: bool
    cases: int
    charts: list[Chart]


def compute_model_quality(store: Store, baseline_cases: int) -> list[ModelQuality]:
    """Return the charts of each cohort, with limits once it has `baseline_cases` scans."""
    qualities = (
        _compute_cohort_quality(store, cohort, numbers, baseline_cases)
        for cohort, numbers in reviews.list_charted_numbers(store).items()
    )
    return [quality for quality in qualities if quality]


def _compute_cohort_quality(
    store: Store, cohort: Cohort, numbers: list[int], baseline_cases: int
) -> ModelQuality | None:
    # The cases between the reference and those that are shown have negligible weight in the trend.
    head_count = max(REFERENCE_CASES, baseline_cases) + REFERENCE_LAG
    selected_numbers = numbers[:head_count] + numbers[head_count:][-2 * _MAX_POINT_COUNT :]
    if not (cases := reviews.load_approvals(store, selected_numbers)):  # deleted since the query
        return None
    baseline = cases[:baseline_cases] if len(cases) >= baseline_cases else []
    return ModelQuality(
        name=cases[-1].model_name,
        version=cases[-1].model_version,
        sha256=cohort.model_sha256,
        hinted=cohort.hinted,
        cases=len(numbers),
        charts=[_compute_chart(name, baseline, cases) for name in CHARTED_METRICS],
    )


def _compute_chart(name: str, baseline: list[Approval], cases: list[Approval]) -> Chart:
    """`cases` starts with `baseline`, which is empty until it is complete."""
    points = [
        Point(job_id=case.job_id, at=case.received_at, value=value, trend=None)
        for case in cases
        if (value := getattr(case, name)) is not None
    ]
    centre = low = high = None
    out_of_limits = False
    if (baseline_count := sum(getattr(case, name) is not None for case in baseline)) > 1:
        values = np.array([point.value for point in points])
        trend = compute_trend(values, CHARTED_METRICS[name], baseline_count)
        for point, value in zip(points[baseline_count:], trend.values.tolist(), strict=True):
            point.trend = value
        centre, low, high = trend.centre, trend.low, trend.high
        out_of_limits = bool(trend.is_out_of_limits[-1:].any())
    return Chart(
        measure=name,
        title=CHARTED_METRICS[name].title,
        centre=centre,
        low=low,
        high=high,
        out_of_limits=out_of_limits,
        points=points[-_MAX_POINT_COUNT:],
    )


def list_monitored_models(store: Store, settings: ServiceSettings) -> list[ModelQuality]:
    """Return the charts of installed models only, so that removing a model clears its alarm."""
    installed_hashes = set()
    for bundle_directory in settings.catalogue.list_model_directories().values():
        with suppress(UnusableModel):
            installed_hashes.add(open_bundle(bundle_directory).sha256)
    qualities = compute_model_quality(store, settings.feedback.baseline_cases)
    return [quality for quality in qualities if quality.sha256 in installed_hashes]
