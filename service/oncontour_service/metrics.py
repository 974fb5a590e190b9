"""Prometheus metrics. Labels come from fixed sets and from models, so none can name a patient."""

import statistics
import time
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from oncontour_core.jobs import workers
from oncontour_core.jobs.monitoring import read_queue_statistics
from oncontour_core.jobs.store import Store
from oncontour_service.feedback.control_charts import ModelQuality, list_monitored_models
from oncontour_service.feedback.model_changes import list_model_changes
from oncontour_service.settings import ServiceSettings

_RECENT_JOB_COUNT = 100

_registry = CollectorRegistry()
OBJECT_COUNTER = Counter(
    "oncontour_objects", "DICOM objects received", ["source", "fate"], registry=_registry
)
REJECTION_COUNTER = Counter(
    "oncontour_rejected_callers", "Rejected callers", ["port"], registry=_registry
)
REQUEST_HISTOGRAM = Histogram(
    "oncontour_http_request_seconds", "HTTP requests", ["route", "status"], registry=_registry
)


def render_metrics(store: Store, settings: ServiceSettings, pending_series_count: int) -> bytes:
    """Return all metrics in Prometheus' text format."""
    collectors = (
        _registry,
        _StateCollector(store, settings, pending_series_count),
        _QualityCollector(list_monitored_models(store, settings)),
    )
    return b"".join(map(generate_latest, collectors))


class _QualityCollector(Collector):
    def __init__(self, models: list[ModelQuality]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "version", "sha256", "hinted", "measure"]
        trends, alarms = (
            GaugeMetricFamily(f"oncontour_quality_{name}", description, labels=labels)
            for name, description in (
                ("trend", "Moving average of agreement with approved contours"),
                ("out_of_limits", "1 while that average is outside its control limits"),
            )
        )
        for model in self._models:
            label_values = [model.name, model.version, model.sha256[:12], str(model.hinted).lower()]
            for chart in model.charts:
                alarms.add_metric([*label_values, chart.measure], chart.out_of_limits)
                if chart.points and (trend := chart.points[-1].trend) is not None:
                    trends.add_metric([*label_values, chart.measure], trend)
        yield from (trends, alarms)


class _StateCollector(Collector):
    """Reads the database, so that the gauges cover every worker."""

    def __init__(self, store: Store, settings: ServiceSettings, pending_series_count: int) -> None:
        self._store = store
        self._settings = settings
        self._pending_series_count = pending_series_count

    def collect(self) -> Iterator[Metric]:
        queue = read_queue_statistics(self._store, recent_job_count=_RECENT_JOB_COUNT)
        for name, counts in (("jobs", queue.job_counts), ("deliveries", queue.delivery_counts)):
            yield _make_labelled_gauge(name, f"Stored {name}", "status", counts)
        medians = {stage: statistics.median(times) for stage, times in queue.stage_seconds.items()}
        yield _make_labelled_gauge(
            "stage_seconds", f"Median of the last {_RECENT_JOB_COUNT} jobs", "stage", medians
        )
        for name, description, value in (
            (
                "queue_wait_seconds",
                "Age of the oldest queued job",
                time.time() - queue.oldest_queued_at if queue.oldest_queued_at else 0,
            ),
            ("workers", "Live workers", len(workers.list_live_workers(self._store))),
            (
                "routes_unacknowledged",
                "Routes whose changed model is not acknowledged",
                len(list_model_changes(self._store, self._settings)),
            ),
            ("series_arriving", "Series that are not yet a job", self._pending_series_count),
            ("disk_free_bytes", "Free space in the data directory", self._store.free_bytes),
        ):
            yield GaugeMetricFamily(f"oncontour_{name}", description, value=value)


def _make_labelled_gauge(
    name: str, description: str, label: str, values: Mapping[str, float]
) -> Metric:
    family = GaugeMetricFamily(f"oncontour_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
