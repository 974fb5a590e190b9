"""What is scored and charted, and a route's changed model, through a running service."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydicom
import pytest

from oncontour_core.imaging.geometry import Grid, Image, Mask
from oncontour_core.imaging.phantom.writing import ct_slices, encode_file
from oncontour_core.imaging.structures.reading import read_rois
from oncontour_core.imaging.structures.roi import Roi, union
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.jobs import route_models
from oncontour_core.jobs.settings import StoreSettings
from oncontour_core.jobs.store import Store
from oncontour_models.datasets.discovery import discover_cases
from oncontour_models.datasets.selection import CaseSelection
from tests.support import scans
from tests.support.environment import wait_until
from tests.support.patients import CENTRE_MM, MODEL, SHAPE_ZYX, SPACING_ZYX_MM, install_model
from tests.support.service import Service, make_route


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database):
    directory = tmp_path_factory.mktemp("quality")
    install_model(directory / "models")
    settings = {"routes": [make_route(model=MODEL)], "feedback": {"keep_cases": True}}
    settings |= {"models_dir": directory / "models", "default_model": MODEL}
    wrapper_command = ("env", "-u", "ONCONTOUR_MODELS_DIR")
    with Service(directory, new_database(), wrapper_command=wrapper_command, **settings) as running:
        yield running


def make_slices(patient_id):
    """A new series with a lesion of 1.2 cc, which is 5 columns wide."""
    voxels = np.zeros(SHAPE_ZYX, np.int16)
    voxels[3:7, 10:15, 10:15] = 400
    image = Image(voxels, Grid.axial(SHAPE_ZYX, CENTRE_MM, SPACING_ZYX_MM))
    return scans.set_attributes(ct_slices(image), PatientID=patient_id)


def make_approval(slices, result, **shifts):
    """The ROIs of the file `result`, and for each name a copy moved by so many columns."""
    series = scans.read_series_from_files(slices)
    own_rois = read_rois(result, series)
    voxels = union(own_rois, series.grid).voxels
    rois = [
        Roi(name, Mask(np.roll(voxels, shift, axis=2), series.grid))
        for name, shift in shifts.items()
    ]
    dataset = pydicom.dcmread(io.BytesIO(encode_rtstruct(series, own_rois + rois, scans.MODEL)))
    dataset.Manufacturer, dataset.ApprovalStatus = "TPS", "APPROVED"
    return dataset


def send_objects(service, *objects):
    syntaxes = {dataset.file_meta.TransferSyntaxUID for dataset in objects}
    assert service.send_c_store(objects, syntaxes=list(syntaxes)) == {0}


def post_approval(service, dataset):
    return service.http.post("/approvals", content=encode_file(dataset))


def list_charted_job_ids(service):
    (model,) = service.http.get("/quality").json()["models"]
    assert model["cases"] == len(model["charts"][0]["points"])
    return [point["job_id"] for point in model["charts"][0]["points"]]


def test_clinicians_gtv_is_scored_kept_and_survives_reruns(service):
    slices = make_slices("RERUN-1")
    first_id = service.wait_for_job(service.submit_scan(slices))["id"]
    own_result = service.http.get(f"/jobs/{first_id}/rtstruct").content
    (unedited,) = post_approval(service, make_approval(slices, own_result)).json()
    assert unedited["dice"] == 1

    ambiguous = make_approval(slices, own_result, GTV_DrA=1, GTV_DrB=2)
    assert post_approval(service, ambiguous).status_code == 422
    send_objects(service, ambiguous)
    assert "ambiguous_gtv" in service.list_alert_codes()
    assert service.get_job(first_id)["approval"] == unedited

    datasets = [make_approval(slices, own_result, **{name: 2}) for name in ("IGTV", "Herd")]
    with ThreadPoolExecutor() as pool:
        approvals = [
            response.json()[0]
            for response in pool.map(lambda dataset: post_approval(service, dataset), datasets)
        ]
    assert [approval["rois"] for approval in approvals] == [["IGTV"], ["Herd"]]
    assert not any((service.data_directory / "uploading").iterdir())
    dataset = make_approval(slices, own_result, GTVp_6000=2)
    (approval,) = post_approval(service, dataset).json()
    assert approval["dice"] == approvals[0]["dice"] == pytest.approx(0.6)
    charted_ids = list_charted_job_ids(service)

    second_id = service.http.post(f"/jobs/{first_id}/reruns").json()["id"]
    inherited = wait_until(lambda: service.get_job(second_id)["approval"])
    assert inherited == approval | {"job_id": second_id}
    post_approval(service, dataset).raise_for_status()
    assert list_charted_job_ids(service) == [*charted_ids[:-1], second_id]
    assert service.http.get("/quality.csv").text.count("RERUN-1") == 1
    entries = discover_cases(CaseSelection(service.data_directory / "approved", "CT")).entries
    assert [entry.rois for entry in entries if entry.patient == "RERUN-1"] == [("GTVp_6000",)]
    service.http.delete(f"/jobs/{second_id}").raise_for_status()
    assert list_charted_job_ids(service) == charted_ids


def test_changed_model_raises_alarm_and_marks_results_until_acknowledged(service):
    def list_alarms():
        return [
            alert for alert in service.http.get("/attention").json() if alert["kind"] == "model"
        ]

    def list_reason_codes():
        send_objects(service, *(slices := make_slices("MODEL-1")))
        job = service.wait_for_series_job(slices)
        codes = [reason["code"] for reason in job["qa"]["reasons"]]
        assert job["structures"][0]["name"].endswith("_CHECK") == ("model_changed" in codes)
        return codes

    def acknowledge(sha256):
        query = {"route": "ONCONTOUR", "model_sha256": sha256}
        return service.http.post("/routes/acknowledge", params=query).status_code

    assert list_alarms() == []
    previous = route_models.ModelVersion(name=MODEL, version="0", sha256="0" * 64)
    locations = {key: service.settings.get(key) for key in ("data_dir", "database_url")}
    with Store.open(StoreSettings(**locations)) as store:
        route_models.acknowledge_model(store, "ONCONTOUR", previous, "test")
    assert [(alarm["level"], alarm["code"]) for alarm in list_alarms()] == [
        ("alarm", "model_changed")
    ]
    assert "model_changed" in list_reason_codes()
    (change,) = service.http.get("/routes/model-changes").json()
    assert (acknowledge("1" * 64), len(list_alarms())) == (409, 1)
    assert (acknowledge(change["installed"]["sha256"]), list_alarms()) == (200, [])
    assert "model_changed" not in list_reason_codes()
