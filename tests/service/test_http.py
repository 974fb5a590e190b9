import gzip
import io
from concurrent.futures import ThreadPoolExecutor

import nibabel
import pydicom
import pytest
from openapi_spec_validator import validate

from oncontour_core.imaging.phantom.thorax import LESION_CENTRE_MM
from oncontour_core.imaging.structures.reading import read_rois
from tests.support import scans
from tests.support.environment import wait_until
from tests.support.service import Service, get_roi_names

PATIENT_NAME = "Secret<b>^Person"


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database):
    with Service(tmp_path_factory.mktemp("http"), new_database()) as running:
        yield running


@pytest.fixture(scope="module")
def slices():
    return scans.make_thorax_slices(PatientName=PATIENT_NAME, PatientID="SECRET-7")


@pytest.fixture(scope="module")
def job(service, slices):
    response = service.http.post(
        "/segment", files={"file": ("../../scan.zip", scans.encode_zip(slices))}
    )
    assert response.status_code == 200, response.text
    assert response.headers["location"] == f"/jobs/{response.json()['id']}"
    return response.json()


def assert_problem(response, status, code, detail=""):
    assert response.status_code == status
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code)
    assert detail in problem["detail"]


def test_job_has_lesion_timing_and_model(service, job):
    (lesion,) = job["structures"]
    assert (job["status"], job["qa"]["verdict"], lesion["side"]) == ("contoured", "pass", "right")
    assert lesion["centre_mm"] == pytest.approx(LESION_CENTRE_MM, abs=3)
    assert list(job["timing"]) == [
        "read",
        "prepare",
        "windows",
        "clean_up",
        "check",
        "write",
        "total",
    ]
    (model,) = service.http.get("/models").json()
    assert (model["name"], model["sha256"]) == (job["model"]["name"], job["model"]["sha256"])
    assert service.get_job(job["id"]) == job


def test_every_format_holds_the_same_lesion(service, job, slices):
    rtstruct, nifti, seg = (
        service.http.get(f"/jobs/{job['id']}/{kind}").content
        for kind in ("rtstruct", "nifti", "seg")
    )
    (roi,) = read_rois(rtstruct, scans.read_series_from_files(slices))
    assert roi.mask.volume_cc == pytest.approx(job["structures"][0]["volume_cc"], abs=0.01)
    assert (
        nibabel.Nifti1Image.from_bytes(gzip.decompress(nifti)).get_fdata().sum()
        == roi.mask.voxels.sum()
    )
    assert pydicom.dcmread(io.BytesIO(seg)).pixel_array.sum() == roi.mask.voxels.sum()


def test_accept_dicom_returns_the_rtstruct(service):
    content = scans.encode_zip(scans.make_thorax_slices(lesion=False))
    response = service.http.post(
        "/segment", content=content, headers={"Accept": "application/dicom"}
    )
    assert response.headers["content-type"] == "application/dicom"
    assert get_roi_names(pydicom.dcmread(io.BytesIO(response.content))) == ["AI_NONE_FOUND"]
    assert service.http.get(response.headers["location"]).json()["status"] == "nothing_found"


def test_accept_quality_values_select_json(service, slices):
    accept = {"Accept": "application/json, application/dicom; q=0.5"}
    response = service.http.post("/segment", content=scans.encode_zip(slices[:-1]), headers=accept)
    assert response.json()["has_rtstruct"]
    service.http.delete(response.headers["location"]).raise_for_status()


def test_refused_scan_returns_a_problem_with_the_job(service, slices):
    response = service.http.post("/segment", content=scans.encode_zip(slices[:20] + slices[22:]))
    assert_problem(response, 422, "missing_slices", "2 slices are missing")
    job = response.json()["job"]
    assert job["status"] == "refused"
    assert_problem(service.http.get(f"/jobs/{job['id']}/rtstruct"), 409, "no_rtstruct", "refused")


def test_series_parameter_selects_one_of_several_series(service, slices):
    content = scans.encode_zip([*slices, *scans.make_thorax_slices(lesion=False, SeriesNumber=2)])
    assert_problem(
        service.http.post("/segment", content=content), 422, "multiple_patients", "?series="
    )
    assert (
        service.http.post("/segment?series=2", content=content).json()["status"] == "nothing_found"
    )


@pytest.mark.parametrize(
    ("options", "status", "code"),
    [
        ({"content": b""}, 422, "empty_upload"),
        ({"content": b"not a zip"}, 422, "no_images"),
        ({"files": {"scan": b"x"}}, 422, "unexpected_form_field"),
        ({"files": [("file", b"x"), ("file", b"y")]}, 422, "unexpected_form_field"),
        ({"content": b"x", "params": {"model": "../../etc"}}, 422, "model_not_found"),
        ({"content": b"x", "params": {"series": "\0"}}, 422, "invalid_parameter"),
        ({"content": b"x", "params": {"hint": "1,2,3"}}, 422, "unexpected_parameter"),
        ({"content": b"x", "params": {"series": ["1", "2"]}}, 422, "unexpected_parameter"),
        (
            {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}},
            400,
            "missing_boundary",
        ),
        (
            {"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}},
            400,
            "malformed_body",
        ),
        ({"content": b"x", "headers": {"Origin": "https://evil.example"}}, 403, "foreign_origin"),
        ({"content": b"x", "headers": {"Origin": "null"}}, 403, "foreign_origin"),
    ],
)
def test_invalid_upload_returns_a_problem_and_leaves_no_file(service, options, status, code):
    assert_problem(service.http.post("/segment", **options), status, code)
    assert not any((service.data_directory / "uploading").iterdir())


def test_routing_errors_are_problems_with_a_code(service):
    assert_problem(service.http.get("/no-such-path"), 404, "not_found")
    assert_problem(response := service.http.put("/jobs/a"), 405, "method_not_allowed")
    assert response.headers["allow"] == "DELETE, GET"
    assert_problem(service.http.get("/jobs", headers={"Authorization": ""}), 401, "key_required")


def test_request_with_h2c_upgrade_keeps_its_body(service):
    upgrade_headers = {
        "Connection": "Upgrade, HTTP2-Settings",
        "Upgrade": "h2c",
        "HTTP2-Settings": "AA",
    }
    response = service.http.post("/segment", content=b"not a zip", headers=upgrade_headers)
    assert_problem(response, 422, "no_images")


def test_concurrent_uploads_get_their_own_results(service):
    patients = [
        scans.make_thorax_slices(lesion=bool(index % 2), PatientID=f"P{index}")
        for index in range(3)
    ]
    with ThreadPoolExecutor() as pool:
        job_ids = list(pool.map(service.submit_scan, patients))
    for index, job_id in enumerate(job_ids):
        assert service.wait_for_job(job_id)["status"] == (
            "contoured" if index % 2 else "nothing_found"
        )
        result = pydicom.dcmread(io.BytesIO(service.http.get(f"/jobs/{job_id}/rtstruct").content))
        assert (result.PatientID, result.StudyInstanceUID) == (
            f"P{index}",
            patients[index][0].StudyInstanceUID,
        )


def test_paging_and_filters(service, job):
    def list_job_ids(**params):
        return [
            listed_job["id"]
            for listed_job in service.http.get("/jobs", params=params).json()["jobs"]
        ]

    newest_ids = [service.wait_for_job(service.submit_scan({"a": b"x"}))["id"] for _ in range(3)][
        ::-1
    ]
    first_page = service.http.get("/jobs?limit=2").json()
    assert [listed_job["id"] for listed_job in first_page["jobs"]] + list_job_ids(
        limit=1, before=first_page["next"]
    ) == newest_ids
    assert list_job_ids(patient_id="SECRET-7", status="contoured") == [job["id"]]
    assert job["id"] not in list_job_ids(since=job["ended_at"])
    assert job["id"] in list_job_ids(until=job["ended_at"])
    assert list_job_ids(patient_id="' OR 1=1 --") == list_job_ids(source="c-store") == []
    for query in ("limit=0", "status=done", "patient=7", "since=20260131"):
        assert_problem(
            service.http.get(f"/jobs?{query}"), 422, "invalid_parameter", query.partition("=")[0]
        )


def test_delete_erases_all_files_and_is_audited(service):
    job_id = service.wait_for_job(
        service.submit_scan(scans.make_thorax_slices(PatientName="Forget^Me"))
    )["id"]
    service.http.get(f"/jobs/{job_id}/rtstruct")
    assert_problem(service.http.post(f"/jobs/{job_id}/deliveries"), 409, "no_destination")
    assert service.http.delete(f"/jobs/{job_id}").status_code == 204
    assert_problem(service.http.get(f"/jobs/{job_id}"), 404, "job_not_found")
    for path in service.data_directory.rglob("*"):
        assert job_id not in path.name
        assert path.is_dir() or b"Forget^Me" not in path.read_bytes()
    entries = service.http.get("/audit", params={"job_id": job_id}).json()["entries"]
    assert [(entry["actor"], entry["action"]) for entry in entries] == [
        ("local@127.0.0.1", action) for action in ("deleted", "fetched", "sent")
    ]


def test_deleting_a_running_job_leaves_no_files(service, slices):
    job_id = service.submit_scan(slices)
    wait_until(lambda: service.get_job(job_id)["status"] != "queued")
    service.http.delete(f"/jobs/{job_id}").raise_for_status()
    # The worker runs one job at a time, so it has then released the deleted one.
    service.wait_for_job(service.submit_scan({"a": b"x"}))
    assert not list(service.data_directory.rglob(job_id))


def test_the_openapi_document_is_valid_and_its_page_is_self_contained(service, job):
    document = service.http.get("/openapi.json").json()
    validate(document)
    assert set(document["components"]["schemas"]["Job"]["properties"]) == set(job)
    assert "HTTPValidationError" not in document["components"]["schemas"]
    assert "//" not in service.http.get("/docs").text.replace("// `SwaggerUIBundle`", "").replace(
        "<!-- ", ""
    )
    assert service.http.get("/docs/files/swagger-ui-bundle.js").is_success


def test_logs_and_metrics_name_no_patient(service, job):
    service.http.get("/jobs", params={"patient_id": "SECRET-7"})
    service.http.get("/SECRET-7")
    service.http.post("/segment", content=scans.encode_zip({"Secret Person/1.dcm": b"broken"}))
    assert service.get_metric('jobs{status="contoured"}') >= 1
    assert service.get_metric("workers") == 1
    log = service.log.read_text()
    assert job["id"] in log
    assert all(line.startswith("{") for line in log.splitlines())
    assert "secret" not in (log + service.http.get("/metrics").text).lower()
