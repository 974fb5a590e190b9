import io
import socket
import time
import zipfile

import pydicom
import pytest
from dicomweb_client import DICOMwebClient
from pydicom import uid

from oncontour_core.imaging.phantom.writing import encode_file
from tests.support import scans
from tests.support.environment import (
    SHARED_DATA,
    find_free_port,
    find_program,
    run_in_background,
    run_program,
    wait_until,
)
from tests.support.service import AUTHORIZATION, Service, get_roi_names, make_route
from tests.support.structure_sets import make_hint_rtstruct

SERIES_TIMEOUT_SECONDS = 1.0
DCMTK_PORT = find_free_port()


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_database, tps):
    routes = [
        make_route(port=tps.port),
        make_route("PHASE", port=tps.port, series_description=r"\b50 ?%"),
        make_route("DCMTK", port=DCMTK_PORT),
    ]
    dicom = {"quiet_seconds": SERIES_TIMEOUT_SECONDS, "resend_seconds": 3, "max_retry_seconds": 0.5}
    with Service(
        tmp_path_factory.mktemp("node"), new_database(), routes=routes, dicom=dicom
    ) as running:
        yield running


def wait_until_no_series_pending(service):
    wait_until(lambda: service.get_metric("series_arriving") == 0)


def test_unknown_called_ae_title_is_rejected(service):
    association = service.associate()
    assert association.send_c_echo().Status == 0
    association.release()
    assert service.associate(called_ae_title="OTHER").is_rejected


def test_series_over_many_associations_is_one_job_and_resend_is_idempotent(service, tps):
    slices = scans.make_thorax_slices()
    open_association = service.associate()
    assert open_association.send_c_store(slices[0]).Status == 0
    assert {status for dataset in slices[1:6] for status in service.send_c_store([dataset])} == {0}
    time.sleep(1.5 * SERIES_TIMEOUT_SECONDS)
    assert service.list_series_jobs(slices) == []  # an association is still open for it
    service.send_c_store(slices[6:])
    open_association.release()
    ((result, content),) = tps.wait_for_rtstructs(slices)
    assert get_roi_names(result) == ["GTVp^AI"]

    service.send_c_store(slices[::-1])
    tps.wait_for_rtstructs(slices, 2)
    job = service.wait_for_series_job(slices)
    wait_until(
        lambda: (
            {delivery["status"] for delivery in service.get_job(job["id"])["deliveries"]}
            == {"delivered"}
        )
    )
    assert service.http.post(f"/jobs/{job['id']}/deliveries").status_code == 202
    assert [received for _, received in tps.wait_for_rtstructs(slices, 3)] == [content] * 3
    assert service.http.get(f"/jobs/{job['id']}/rtstruct").content.endswith(content)
    assert [
        (listed["source"], listed["sender"]) for listed in service.list_series_jobs(slices)
    ] == [("c-store", "SCANNER@127.0.0.1")]


def test_late_slices_supersede_first_job_and_reference_it(service, tps):
    slices = scans.make_thorax_slices()
    service.send_c_store(slices[:20] + slices[23:])
    ((error_rtstruct, _),) = tps.wait_for_rtstructs(slices)
    assert get_roi_names(error_rtstruct) == ["AI_REFUSED"]
    assert "3 slices are missing" in error_rtstruct.StructureSetROISequence[0].ROIDescription

    service.send_c_store(slices[20:23])
    result = tps.wait_for_rtstructs(slices, 2)[1][0]
    assert get_roi_names(result) == ["GTVp^AI"]
    assert result.StructureSetLabel == f"{error_rtstruct.StructureSetLabel} v2"
    assert result.StructureSetDescription.startswith(
        f'Supersedes "{error_rtstruct.StructureSetLabel}"'
    )
    (predecessor,) = result.PredecessorStructureSetSequence
    assert predecessor.ReferencedSOPInstanceUID == error_rtstruct.SOPInstanceUID
    first, second = service.list_series_jobs(slices)
    assert (first["superseded_by"], second["supersedes"]) == (second["id"], first["id"])
    assert second["scan"]["shape_zyx"][0] == len(slices)
    assert service.http.post(f"/jobs/{first['id']}/deliveries").status_code == 409


def test_aborted_series_is_refused_after_timeout_and_completed_by_resend(service, tps):
    slices = scans.make_thorax_slices()
    service.send_c_store(slices[:-1], abort=True)
    ((error_rtstruct, _),) = tps.wait_for_rtstructs(slices)
    assert get_roi_names(error_rtstruct) == ["AI_REFUSED"]
    assert "broke off" in service.wait_for_series_job(slices)["message"]
    service.send_c_store(slices[-1:])
    assert service.wait_for_series_job(slices, 2)["status"] == "contoured"


def test_resend_before_timeout_after_abort_gives_one_job(service, tps):
    slices = scans.make_thorax_slices(lesion=False)
    association = service.associate()
    for dataset in slices[:9]:
        association.send_c_store(dataset)
    association.abort()
    time.sleep(0.3)
    service.send_c_store(slices)
    assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["AI_NONE_FOUND"]
    assert len(service.list_series_jobs(slices)) == 1


def test_series_split_between_patients_is_not_delivered_until_resent(service, tps):
    slices = scans.make_thorax_slices()
    misfiled = [
        scans.make_sibling_instance(dataset, PatientID="someone else") for dataset in slices[30:]
    ]
    service.send_c_store([*slices[:30], *misfiled])
    for job in (service.wait_for_series_job(slices, 1), service.wait_for_series_job(slices, 2)):
        assert "disagree on the patient" in job["message"]
        assert [delivery["status"] for delivery in job["deliveries"]] == ["nothing_to_send"]
    service.send_c_store(slices)
    assert [get_roi_names(result) for result, _ in tps.wait_for_rtstructs(slices)] == [["GTVp^AI"]]


def test_one_series_uid_under_two_patients_gives_each_a_result(service, tps):
    slices = scans.make_thorax_slices(PatientID="FIRST")
    service.send_c_store(slices)
    service.send_stow_rs(
        *map(encode_file, scans.set_attributes(slices, PatientID="SECOND"))
    ).raise_for_status()
    results = [result for result, _ in tps.wait_for_rtstructs(slices, 2)]
    assert {result.PatientID for result in results} == {"FIRST", "SECOND"}
    assert [get_roi_names(result) for result in results] == [["GTVp^AI"]] * 2
    assert [job["superseded_by"] for job in service.list_series_jobs(slices)] == [None, None]


def test_other_objects_other_phases_and_own_output_are_ignored(service, tps):
    selected_phase = scans.make_thorax_slices(SeriesDescription="4D 50%")
    other_phase = scans.make_thorax_slices(SeriesDescription="4D 0%")
    private = scans.make_sibling_instance(
        selected_phase[0], SOPClassUID="1.2.246.352.70.1.70", SeriesInstanceUID="1.2.3"
    )
    localiser = scans.make_sibling_instance(
        selected_phase[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    assert service.send_c_store(
        [*other_phase[:3], private, localiser, *selected_phase], called_ae_title="PHASE"
    ) == {0}
    tps.wait_for_rtstructs(selected_phase)
    own_rtstruct = pydicom.dcmread(
        io.BytesIO(
            service.http.get(
                f"/jobs/{service.wait_for_series_job(selected_phase)['id']}/rtstruct"
            ).content
        )
    )
    job_count = len(service.http.get("/jobs").json()["jobs"])
    assert service.send_c_store([own_rtstruct], syntaxes=uid.ImplicitVRLittleEndian) == {0}
    wait_until_no_series_pending(service)
    assert len(service.http.get("/jobs").json()["jobs"]) == job_count
    assert service.list_series_jobs(other_phase) == []
    assert len(list((service.data_directory / "set-aside").glob("*/*.dcm"))) == 6
    details = [entry["detail"] for entry in service.http.get("/audit").json()["entries"]]
    assert (
        f"{other_phase[0].SeriesInstanceUID}: the route's series_description does not match"
        in details
    )


@pytest.mark.parametrize("wait_for_result", [True, False])
def test_late_hint_outside_scan_does_not_supersede_result(service, tps, wait_for_result):
    slices = scans.make_thorax_slices()
    service.send_c_store(slices)
    (job,) = wait_until(lambda: service.list_series_jobs(slices))
    if wait_for_result:
        tps.wait_for_rtstructs(slices)
    service.send_c_store(
        [make_hint_rtstruct(slices, [0, 0, 900])], syntaxes=uid.ImplicitVRLittleEndian
    )
    wait_until_no_series_pending(service)
    assert "AI_HINT lies outside" in service.http.get("/attention").text
    tps.wait_for_rtstructs(slices)
    service.send_c_store(slices)
    assert [get_roi_names(result) for result, _ in tps.wait_for_rtstructs(slices, 2)] == [
        ["GTVp^AI"]
    ] * 2
    assert [listed["id"] for listed in service.list_series_jobs(slices)] == [job["id"]]


def test_delivery_is_retried_after_failure_status(service, tps):
    slices = scans.make_thorax_slices()[:1]
    tps.status = 0xA700
    try:
        service.send_c_store(slices)
        job_id = service.wait_for_series_job(slices)["id"]
        pending_delivery = wait_until(
            lambda: (
                (delivery := service.get_job(job_id)["deliveries"][0])["attempts"] > 1 and delivery
            )
        )
    finally:
        tps.status = 0
    assert (pending_delivery["status"], pending_delivery["error"]) == (
        "pending",
        "The destination answered with status A700.",
    )
    assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["AI_REFUSED"]


def test_lossless_transfer_syntax_is_preferred(service):
    association = service.associate(
        syntaxes=[uid.JPEG2000, uid.JPEGLSLossless, uid.ImplicitVRLittleEndian]
    )
    assert association.accepted_contexts[1].transfer_syntax == [uid.JPEGLSLossless]
    association.release()


def test_stow_rs_from_a_dicomweb_client(service, tps):
    slices = scans.make_thorax_slices()
    datasets = [pydicom.dcmread(io.BytesIO(encode_file(dataset))) for dataset in slices]
    response = DICOMwebClient(
        f"{service.url}/dicomweb/ONCONTOUR", headers=AUTHORIZATION
    ).store_instances(datasets, slices[0].StudyInstanceUID)
    assert len(response.ReferencedSOPSequence) == len(slices)
    assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["GTVp^AI"]
    assert service.wait_for_series_job(slices)["source"] == "stow-rs"


def test_stow_rs_reports_rejected_instances(service):
    plan = encode_file(
        scans.make_sibling_instance(scans.make_thorax_slices()[0], SOPClassUID=uid.RTPlanStorage)
    )
    mixed = service.send_stow_rs(plan, b"junk")
    assert mixed.status_code == 202
    assert pydicom.Dataset.from_json(mixed.json()).OtherFailuresSequence[0].FailureReason == 0xC000
    foreign = service.send_stow_rs(plan, path="ONCONTOUR/studies/1.2.3")
    assert foreign.status_code == 409
    assert len(pydicom.Dataset.from_json(foreign.json()).FailedSOPSequence) == 1
    assert service.send_stow_rs(plan, path="NOWHERE/studies").status_code == 404
    assert service.send_stow_rs(plan, media_type="application/dicom+json").status_code == 415
    assert service.http.post("/dicomweb/ONCONTOUR/studies", content=plan).status_code == 415


@pytest.mark.shared
@pytest.mark.needs("storescu", "storescp", "dciodvfy")
def test_dcmtk_sends_a_real_export_and_receives_its_structure_set(service, tmp_path):
    with zipfile.ZipFile(SHARED_DATA / "lung-check/LUNG1-002.zip") as archive:
        archive.extractall(tmp_path / "export")
    (received_directory := tmp_path / "inbox").mkdir()
    # storescp cannot be told an address, so it is handed a loopback connection, as by inetd.
    with socket.create_server(("127.0.0.1", DCMTK_PORT)) as listener:
        listener.settimeout(120)
        run_program(
            "storescu",
            "-aec",
            "DCMTK",
            "-xt",
            "+sd",
            "+r",
            "127.0.0.1",
            service.dicom_port,
            tmp_path / "export",
        )
        with listener.accept()[0] as connection:
            command = [find_program("storescp"), "--inetd", "-od", received_directory]
            with run_in_background(
                command, tmp_path / "log", stdin=connection, cwd=tmp_path
            ) as storescp:
                storescp.wait(120)
    (path,) = received_directory.iterdir()
    result = pydicom.dcmread(path)
    assert result.PatientID == "LUNG1-002"
    assert get_roi_names(result)[0].startswith("GTVp^AI")
    assert "Error" not in run_program("dciodvfy", path, check=False).stderr
