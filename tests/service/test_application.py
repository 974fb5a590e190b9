"""The application layer, in this process: roles, reason codes and submission."""

import asyncio
import inspect

import httpx
import pytest
from sqlalchemy import event
from sqlalchemy.exc import OperationalError

from oncontour_core.imaging.phantom.writing import encode_file
from oncontour_core.imaging.structures.labels import StructureSet
from oncontour_core.jobs import audit
from oncontour_core.jobs.data_directory import UPLOAD_FILE
from oncontour_core.jobs.leases import LeaseMonitor
from oncontour_core.jobs.principals import Principal, Role
from oncontour_core.jobs.store import Store
from oncontour_service.application import jobs, quality, results, system, uploads, viewing
from oncontour_service.application.errors import AccessDeniedError, ConflictError
from oncontour_service.application.service import Service
from oncontour_service.gateway.app import create_app
from oncontour_service.intake.pending_series import Transfer
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.intake.structure_sets import process_structure_set
from oncontour_service.settings import ServiceSettings
from tests.support import scans
from tests.support.errors import raises_code
from tests.support.jobs import submit_job
from tests.support.structure_sets import make_approved_rtstruct

ADMIN = Principal.from_api_key("admin", "127.0.0.1")
REQUIRED_ROLES = {
    Role.SUBMITTER: "segment_zip store_instances",
    Role.VIEWER: "list_jobs get_job download_rtstruct download_nifti download_seg open_views "
    "read_view_slice get_quality export_quality_csv list_models get_model_card list_routes "
    "list_model_changes list_workers list_alerts render_metrics",
    Role.CLINICIAN: "resend_result rate_job rerun_job score_structure_set",
    Role.ADMIN: "delete_job list_audit_entries acknowledge_model echo_destination",
}
OPERATIONS = {
    name: function
    for module in (jobs, quality, results, system, uploads, viewing)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if function.__module__ == module.__name__
    and not name.startswith("_")
    and "principal" in inspect.signature(function).parameters
}


@pytest.fixture
def enqueued_ids():
    return []


@pytest.fixture
def service(tmp_path, enqueued_ids):
    settings = ServiceSettings(data_dir=tmp_path / "data", min_free_gib=0.01)
    with Store.open(settings) as store:
        yield Service(settings, store, SeriesAssembler(store, settings, enqueued_ids.append))


def send_request(app, method, path, **options):
    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.request(method, f"http://localhost{path}", **options)

    return asyncio.run(send())


def test_every_operation_refuses_a_principal_that_lacks_only_its_role(service):
    roles = {name: role for role, names in REQUIRED_ROLES.items() for name in names.split()}
    assert roles.keys() == OPERATIONS.keys()
    job_id = submit_job(service.store)
    for name, operation in OPERATIONS.items():
        principal = Principal("user", "127.0.0.1", "key", frozenset(Role) - {roles[name]})
        known = {"service": service, "principal": principal, "job_id": job_id}
        arguments = {key: known.get(key) for key in inspect.signature(operation).parameters}
        with raises_code("access_denied", AccessDeniedError):
            if inspect.iscoroutine(result := operation(**arguments)):
                asyncio.run(result)
    assert jobs.get_job(service, ADMIN, job_id).status == "queued"


def test_unfinished_job_is_a_conflict_with_a_specific_code(service):
    job_id = submit_job(service.store)
    with raises_code("job_unfinished", ConflictError):
        jobs.rerun_job(service, ADMIN, job_id, ())
    with raises_code("no_result", ConflictError):
        asyncio.run(viewing.open_views(service, ADMIN, job_id))
    with raises_code("no_rtstruct", ConflictError):
        results.download_rtstruct(service, ADMIN, job_id)


def test_alerts_select_audit_entries_by_code_and_not_by_wording(service):
    with service.store.engine.begin() as connection:
        for action, code in (
            ("set_aside", "not_a_slice"),
            ("set_aside", "description_mismatch"),
            ("not_used", "empty_hint_result"),
            ("not_used", "ambiguous_gtv"),
        ):
            audit.record_entry(connection, "TPS@127.0.0.1", action, None, "any text", code=code)
    alerts = [alert for alert in system.list_alerts(service, ADMIN) if alert.kind == "not_used"]
    assert [(alert.code, alert.title.partition(" from")[0]) for alert in alerts] == [
        ("ambiguous_gtv", "A structure set"),
        ("empty_hint_result", "A hint"),
        ("description_mismatch", "A series"),
    ]


def test_structure_set_with_hint_and_gtv_is_parsed_once(service, tmp_path, monkeypatch):
    dataset = make_approved_rtstruct(scans.make_thorax_slices())
    dataset.StructureSetROISequence[0].ROIName = "AI_HINT"
    (path := tmp_path / "approved.dcm").write_bytes(encode_file(dataset))
    parse, parsed = StructureSet.parse, []
    monkeypatch.setattr(StructureSet, "parse", lambda data: parsed.append(data) or parse(data))
    transfer = Transfer(service.settings.routes_by_title["ONCONTOUR"], "stow-rs", ADMIN)
    assert process_structure_set(service.assembler, transfer, path)
    entries = jobs.list_audit_entries(service, ADMIN, jobs.AuditFilter()).entries
    assert [entry.action for entry in entries] == ["hinted"]
    assert len(list(service.store.pending_approvals_directory.iterdir())) == len(parsed) == 1


def test_job_keeps_its_scan_if_its_commit_succeeds_and_then_raises(service, enqueued_ids):
    def commit_and_lose_connection(connection):
        connection.connection.commit()
        raise OperationalError(None, None, ConnectionError())

    store, app = service.store, create_app(service)
    event.listen(store.engine, "commit", commit_and_lose_connection)
    response = send_request(app, "POST", "/segment", content=b"scan")
    event.remove(store.engine, "commit", commit_and_lose_connection)
    assert (response.status_code, response.json()["code"]) == (503, "storage_unavailable")
    assert enqueued_ids == []
    (job_id,) = LeaseMonitor(store, timeout_seconds=0).requeue_stale_jobs()
    assert (store.get_scan_directory(job_id) / UPLOAD_FILE).read_bytes() == b"scan"
