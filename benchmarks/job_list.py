"""The job list and the viewer over HTTP, with few jobs and with 100,000, on SQLite.

python -m benchmarks.job_list
"""

import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.long_scans import make_long_scan
from benchmarks.timing import measure_median_seconds
from oncontour.temporary_service import ServiceClient, run_temporary_service
from oncontour_core.imaging.phantom.writing import write_zip

PATHS = ("/jobs", "/jobs?search=nobody", "/jobs?status=failed", "/jobs?verdict=check", "/metrics")


def copy_first_job(database: Path, numbers: range) -> None:
    with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
        cursor = connection.execute("SELECT * FROM jobs LIMIT 1")
        row = dict(
            zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True)
        )
        row |= {"number": None, "has_images": False}
        copies = (
            {
                **row,
                "id": f"{number:032x}",
                "patient_id": f"P{number}",
                "keywords": f"p{number} doe^jo chest",
            }
            for number in numbers
        )
        connection.executemany(
            f"INSERT INTO jobs VALUES ({', '.join(f':{column}' for column in row)})", copies
        )


def time_request(client: ServiceClient, path: str) -> str:
    (seconds,) = measure_median_seconds(partial(get_path, client, path))
    return f"{path} {1000 * seconds:.0f} ms"


def get_path(client: ServiceClient, path: str) -> None:
    client.http.get(path).raise_for_status()


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as directory,
        run_temporary_service(Path(directory)) as client,
    ):
        for count in (150, 600):
            job, _ = client.segment_scan(
                write_zip(make_long_scan(count), Path(directory, "scan.zip"))
            )
            started = time.perf_counter()
            get_path(client, views := f"/jobs/{job.id}/views")
            first_timing = f"{count} slices: first opening {time.perf_counter() - started:.2f} s"
            planes = (
                time_request(client, f"{views}/{plane}/100") for plane in ("axial", "sagittal")
            )
            print(first_timing, *(timing.removeprefix(views) for timing in planes), sep=", ")
        for numbers in (range(100), range(100, 100_000)):
            copy_first_job(Path(directory, "data/database/jobs.db"), numbers)
            print(
                f"{numbers.stop:,} jobs", *(time_request(client, path) for path in PATHS), sep=", "
            )


if __name__ == "__main__":
    main()
