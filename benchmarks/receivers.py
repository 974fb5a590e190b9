"""The storage SCPs that `benchmarks.receiving` compares. Each runs until it is terminated.

python -m benchmarks.receivers NAME DIRECTORY PORT
"""

import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from pynetdicom import _config, build_context, evt
from pynetdicom.events import Event

from oncontour_core.jobs.store import Store
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.node import pynetdicom_patches
from oncontour_service.node.application_entity import (
    MAX_PDU_BYTES,
    VERIFICATION_SOP_CLASS,
    create_application_entity,
)
from oncontour_service.node.scp import run_storage_scp
from oncontour_service.settings import ServiceSettings

TIMEOUT_SECONDS = 60


def run_oncontour(directory: Path, port: int, *, poll: bool = False) -> None:
    """Run the service's SCP and assembler. With `poll`, pynetdicom's reactors are not patched."""
    if poll:
        pynetdicom_patches.patch_reactor_polling = lambda _association: None
    settings = ServiceSettings(data_dir=directory, dicom={"port": port})
    with (
        Store.open(settings) as store,
        run_storage_scp(settings, SeriesAssembler(store, settings, lambda _job_id: None)),
    ):
        signal.pause()


def run_pynetdicom(directory: Path, port: int, *, patch_reads: bool = False) -> None:
    """Run pynetdicom's own C-STORE service. It only syncs each file, and parses no header."""
    _config.STORE_RECV_CHUNKED_DATASET = True
    tempfile.tempdir = str(directory)

    def on_open(event: Event) -> None:
        if patch_reads:
            pynetdicom_patches.patch_socket_reads(
                event.assoc, timeout_seconds=TIMEOUT_SECONDS, max_pdu_bytes=2 * MAX_PDU_BYTES
            )

    def on_store(event: Event) -> int:
        with event.dataset_path.open("rb") as file:
            os.fsync(file.fileno())
        (directory / event.request.AffectedSOPInstanceUID).hardlink_to(event.dataset_path)
        return 0

    create_application_entity("ONCONTOUR", timeout_seconds=TIMEOUT_SECONDS).start_server(
        ("127.0.0.1", port),
        contexts=[build_context(VERIFICATION_SOP_CLASS)],
        evt_handlers=[(evt.EVT_CONN_OPEN, on_open), (evt.EVT_C_STORE, on_store)],
    )


RECEIVERS = {
    "oncontour": run_oncontour,
    "oncontour, polling": partial(run_oncontour, poll=True),
    "pynetdicom": run_pynetdicom,
    "pynetdicom, patched reads": partial(run_pynetdicom, patch_reads=True),
}

if __name__ == "__main__":
    RECEIVERS[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
