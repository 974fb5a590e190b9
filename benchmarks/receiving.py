"""Receiving a series from DCMTK's storescu, against pynetdicom's own C-STORE and Orthanc.

python -m benchmarks.receiving

Every receiver syncs each file to disk. The rounds are interleaved, after one that is discarded.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

import oncontour_service.serving  # noqa: F401  (the gateway's modules, for `gc.collect`)
from benchmarks.long_scans import write_long_scan_directory
from benchmarks.receivers import RECEIVERS
from benchmarks.timing import measure_median_seconds
from tests.support import wire
from tests.support.environment import (
    find_free_port,
    is_isolated,
    isolate_command,
    run_in_background,
    run_program,
    wait_for_port,
)
from tests.support.orthanc import run_orthanc

SLICE_COUNT, ROUND_COUNT = 150, 7
IDLE_ASSOCIATION_COUNT, IDLE_SECONDS = 10, 3


def start_receivers(stack: ExitStack, directory: Path) -> dict[str, tuple[psutil.Process, int]]:
    """Start each receiver within `stack`, and return its process and port by name."""
    port = find_free_port()
    stack.enter_context(run_orthanc(directory, port))
    (orthanc,) = [child for child in psutil.Process().children() if child.name() == "Orthanc"]
    receivers = {"Orthanc": (orthanc, port)}
    for name in RECEIVERS:
        (directory / name).mkdir()
        port = find_free_port()
        command = [sys.executable, "-m", "benchmarks.receivers", name, directory / name, port]
        process = stack.enter_context(run_in_background(command, directory / "log"))
        wait_for_port(port)
        receivers[name] = (psutil.Process(process.pid), port)
    return receivers


def measure_transfer(series: Path, receiver: psutil.Process, port: int) -> tuple[float, float]:
    """Send the directory `series`. Return the wall time and the receiver's CPU time, in seconds."""
    options = ["-aec", "ONCONTOUR", "+sd", "127.0.0.1", port, series]
    cpu_before, started = sum(receiver.cpu_times()[:2]), time.perf_counter()
    run_program("storescu", *options, env=os.environ | {"TCP_NODELAY": "1"})
    return time.perf_counter() - started, sum(receiver.cpu_times()[:2]) - cpu_before


def measure_idle_load(receiver: psutil.Process, port: int) -> float:
    """Return the fraction of a core that the receiver uses while open associations send nothing."""
    with ExitStack() as stack:
        for _ in range(IDLE_ASSOCIATION_COUNT):
            scu = stack.enter_context(wire.RawScu(port))
            assert scu.association_response[0] == wire.ACCEPTED
        return receiver.cpu_percent(IDLE_SECONDS) / 100


def main() -> None:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receivers = start_receivers(stack, directory)
        samples = {name: [] for name in receivers}
        for number in range(ROUND_COUNT + 1):
            series = write_long_scan_directory(directory / f"series-{number}", SLICE_COUNT)
            os.sync()
            for name, (process, port) in receivers.items():
                samples[name].append(measure_transfer(series, process, port))
        for name in ("oncontour", "oncontour, polling"):
            load = measure_idle_load(*receivers[name])
            print(f"{name}: {IDLE_ASSOCIATION_COUNT} idle associations use {load:.0%} of a core")
    print(f"| {SLICE_COUNT} slices | Wall, s: median (range) | Receiver's CPU, s: median (range) |")
    for name, rounds in samples.items():
        cells = (
            f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
            for seconds in zip(*rounds[1:], strict=True)
        )
        print(f"| {name} | {' | '.join(cells)} |")
    (seconds,) = measure_median_seconds(gc.collect)
    print(f"pynetdicom's periodic gc.collect() would stop the gateway for {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    if is_isolated():
        main()
    else:
        sys.exit(subprocess.call(isolate_command(sys.executable, "-m", "benchmarks.receiving")))
