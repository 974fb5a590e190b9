"""What a real scan costs by each protocol, and 20 of them at once."""

import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.interfaces import post_scan, send_c_store, send_stow_rs
from benchmarks.load.usage import SENDER_COUNT, get_peak_megabytes, measure_cost, measure_disk_bytes
from benchmarks.long_scans import make_long_scan, write_long_scan_directory
from oncontour_core.imaging.phantom.writing import write_zip
from tests.support.environment import wait_until
from tests.support.service import PlanningSystem, Service, make_route

SLICE_COUNT, SCANS_PER_PROTOCOL, IDLE_SECONDS = 150, 2, 3


def contour_scans(service: Service, sends: list[Callable[[], None]], *, concurrency: int) -> None:
    """Send, and wait for every delivery. It reads the log, since polling would cost CPU time."""

    def count_events(event: str) -> int:
        return service.log.read_text().count(event)

    expected_count = count_events('"contoured"') + len(sends)
    with ThreadPoolExecutor(concurrency) as pool:
        list(pool.map(lambda send: send(), sends))
    wait_until(lambda: count_events('"contoured"') == expected_count, 900)
    wait_until(lambda: count_events('"delivered"') == count_events('"series_received"'))


def measure_database_bytes_per_job(path: Path) -> float:
    """Return the bytes of all rows and indexes for each job, without the pages' free space."""
    with closing(sqlite3.connect(path)) as connection:
        used = "SELECT sum(pgsize - unused) FROM dbstat WHERE name != 'sqlite_schema'"
        return connection.execute(f"SELECT ({used}) / count(*) FROM jobs").fetchone()[0]


def run_benchmark(directory: Path) -> None:
    archive = write_zip(make_long_scan(SLICE_COUNT), directory / "scan.zip")
    names = map(str, range(2 * SCANS_PER_PROTOCOL + SENDER_COUNT // 2))
    unsent = iter([write_long_scan_directory(directory / name, SLICE_COUNT) for name in names])
    with (
        PlanningSystem().run_scp() as tps,
        Service(directory, routes=[make_route(port=tps.port)]) as service,
    ):

        def make_senders(
            send: Callable[[Service, Path], None], count: int
        ) -> list[Callable[[], None]]:
            return [
                partial(send, service, archive if send is post_scan else next(unsent))
                for _ in range(count)
            ]

        service.http.timeout = 900  # the last sender waits for all the others
        post_scan(service, archive)
        _, cpu_seconds = measure_cost(service, partial(time.sleep, IDLE_SECONDS))
        idle = cpu_seconds["gateway"] / IDLE_SECONDS
        print(f"The idle gateway: {idle:.1%} of a core, {get_peak_megabytes(service):.0f} MB\n")
        print(
            f"| {SLICE_COUNT} slices | Gateway, CPU s less idle | Inference, CPU s | Images kept, "
            "MB |"
        )
        for send in (post_scan, send_c_store, send_stow_rs):
            before = measure_disk_bytes(service.data_directory / "scans")
            seconds, cpu_seconds = measure_cost(
                service,
                partial(
                    contour_scans, service, make_senders(send, SCANS_PER_PROTOCOL), concurrency=1
                ),
            )
            retained_mb = (measure_disk_bytes(service.data_directory / "scans") - before) / 1e6
            totals = (
                cpu_seconds["gateway"] - idle * seconds,
                cpu_seconds["inference"],
                retained_mb,
            )
            print(
                f"| {send.__name__} |", *(f"{total / SCANS_PER_PROTOCOL:.2f} |" for total in totals)
            )
        concurrent_senders = make_senders(post_scan, SENDER_COUNT // 2) + make_senders(
            send_c_store, SENDER_COUNT // 2
        )
        seconds, cpu_seconds = measure_cost(
            service, partial(contour_scans, service, concurrent_senders, concurrency=SENDER_COUNT)
        )
        print(
            f"\n{SENDER_COUNT} at once: all contoured in {seconds:.0f} s. The gateway spent "
            f"{cpu_seconds['gateway']:.1f} CPU s, and peaked at "
            f"{get_peak_megabytes(service):.0f} MB"
        )
    results = [measure_disk_bytes(path) for path in (service.data_directory / "results").iterdir()]
    print(
        f"Kept for good, for each job: {sum(results) / len(results) / 1e3:.0f} kB of files, "
        f"{measure_database_bytes_per_job(service.data_directory / 'database/jobs.db') / 1e3:.1f} "
        "kB in the database"
    )
