"""One scan through each interface, from its first byte to the finished structure set.

python -m benchmarks.interfaces
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.long_scans import make_long_scan
from oncontour_core.imaging.phantom.writing import write_zip
from tests.support.environment import ONCONTOUR_COMMAND, run_program, wait_until
from tests.support.service import PlanningSystem, Service, make_route

SERIES_TIMEOUT_SECONDS = 0.2


def time_action(action: Callable[..., object], *arguments: object) -> str:
    started = time.perf_counter()
    action(*arguments)
    return f"{time.perf_counter() - started:.1f}"


def time_command_line(scan: Path) -> str:
    """Return table cells with the seconds from a cold start, and the peak memory in GB."""
    started = time.perf_counter()
    command = [*ONCONTOUR_COMMAND, "segment", str(scan), "-o", f"{scan}.dcm"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - started:.1f} | {usage.ru_maxrss / 1e6:.1f}"


def post_scan(service: Service, scan: Path) -> None:
    with scan.open("rb") as file:
        service.http.post(
            "/segment", content=file, headers={"Accept": "application/dicom"}
        ).raise_for_status()


def send_c_store(service: Service, directory: Path) -> None:
    options = ["-aec", "ONCONTOUR", "+sd", "127.0.0.1", service.dicom_port, directory]
    run_program("storescu", *options, env=os.environ | {"TCP_NODELAY": "1"})


def send_stow_rs(service: Service, directory: Path) -> None:
    files = [map(Path.read_bytes, [path]) for path in directory.iterdir()]  # read as they are sent
    service.send_stow_rs(*files).raise_for_status()


def time_delivery(
    send: Callable[[Service, Path], None], service: Service, tps: PlanningSystem, slice_count: int
) -> str:
    with tempfile.TemporaryDirectory() as temporary_directory:
        for number, dataset in enumerate(make_long_scan(slice_count)):
            dataset.save_as(Path(temporary_directory, f"{number}.dcm"))
        os.sync()
        received_count = len(tps.list_received([dataset]))
        return time_action(
            lambda: (
                send(service, Path(temporary_directory)),
                wait_until(lambda: len(tps.list_received([dataset])) > received_count),
            )
        )


def main() -> None:
    print("| Slices | Command line, s | Its peak, GB | POST, s | C-STORE, s | STOW-RS, s |")
    with tempfile.TemporaryDirectory() as temporary_directory, PlanningSystem().run_scp() as tps:
        settings = {
            "routes": [make_route(port=tps.port)],
            "dicom": {"quiet_seconds": SERIES_TIMEOUT_SECONDS},
        }
        with Service(Path(temporary_directory), **settings) as service:
            for slice_count in (80, 150, 1500):
                scan = write_zip(
                    make_long_scan(slice_count), Path(temporary_directory, f"{slice_count}.zip")
                )
                os.sync()
                cells = [time_command_line(scan), time_action(post_scan, service, scan)]
                cells += [
                    time_delivery(send, service, tps, slice_count)
                    for send in (send_c_store, send_stow_rs)
                ]
                print(f"| {slice_count} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
