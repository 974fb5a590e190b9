"""A job's inputs, prompts and sender."""

from sqlalchemy import select

from oncontour_core.imaging.prompts import BoxPrompt, LocationPrompt, PointPrompt
from oncontour_core.jobs import queries, retention, tables, transitions
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.queries import JobFilter
from oncontour_core.report import InputSeries, Report, Scan, Status
from tests.support.jobs import get_job, submit_job


def make_report(modalities_by_uid):
    scan = Scan(
        patient_id="P",
        patient_name="P",
        study_instance_uid="1",
        series_instance_uid=next(iter(modalities_by_uid)),
        description="",
        modality="CT",
        shape_zyx=(1, 1, 1),
        spacing_zyx_mm=(1, 1, 1),
        set_aside={},
    )
    inputs = [
        InputSeries(name=uid, modality=modality, series_instance_uid=uid, description="")
        for uid, modality in modalities_by_uid.items()
    ]
    return Report(status=Status.CONTOURED, scan=scan, inputs=inputs)


def read_inputs(store):
    with store.engine.connect() as connection:
        return sorted(map(tuple, connection.execute(select(tables.job_inputs))))


def find_job_ids(store, series_uid):
    return [job.id for job in queries.list_rows(store, JobFilter(series_instance_uid=series_uid))]


def test_inputs_are_recorded_at_submission_and_from_the_report(store):
    submit_job(store, id="routed", series_instance_uid="1.1")
    submit_job(store, id="upload")
    assert read_inputs(store) == [("routed", "planning", "1.1")]
    job = transitions.claim_job(store, "upload", lease_seconds=60)
    report = make_report({"1.1": "CT", "1.2": "MR", "1.3": "PT"})
    assert transitions.publish_result(store, job, report, b"file")
    assert read_inputs(store)[1:] == [
        ("upload", "pet", "1.3"),
        ("upload", "planning", "1.1"),
        ("upload", "sequence", "1.2"),
    ]
    assert find_job_ids(store, "1.1") == ["upload", "routed"]
    assert find_job_ids(store, "1.2") == ["upload"]
    retention.delete_job(store, job, "test")
    assert read_inputs(store) == [("routed", "planning", "1.1")]


def test_prompts_are_stored_exactly_and_in_order(store):
    location = LocationPrompt((1 / 3, 2, 3), (4, 5, 6))
    prompts = (PointPrompt((1, 2, 3), include=False), location, BoxPrompt(location))
    job_id = submit_job(store, prompts=prompts)
    assert transitions.claim_job(store, job_id, lease_seconds=60).prompts == prompts
    assert get_job(store, job_id).near == "0.333333,2,3:4,5,6"


def test_only_viewers_may_access_jobs_of_other_senders(store):
    anonymous = Principal.from_anonymous("127.0.0.1")
    key_holder = Principal.from_api_key("physics", "127.0.0.1")
    scanner = Principal.from_ae_title("anonymous", "127.0.0.1")
    jobs = [
        queries.find_row(store, submit_job(store, principal=principal, source=source))
        for principal, source in ((anonymous, "http"), (key_holder, "http"), (scanner, "c-store"))
    ]
    assert list(map(anonymous.may_access_job, jobs)) == [True, False, False]
    assert list(map(key_holder.may_access_job, jobs)) == [True, True, True]
    assert list(map(scanner.may_access_job, jobs)) == [False, False, False]


def test_stored_actor_is_restored_when_the_name_has_an_at_sign():
    restored = Principal.from_actor(Principal.from_ae_title("CT@1", "::1").actor)
    assert (restored.name, restored.address, restored.actor) == ("CT@1", "::1", "CT@1@::1")
