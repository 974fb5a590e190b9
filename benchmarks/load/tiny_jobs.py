"""Many tiny jobs from 20 senders, half by HTTP and half by C-STORE, each for its own patient."""

import hashlib
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser
import pydicom

from benchmarks.load.usage import SENDER_COUNT, list_processes, measure_cost
from oncontour_core.imaging.geometry import Grid, Image
from tests.support import models, scans, wire
from tests.support.environment import wait_until
from tests.support.service import PlanningSystem, Service, get_roi_names, make_route

ROUND_COUNT = 5
MAX_GROWTH_MB = 15
EMPTY_JOB_COUNT = 300

THRESHOLD_MODEL_IR = """
<ir_version: 9, opset_import: ["": 18]>
tiny (float[N, 2, D, H, W] image) => (float[N, 2, D, H, W] logits)
<float[2, 2, 1, 1, 1] weight = {0, 0, 40, 0}, float[2] bias = {0, -32}>
{ logits = Conv(image, weight, bias) }
"""


def install_model(directory: Path) -> None:
    weights = onnx.parser.parse_model(THRESHOLD_MODEL_IR).SerializeToString()
    manifest = models.make_model_metadata(site="block", window_zyx=(8, 32, 32)).model_dump(
        mode="json"
    )
    manifest |= {"format": 1, "files": {"model.onnx": hashlib.sha256(weights).hexdigest()}}
    directory.mkdir(parents=True)
    (directory / "model.onnx").write_bytes(weights)
    (directory / "manifest.json").write_text(json.dumps(manifest))


def contour_scan(service: Service, number: int) -> tuple[str, pydicom.Dataset, bytes | None]:
    """Send a scan. Return its patient ID, one slice and, if it went by HTTP, the RTSTRUCT."""
    grid = Grid.axial((6, 32, 32), (0, 0, 0), (3, 2, 2))
    voxels = np.zeros(grid.shape_zyx, np.int16)
    voxels[2:4, 10:20, 8:18] = 600
    slices = scans.set_attributes(scans.ct_slices(Image(voxels, grid)), PatientID=f"P{number}")
    if number % 2:
        accept = {"Accept": "application/dicom"}
        response = service.http.post("/segment", content=scans.encode_zip(slices), headers=accept)
        return f"P{number}", slices[0], response.raise_for_status().content
    with wire.RawScu(service.dicom_port) as scu:
        assert {scu.send_c_store(dataset).Status for dataset in slices} == {0}
        scu.release()
    return f"P{number}", slices[0], None


def run_round(service: Service, tps: PlanningSystem, numbers: range) -> None:
    with (
        ThreadPoolExecutor(SENDER_COUNT // 2) as http_pool,
        ThreadPoolExecutor(SENDER_COUNT // 2) as dicom_pool,
    ):
        futures = [
            (http_pool if n % 2 else dicom_pool).submit(contour_scan, service, n) for n in numbers
        ]
    for patient, image, content in (future.result() for future in futures):
        result = (
            pydicom.dcmread(io.BytesIO(content))
            if content
            else tps.wait_for_rtstructs([image])[0][0]
        )
        assert (result.PatientID, result.StudyInstanceUID) == (patient, image.StudyInstanceUID)
        assert get_roi_names(result)[0].startswith("GTVp^AI")


def measure_resources(service: Service) -> dict[str, tuple[float, int, int]]:
    """Return each process's resident megabytes, file descriptors and threads."""
    return {
        name: (round(process.memory_info().rss / 1e6, 1), process.num_fds(), process.num_threads())
        for name, process in list_processes(service).items()
    }


def check_no_resource_growth(rounds: list[dict[str, tuple[float, int, int]]]) -> None:
    """The first round fills caches. Pools of threads and connections follow the senders."""
    for name, last in rounds[-1].items():
        growth = np.subtract(last, rounds[0][name])
        assert (growth <= (MAX_GROWTH_MB, SENDER_COUNT, SENDER_COUNT)).all(), (
            f"{name} grew by {growth}"
        )


def run_empty_jobs(service: Service) -> None:
    """Each is refused at once, so only the gateway, the database and the queue work."""
    with ThreadPoolExecutor(SENDER_COUNT) as pool:
        responses = pool.map(
            lambda _: service.http.post("/segment", content=b"x"), range(EMPTY_JOB_COUNT)
        )
        assert {response.status_code for response in responses} == {422}


def run_benchmark(directory: Path, database_url: str | None, job_count: int) -> None:
    install_model(directory / "models/test")
    with PlanningSystem().run_scp() as tps:
        settings = {
            "models_dir": directory / "models",
            "default_model": "test",
            "routes": [make_route(port=tps.port, model="test")],
        }
        with Service(directory, database_url, **settings) as service:
            print("| Jobs | Seconds | MB, file handles and threads |")
            rounds, step = [], job_count // ROUND_COUNT
            for start in range(0, step * ROUND_COUNT, step):
                seconds, _ = measure_cost(
                    service, partial(run_round, service, tps, range(start, start + step))
                )
                time.sleep(0.3)  # for the last delivery's threads to end
                rounds.append(measure_resources(service))
                print(f"| {start + step} | {seconds:.1f} | {rounds[-1]} |")
            c_store_count = (step * ROUND_COUNT + 1) // 2
            wait_until(
                lambda: service.get_metric('deliveries{status="delivered"}') == c_store_count
            )
            assert service.get_metric('jobs{status="contoured"}') == step * ROUND_COUNT
            assert "delivery_failed" not in service.log.read_text()
            check_no_resource_growth(rounds)
            seconds, cpu_seconds = measure_cost(service, partial(run_empty_jobs, service))
    cpu_summary = ", ".join(
        f"{name} {1000 * cpu / EMPTY_JOB_COUNT:.1f}" for name, cpu in cpu_seconds.items()
    )
    print(f"\nEmpty jobs: {EMPTY_JOB_COUNT / seconds:.0f} a second. CPU ms for each: {cpu_summary}")
