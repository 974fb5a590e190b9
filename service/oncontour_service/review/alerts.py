"""The alerts of `GET /attention`, each with a reason code and a remedy."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import BaseModel, ConfigDict

from oncontour_core.jobs import audit, deliveries, retention_clock, supersession
from oncontour_core.jobs.series_summary import read_series_summary
from oncontour_core.jobs.store import Store
from oncontour_service import rejections
from oncontour_service.feedback.control_charts import list_monitored_models
from oncontour_service.feedback.model_changes import list_model_changes
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.readiness import find_outages

_RECENT_PERIOD = timedelta(days=1)
_AUDIT_ENTRY_COUNT = 500
_MAX_ALERTS_PER_KIND = 10

_REMEDIATION_BY_CAUSE: dict[rejections.Cause, str] = {
    "address": "If it is yours, add its address to dicom.senders, and restart the service.",
    "tls": "Its TLS handshake failed. Check that it uses TLS, and its certificate.",
    "calling_title": "If it is yours, add its AE title and address to dicom.senders, and restart.",
    "called_title": "It called {called}, which is no route. Have it call one of: {routes}.",
    "busy": "Too many associations were open. Send again, or raise dicom.max_associations.",
    "key": "It sent no API key, or a wrong one. Give it one from http.api_keys or, if that is "
    "not set, the one in data_dir/api-key.",
    "origin": "Its Host or Origin is foreign. If a proxy stands in front, it must pass Host on.",
}


class Notice(BaseModel):
    """An alert."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    kind: Literal["service", "model", "quality", "delivery", "arriving", "rejected", "not_used"]
    code: str
    """The cause in snake case, for programs. For `not_used` it is the audit entry's code."""
    level: Literal["alarm", "warning", "info"]
    title: str
    advice: str
    at: datetime | None = None


def list_alerts(assembler: SeriesAssembler) -> list[Notice]:
    """Return the current alerts. Those about past events cover the last day."""
    return [
        *_list_outage_alerts(assembler),
        *_list_retention_alerts(assembler.store),
        *_list_model_alerts(assembler),
        *_list_quality_alerts(assembler),
        *_list_delivery_alerts(assembler.store),
        *_list_superseded_results(assembler.store),
        *_list_incoming_series_alerts(assembler),
        *_list_rejection_alerts(assembler),
        *_list_unused_object_alerts(assembler.store),
    ]


def _list_outage_alerts(assembler: SeriesAssembler) -> Iterator[Notice]:
    for outage in find_outages(assembler.store, assembler.settings):
        yield Notice(
            kind="service",
            code=outage.code,
            level="alarm",
            title=outage.title,
            advice=outage.remediation,
        )


def _list_retention_alerts(store: Store) -> Iterator[Notice]:
    if paths := store.unerased_paths.copy():
        yield Notice(
            kind="service",
            code="incomplete_erasure",
            level="alarm",
            title="Patients' files cannot be erased",
            advice=f"Give the service's user the right to remove {min(paths)}. "
            "Erasure is retried every minute.",
        )
    retention_seconds = store.settings.image_retention_days * retention_clock.DAY_SECONDS
    skipped_seconds = retention_clock.read_clock(store).get_skipped_seconds(retention_seconds)
    if skipped_seconds > 0:
        yield Notice(
            kind="service",
            code="clock_jump",
            level="info",
            title="The clock jumped, or the service was stopped, for "
            f"{skipped_seconds / retention_clock.DAY_SECONDS:.1f} days",
            advice="That time does not count towards keep_images_days. "
            "Check that the machine's date is right.",
        )


def _list_model_alerts(assembler: SeriesAssembler) -> Iterator[Notice]:
    for change in list_model_changes(assembler.store, assembler.settings):
        previous, current = (
            f"{model.name} {model.version} ({model.sha256[:12]})"
            for model in (change.acknowledged, change.installed)
        )
        yield Notice(
            kind="model",
            code="model_changed",
            level="alarm",
            title=f"The model of {change.route} has changed from {previous} to {current}",
            advice="Its results are marked CHECK. Commission the new model, then acknowledge it "
            "under Models and routes, or pin it with model_sha256.",
        )


def _list_quality_alerts(assembler: SeriesAssembler) -> Iterator[Notice]:
    for model in list_monitored_models(assembler.store, assembler.settings):
        if chart_titles := [chart.title for chart in model.charts if chart.out_of_limits]:
            cohort = f"{model.name} {model.version}{', with hints,' if model.hinted else ''}"
            yield Notice(
                kind="quality",
                code="out_of_control_limits",
                level="alarm",
                title=f"{cohort} has left its control limits: {'; '.join(chart_titles)}",
                advice="Open its latest cases under Quality, and look for a change of scanner, "
                "protocol or contouring practice.",
            )


def _list_delivery_alerts(store: Store) -> Iterator[Notice]:
    for backlog in deliveries.list_backlogs(store):
        yield Notice(
            kind="delivery",
            code="delivery_failing",
            level="warning",
            title=f"{_format_count(backlog.count, 'result')} of {backlog.route} "
            f"cannot reach {backlog.ae_title}",
            advice=f"{backlog.error} Sending is retried. Try C-ECHO under Models and routes.",
        )
    since = (datetime.now(UTC) - _RECENT_PERIOD).timestamp()
    for group in deliveries.list_warnings(store, since=since):
        yield Notice(
            kind="delivery",
            code="delivery_warning",
            level="warning",
            title=f"{group.ae_title} stored {_format_count(group.result_count, 'result')} of "
            f"{group.route} with a warning",
            advice=f"{group.warning} Check the patient and the contours in the planning system.",
            at=datetime.fromtimestamp(group.latest_at, UTC),
        )


def _list_superseded_results(store: Store) -> Iterator[Notice]:
    since = (datetime.now(UTC) - _RECENT_PERIOD).timestamp()
    for job, ae_title in supersession.list_superseded_deliveries(store, since=since)[
        :_MAX_ALERTS_PER_KIND
    ]:
        yield Notice(
            kind="delivery",
            code="delivered_result_superseded",
            level="warning",
            title=f"A result for {job.patient_name} ({job.patient_id}) that {ae_title} received "
            "is superseded",
            advice=f"The earlier structure set on the series {job.description} must be deleted in "
            f"{ae_title}. The later one names it in its description.",
        )


def _list_incoming_series_alerts(assembler: SeriesAssembler) -> Iterator[Notice]:
    dicom = assembler.settings.dicom
    for series, image_count, is_interrupted in assembler.list_pending_series()[
        :_MAX_ALERTS_PER_KIND
    ]:
        summary = None
        with suppress(StopIteration):
            first_path = next(assembler.store.get_scan_directory(series.id).glob("[!.]*.dcm"))
            summary = read_series_summary(first_path, assembler.settings.limits)
        subject = f"{summary.patient_name} ({summary.patient_id})" if summary else "A series"
        code = "series_arriving"
        advice = f"Wait: it is contoured {dicom.series_timeout_seconds:g} s after its last image."
        if is_route_removed := series.route not in assembler.settings.routes_by_title:
            code = "route_removed"
            advice = f"Its route {series.route} is gone. Put that back in the settings."
        elif is_interrupted:
            code = "transfer_interrupted"
            advice = (
                "The transfer broke off. Send the complete series again, or it is refused "
                f"{dicom.resend_timeout_seconds:g} s after the break."
            )
        elif assembler.is_incomplete(series):
            code = "series_incomplete"
            advice = (
                "Slices seem to be missing. Send the rest: it waits "
                f"{assembler.incomplete_timeout_seconds:g} s after its last image."
            )
        yield Notice(
            kind="arriving",
            code=code,
            level="warning" if is_interrupted or is_route_removed else "info",
            title=f"{subject} is arriving from {series.sender}: "
            f"{_format_count(image_count, 'image')} so far",
            advice=advice,
        )


def _list_rejection_alerts(assembler: SeriesAssembler) -> Iterator[Notice]:
    routes = ", ".join(assembler.settings.routes_by_title)
    # DICOM peers first, so that HTTP rejections cannot push them past the limit.
    latest = sorted(
        rejections.list_recent_rejections(), key=lambda pair: pair[0].cause in ("key", "origin")
    )
    for rejection, rejected_at in [pair for pair in latest if _is_recent(pair[1])][
        :_MAX_ALERTS_PER_KIND
    ]:
        yield Notice(
            kind="rejected",
            code=f"rejected_{rejection.cause}",
            level="warning",
            title=f"{rejection.calling or 'A caller'} at {rejection.address} was rejected",
            advice=_REMEDIATION_BY_CAUSE[rejection.cause].format(
                called=rejection.called, routes=routes
            ),
            at=rejected_at,
        )


def _list_unused_object_alerts(store: Store) -> list[Notice]:
    with store.engine.connect() as connection:
        entries = audit.list_entries(connection, job_id=None, before=None, limit=_AUDIT_ENTRY_COUNT)
    alerts: dict[tuple[str, str], Notice] = {}
    for entry in entries:
        code = entry.code or "structure_set_unusable"
        if entry.action == "not_used":
            subject = "A hint" if code == "empty_hint_result" else "A structure set"
            advice = entry.detail
        elif entry.action == "set_aside" and code == "description_mismatch":
            subject = "A series"
            advice = "It does not match the route's series_description. Send the one that does."
        else:
            continue
        if _is_recent(entry.at):
            title = f"{subject} from {entry.actor} was not used"
            alert = Notice(
                kind="not_used", code=code, level="info", title=title, advice=advice, at=entry.at
            )
            alerts.setdefault((title, advice), alert)
    return list(alerts.values())[:_MAX_ALERTS_PER_KIND]


def _is_recent(timestamp: datetime) -> bool:
    return datetime.now(UTC) - timestamp < _RECENT_PERIOD


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
