"""The storage and verification SCU: sends a result or a C-ECHO to a destination."""

import io
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pynetdicom import evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, code_to_category

from oncontour_core.errors import UnusableInput
from oncontour_core.imaging.dicom.files import translate_parse_errors
from oncontour_service.node.application_entity import (
    MAX_PDU_BYTES,
    VERIFICATION_SOP_CLASS,
    create_application_entity,
)
from oncontour_service.node.pynetdicom_patches import patch_dimse_response_race, patch_socket_reads
from oncontour_service.settings import Destination, DicomSettings
from oncontour_service.tls import create_client_context, describe_tls_error, record_tls_errors

_ECHO_TIMEOUT_SECONDS = 10
_SERVICE_NAMES = {
    uid.RTStructureSetStorage: "RT Structure Sets in Implicit VR Little Endian",
    VERIFICATION_SOP_CLASS: "C-ECHO",
}
_STORAGE_WARNINGS = {  # PS3.4 B.2.3
    0xB000: "it changed the values of data elements, such as the patient's name or ID",
    0xB006: "it discarded data elements",
    0xB007: "the data set does not match its SOP class",
}


@dataclass(frozen=True)
class DeliveryOutcome:
    """The result of one request to a destination."""

    error: str | None = None
    """Why the request failed, or None if the destination accepted it."""
    code: str | None = None
    """The reason code of `error`."""
    warning: str | None = None
    """The warning status with which the destination accepted it."""


def send_c_store(
    path: Path, calling_ae_title: str, destination: Destination, settings: DicomSettings
) -> DeliveryOutcome:
    """Send the RTSTRUCT at `path` to `destination`. A failure is returned, and not raised."""
    try:
        content = path.read_bytes()
        with translate_parse_errors(path.name):
            dataset = pydicom.dcmread(io.BytesIO(content))
            if dataset.get("ApprovalStatus") != "UNAPPROVED":  # the file's last element
                raise ValueError("the file is truncated")
    except OSError as error:
        return DeliveryOutcome(f"The result cannot be read: {error.strerror}.", "result_unreadable")
    except UnusableInput:
        return DeliveryOutcome(
            "The result's file is damaged. Delete the job, and send the scan again.",
            "result_damaged",
        )
    return _send_request(
        lambda association: association.send_c_store(dataset),
        uid.RTStructureSetStorage,
        calling_ae_title,
        destination,
        settings,
        timeout_seconds=settings.idle_timeout_seconds,
    )


def send_c_echo(
    calling_ae_title: str, destination: Destination, settings: DicomSettings
) -> str | None:
    """Send a C-ECHO to `destination`. Return the reason if it fails, and otherwise None."""
    return _send_request(
        Association.send_c_echo,
        VERIFICATION_SOP_CLASS,
        calling_ae_title,
        destination,
        settings,
        timeout_seconds=min(settings.idle_timeout_seconds, _ECHO_TIMEOUT_SECONDS),
    ).error


def _send_request(
    send: Callable[[Association], Dataset],
    sop_class_uid: str,
    calling_ae_title: str,
    destination: Destination,
    settings: DicomSettings,
    *,
    timeout_seconds: float,
) -> DeliveryOutcome:
    entity = create_application_entity(calling_ae_title, timeout_seconds=timeout_seconds)
    entity.add_requested_context(sop_class_uid, uid.ImplicitVRLittleEndian)

    def on_open(event: Event) -> None:
        patch_socket_reads(
            event.assoc,
            timeout_seconds=timeout_seconds,
            max_pdu_bytes=MAX_PDU_BYTES,
            max_total_bytes=MAX_PDU_BYTES,
        )
        patch_dimse_response_race(event.assoc)

    tls_errors: list[ssl.SSLError] = []
    try:
        tls_args: tuple[ssl.SSLContext, str] | None = None
        if destination.tls_ca:
            context = create_client_context(destination.tls_ca, settings.tls)
            record_tls_errors(context, tls_errors)
            tls_args = (context, destination.host)
        association = entity.associate(
            destination.host,
            destination.port,
            ae_title=destination.ae_title,
            tls_args=tls_args,
            evt_handlers=[(evt.EVT_CONN_OPEN, on_open)],
        )
    except OSError as error:
        return DeliveryOutcome(
            f"Sending to {destination.host}:{destination.port} could not begin: {error.strerror}.",
            "connection_failed",
        )
    if association.is_rejected:
        return DeliveryOutcome(
            "The destination rejected the association. "
            f"It must know the AE title {calling_ae_title}.",
            "association_rejected",
        )
    if association.rejected_contexts:
        return DeliveryOutcome(
            f"The destination does not take {_SERVICE_NAMES[sop_class_uid]}.", "context_rejected"
        )
    if not association.is_established:
        return _describe_connection_failure(destination, tls_errors)
    try:
        status = send(association).get("Status")
    finally:
        association.release()
    return _interpret_status(status)


def _describe_connection_failure(
    destination: Destination, tls_errors: list[ssl.SSLError]
) -> DeliveryOutcome:
    address = f"{destination.host}:{destination.port}"
    if tls_errors:
        return DeliveryOutcome(
            f"TLS with {address} failed. {describe_tls_error(tls_errors[0])}", "tls_failed"
        )
    if destination.tls_ca:
        return DeliveryOutcome(
            f"No DICOM node answered over TLS at {address}. If one listens there, check that it "
            "uses TLS, and that it accepts the client certificate in dicom.tls.",
            "connection_failed",
        )
    return DeliveryOutcome(f"No DICOM node answered at {address}.", "connection_failed")


def _interpret_status(status: int | None) -> DeliveryOutcome:
    if status is None:
        return DeliveryOutcome("The destination broke off before it confirmed.", "no_response")
    category = code_to_category(status)
    if category == STATUS_SUCCESS:
        return DeliveryOutcome()
    if category == STATUS_WARNING:
        meaning = _STORAGE_WARNINGS.get(status, "see its DICOM conformance statement")
        return DeliveryOutcome(
            warning=f"The destination answered with warning {status:04X}: {meaning}."
        )
    return DeliveryOutcome(f"The destination answered with status {status:04X}.", "failure_status")
