"""Senders that resend the whole scan until it is acknowledged."""

import socket
import struct
import time
from contextlib import suppress

import httpx

from oncontour_service.node.pynetdicom_patches import patch_dimse_response_race
from tests.support import scans
from tests.support.environment import wait_until

PROTOCOLS = ("c-store", "http", "c-store", "http, waiting")

_PAUSE_SECONDS = 0.03  # so that a transfer lasts long enough for a fault to interrupt it


def send_until_acknowledged(service, patient):
    def try_send():
        patient.acknowledged = (_send_c_store if patient.protocol == "c-store" else _send_upload)(
            service, patient
        )
        return patient.acknowledged

    wait_until(try_send, timeout_seconds=180, interval_seconds=0.4)


def _send_upload(service, patient):
    content = scans.encode_zip(patient.slices)

    def generate_chunks():
        for start in range(0, len(content), 1000):
            time.sleep(_PAUSE_SECONDS)
            yield content[start : start + 1000]

    is_synchronous = patient.protocol == "http, waiting"
    headers = {"Accept": "application/dicom"} if is_synchronous else {"Prefer": "respond-async"}
    try:
        response = service.http.post("/segment", content=generate_chunks(), headers=headers)
    except httpx.TransportError:
        return False
    if "location" not in response.headers:
        assert response.status_code in (503, 507), response.text
        return False
    patient.job_id = response.headers["location"].removeprefix("/jobs/")
    if response.status_code == 200:
        patient.responses.append(response.content)
    return True


def _send_c_store(service, patient):
    association = service.associate()
    stored = _store_slices(association, patient.slices)
    association.release()
    return stored and association.is_released


def _store_slices(association, slices):
    patch_dimse_response_race(association)
    with suppress(RuntimeError):  # the association is gone
        for dataset in slices:
            time.sleep(_PAUSE_SECONDS)
            if association.send_c_store(dataset).get("Status") != 0:
                return False
        return True
    return False


def interrupt_upload(service, patient, rng):
    content = scans.encode_zip(patient.slices)
    head = f"POST /segment HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", service.http_port)) as peer:
        peer.sendall(service.add_authorization(head.encode()))
        peer.sendall(content[: rng.randrange(1, len(content))])
        time.sleep(0.1)


def interrupt_association(service, patient, rng):
    """Send some slices, then abort, or close the socket in the middle of a PDU."""
    association = service.associate()
    assert _store_slices(association, patient.slices[: rng.randrange(4, len(patient.slices))])
    if rng.random() < 0.5:
        peer = association.dul.socket.socket
        peer.sendall(struct.pack(">BxI", 4, 1000) + bytes(10))
        peer.shutdown(socket.SHUT_RDWR)
    association.abort()
