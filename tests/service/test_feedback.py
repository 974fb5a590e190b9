"""Hints and approved structure sets, through a running service."""

import io

import pydicom
import pytest

from oncontour_core.csv_io import decode_csv
from oncontour_core.imaging.phantom.thorax import LESION_CENTRE_MM
from oncontour_core.imaging.phantom.writing import encode_file
from oncontour_core.imaging.prompts import format_near, parse_near
from oncontour_core.jobs import retention
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.selection import CaseSelection
from tests.support import scans
from tests.support.environment import wait_until
from tests.support.service import Service, make_route
from tests.support.structure_sets import make_approved_rtstruct, make_hint_rtstruct

POINT = LESION_CENTRE_MM.tolist()
NEAR = format_near(parse_near(POINT))


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database, tps):
    settings = {"routes": [make_route(port=tps.port)], "feedback": {"keep_cases": True}}
    with Service(tmp_path_factory.mktemp("feedback"), new_database(), **settings) as running:
        yield running


def send_objects(service, *objects):
    syntaxes = {dataset.file_meta.TransferSyntaxUID for dataset in objects}
    assert service.send_c_store(objects, syntaxes=list(syntaxes)) == {0}


def post_approval(service, dataset):
    return service.http.post("/approvals", content=encode_file(dataset))


def wait_for_job_hints(service, slices):
    wait_until(lambda: service.get_metric("series_arriving") == 0)
    return [job["near"] for job in service.list_series_jobs(slices)]


def test_a_hint_in_the_query_reaches_the_pipeline_and_bad_text_is_refused(service):
    job = service.wait_for_job(service.submit_scan(scans.make_thorax_slices(), near=NEAR))
    assert (job["near"], job["hint"], job["structures"][0]["side"]) == (NEAR, NEAR, "right")
    response = service.http.post("/segment?near=1,2", content=b"x")
    assert (response.status_code, response.json()["code"]) == (422, "invalid_prompt")
    response = service.http.post(f"/jobs/{job['id']}/reruns?near=0,0,900")
    assert (response.status_code, response.json()["code"]) == (422, "prompt_outside_scan")
    rerun = service.http.post(f"/jobs/{job['id']}/reruns").json()
    assert service.wait_for_job(rerun["id"])["hint"] is None
    assert service.http.post(f"/jobs/{job['id']}/reruns").status_code == 409


@pytest.mark.parametrize("when", ["before", "with"])
def test_hint_sent_before_or_with_the_scan_is_used(service, when):
    slices = scans.make_thorax_slices()
    hint = make_hint_rtstruct(slices, POINT)
    for objects in [[hint], slices] if when == "before" else [[*slices, hint]]:
        send_objects(service, *objects)
    assert service.wait_for_series_job(slices)["hint"] == NEAR
    assert wait_for_job_hints(service, slices) == [NEAR]


def test_a_late_hint_supersedes_once_and_only_for_its_own_patient(service, tps):
    slices = scans.make_thorax_slices()
    send_objects(service, *slices)
    first = service.wait_for_series_job(slices)
    tps.wait_for_rtstructs(slices)
    send_objects(service, make_hint_rtstruct(slices, POINT, PatientID="ANOTHER"))
    assert wait_for_job_hints(service, slices) == [None]
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n%s\r\n--b--\r\n"
    service.http.post(
        "/dicomweb/ONCONTOUR/studies",
        content=body % encode_file(make_hint_rtstruct(slices, POINT)),
        headers={"Content-Type": "multipart/related; boundary=b"},
    ).raise_for_status()
    second = service.wait_for_series_job(slices, 2)
    assert (second["hint"], second["supersedes"]) == (NEAR, first["id"])
    assert tps.wait_for_rtstructs(slices, 2)[1][0].StructureSetLabel.endswith(" v2")
    own_result = service.http.get(f"/jobs/{second['id']}/rtstruct").content
    send_objects(service, pydicom.dcmread(io.BytesIO(own_result)))
    send_objects(service, make_hint_rtstruct(slices, POINT), *slices)
    assert wait_for_job_hints(service, slices) == [None, NEAR]
    assert service.get_job(second["id"])["approval"] is None
    assert [
        approval["hinted"]
        for approval in post_approval(service, make_approved_rtstruct(slices)).json()
    ] == [
        True,
        False,
    ]


def test_an_approved_set_is_scored_kept_for_training_and_deleted_with_its_job(service):
    slices = scans.make_thorax_slices(PatientName="=Forget^Me", PatientID="KEPT-1")
    send_objects(service, *slices)
    job_id = service.wait_for_series_job(slices)["id"]
    send_objects(service, make_approved_rtstruct(slices))
    approval = service.get_job(job_id)["approval"]
    assert (approval["rois"], approval["dice"] > 0.7) == (["GTV-1"], True)
    inventory = discover_cases(
        CaseSelection(service.data_directory / "approved" / job_id, "CT", rois=("*",))
    )
    assert len(inventory.entries) == 1
    export = service.http.get("/quality.csv").content
    assert b",'=Forget^Me," in export
    (row,) = [csv_row for csv_row in decode_csv(export) if csv_row["job_id"] == job_id]
    assert float(row["dice"]) == pytest.approx(approval["dice"], abs=1e-4)
    service.http.get(f"/jobs/{job_id}/views").raise_for_status()
    service.http.delete(f"/jobs/{job_id}").raise_for_status()
    for path in service.data_directory.rglob("*"):
        assert job_id not in path.name
        assert path.is_dir() or b"KEPT-1" not in path.read_bytes()
    assert b"Forget" not in service.http.get("/quality.csv").content


def test_approval_sent_before_its_scan_is_scored_when_the_job_ends(service):
    slices = scans.make_thorax_slices()
    send_objects(
        service,
        make_approved_rtstruct(slices, shift_columns=20),
        make_approved_rtstruct(slices),
        *slices,
    )
    job_id = service.wait_for_series_job(slices)["id"]
    wait_until(lambda: not any((service.data_directory / "waiting").iterdir()))
    approval = service.get_job(job_id)["approval"]
    assert (approval["sender"], approval["dice"] > 0.7) == ("SCANNER@127.0.0.1", True)


def test_approval_without_a_scan_is_reported_and_erased_after_the_timeout(service):
    dataset = make_approved_rtstruct(scans.make_thorax_slices())
    assert b"Heart" in encode_file(dataset)
    send_objects(service, dataset)
    (path,) = (service.data_directory / "waiting").iterdir()
    assert b"Heart" not in path.read_bytes()
    path.rename(path.with_name("1-long%20ago.dcm"))
    wait_until(lambda: not any((service.data_directory / "waiting").iterdir()))
    assert "no_matching_result" in service.list_alert_codes()


def test_unmatched_or_unapproved_structure_set_is_not_scored(service):
    slices = scans.make_thorax_slices()
    job_id = service.wait_for_job(service.submit_scan(slices))["id"]
    own_result = pydicom.dcmread(io.BytesIO(service.http.get(f"/jobs/{job_id}/rtstruct").content))
    other_frame = make_approved_rtstruct(slices)
    other_frame.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "1.2.3"
    for dataset, expected_code in (
        (make_approved_rtstruct(slices, PatientID="ANOTHER"), "no_matching_result"),
        (make_approved_rtstruct(slices, "PTV"), "gtv_not_found"),
        (own_result, "not_reviewed"),
        (other_frame, "frame_of_reference_mismatch"),
        (slices[0], "not_a_structure_set"),
    ):
        assert post_approval(service, dataset).json()["code"] == expected_code
    send_objects(service, make_approved_rtstruct(slices, ApprovalStatus="UNAPPROVED"))
    assert "not_marked_approved" in service.list_alert_codes()
    assert service.get_job(job_id)["approval"] is None


def test_a_refused_scan_is_found_by_its_patient(service):
    slices = scans.make_thorax_slices(PatientName="Müller^Jo", SpecificCharacterSet="ISO_IR 192")
    job = service.wait_for_job(service.submit_scan(slices[:20] + slices[22:]))
    for search, expected_ids in (("jo, MÜLL", [job["id"]]), ("m_ller", []), ("%", [])):
        listed = service.http.get("/jobs", params={"search": search}).json()["jobs"]
        assert [listed_job["id"] for listed_job in listed] == expected_ids
    assert job["status"] == "refused"


def test_scoring_and_both_contours_outlive_the_images(service):
    slices = scans.make_thorax_slices()
    job = service.wait_for_job(service.submit_scan(slices))
    locations = {key: service.settings.get(key) for key in ("data_dir", "database_url")}
    with Store.open(StoreSettings(**locations, keep_images_days=0)) as store:
        retention.erase_expired_data(store)
    assert service.http.get(f"/jobs/{job['id']}/nifti").status_code == 410
    (aligned,), (shifted,) = (
        post_approval(service, make_approved_rtstruct(slices, shift_columns=shift)).json()
        for shift in (0, 20)
    )
    assert (aligned["dice"] > 0.7, shifted["dice"], shifted["hd95_mm"] > 30) == (True, 0, True)
    assert shifted["added_path_length_mm"] > aligned["added_path_length_mm"]
    assert shifted["volume_difference_cc"] == pytest.approx(
        sum(roi["volume_cc"] for roi in job["structures"]) - shifted["approved_cc"], abs=0.05
    )
    overlays = service.http.get(f"/jobs/{job['id']}/views").json()["overlays"]
    assert [overlay["kind"] for overlay in overlays] == ["result", "approved"]
    assert service.http.get(f"/jobs/{job['id']}/views/axial/0").status_code == 410
