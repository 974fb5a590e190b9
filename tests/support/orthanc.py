"""Runs Orthanc. It cannot bind to loopback alone, so it needs an isolated network namespace."""

import json
import os
from contextlib import contextmanager

import httpx

from tests.support.environment import (
    find_free_port,
    find_program,
    is_isolated,
    run_in_background,
    wait_for_port,
)


@contextmanager
def run_orthanc(directory, dicom_port, **settings):
    """Run Orthanc with its files in `directory`, and yield a client of its REST API."""
    assert is_isolated()
    http_port = find_free_port()
    config = {
        "StorageDirectory": str(directory / "orthanc"),
        "IndexDirectory": str(directory / "orthanc"),
        "DicomAet": "TPS",
        "DicomPort": dicom_port,
        "HttpPort": http_port,
        "MaximumPduLength": 131072,
        "SyncStorageArea": True,
        **settings,
    }
    (directory / "orthanc.json").write_text(json.dumps(config))
    command = [find_program("Orthanc"), directory / "orthanc.json"]
    with (
        run_in_background(
            command, directory / "orthanc.log", env=os.environ | {"TCP_NODELAY": "1"}
        ),
        httpx.Client(
            base_url=f"http://127.0.0.1:{http_port}",
            timeout=120,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),  # Orthanc closes idle ones
        ) as http,
    ):
        wait_for_port(http_port)
        wait_for_port(dicom_port)
        yield http
