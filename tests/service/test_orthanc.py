import io
import sys
from contextlib import ExitStack

import pydicom
import pytest

from tests.support.backends import MODES, create_database, run_postgres
from tests.support.environment import (
    ROOT,
    SHARED_DATA,
    find_free_port,
    is_isolated,
    isolate_command,
    run_program,
    wait_until,
)
from tests.support.orthanc import run_orthanc
from tests.support.service import Service, get_roi_names, make_route


@pytest.mark.shared
@pytest.mark.needs("Orthanc", "network namespaces")
@pytest.mark.parametrize("mode", MODES)
def test_orthanc_exports_patient_and_receives_rtstruct_in_same_study(request, tmp_path, mode):
    if not is_isolated():
        isolated_command = isolate_command(
            sys.executable, "-m", "pytest", "-p", "no:cacheprovider", request.node.nodeid
        )
        assert " 1 passed" in run_program(isolated_command, cwd=ROOT).stdout
        return
    with ExitStack() as stack:
        url = (
            None
            if mode == "one machine"
            else create_database(stack.enter_context(run_postgres()), "jobs")
        )
        port = find_free_port()
        service = stack.enter_context(
            Service(tmp_path, url, routes=[make_route(port=port)], dicom={"quiet_seconds": 0.5})
        )
        modalities = {"oncontour": ["ONCONTOUR", "127.0.0.1", service.dicom_port]}
        tps = stack.enter_context(run_orthanc(tmp_path, port, DicomModalities=modalities))
        tps.post(
            "/instances", content=(SHARED_DATA / "lung-check/LUNG1-003.zip").read_bytes()
        ).raise_for_status()
        (patient,) = tps.get("/patients").json()
        tps.post("/modalities/oncontour/store", content=patient).raise_for_status()

        query = {"Level": "Instance", "Query": {"Manufacturer": "oncontour"}}
        (instance,) = wait_until(lambda: tps.post("/tools/find", json=query).json())
        assert tps.get(f"/instances/{instance}/patient").json()["ID"] == patient
        assert len(tps.get("/studies").json()) == 1
        result = pydicom.dcmread(io.BytesIO(tps.get(f"/instances/{instance}/file").content))
        assert get_roi_names(result)[0].startswith("GTVp^AI")
