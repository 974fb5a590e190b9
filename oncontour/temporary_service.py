"""Runs a temporary service on free loopback ports, for the demo, commissioning and benchmarks."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from oncontour_core.errors import OncontourError, UnusableInput
from oncontour_core.jobs.records import Job
from oncontour_service.api_keys import read_key_file


@dataclass(frozen=True)
class ServiceClient:
    """The addresses of a running service, and an HTTP client that has its API key."""

    url: str
    dicom_port: int
    http: httpx.Client

    def segment_scan(self, scan: Path, *, series: str | None = None) -> tuple[Job, bytes]:
        """Post the file `scan`, and return the finished job and its RTSTRUCT.

        Raises `UnusableInput` if the scan is refused, and `OncontourError` if the job fails.
        """
        with scan.open("rb") as file:
            response = self.http.post(
                "/segment", content=file, params={"series": series} if series else {}
            )
        if response.status_code != httpx.codes.OK:
            detail = response.json().get("detail", "The job did not end in time.")
            if response.is_client_error:
                raise UnusableInput(detail, code="scan_refused")
            raise OncontourError(detail, code="job_failed")
        job = Job.model_validate_json(response.content)
        return job, self.http.get(f"/jobs/{job.id}/rtstruct").raise_for_status().content


@contextmanager
def run_temporary_service(
    directory: Path, *options: str, settings: Mapping[str, str] | None = None
) -> Iterator[ServiceClient]:
    """Run `oncontour serve` with the command-line `options`, and its data in `directory`/data.

    `settings` are environment variables without the `ONCONTOUR_` prefix. The site's own are
    removed, so that the service cannot reach the real database or destinations.
    """
    ports = ["--http-port", "0", "--dicom-port", "0"]
    command = [
        sys.executable,
        "-m",
        "oncontour",
        "serve",
        "--data-dir",
        str(directory / "data"),
        *ports,
    ]
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("ONCONTOUR_")
    }
    environment |= {f"ONCONTOUR_{key}": value for key, value in (settings or {}).items()}
    with subprocess.Popen(
        [*command, *options],
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        log_lines = iter(process.stderr or ())
        drain_thread = threading.Thread(target=list, args=[log_lines])
        try:
            url, dicom_port = _read_listening_addresses(log_lines)
            drain_thread.start()
            headers = {"Authorization": f"Bearer {read_key_file(directory / 'data')}"}
            with httpx.Client(base_url=url, headers=headers, timeout=None, trust_env=False) as http:
                yield ServiceClient(url, dicom_port, http)
        finally:
            process.terminate()
            if drain_thread.ident:
                drain_thread.join()


def _read_listening_addresses(log_lines: Iterator[str]) -> tuple[str, int]:
    line = ""
    for line in log_lines:
        if line.startswith("{") and (event := json.loads(line))["event"] == "listening":
            return event["url"], event["dicom_port"]
    raise OncontourError(f"The service did not start. {line.strip()}", code="service_start_failed")
