"""The storage and verification SCP."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import cast

from pydicom import uid
from pynetdicom import build_context, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import A_ASSOCIATE, A_RELEASE

from oncontour_core.errors import ConfigurationError
from oncontour_core.jobs.principals import Principal
from oncontour_service import rejections
from oncontour_service.intake.instance_receiver import InstanceReceiver
from oncontour_service.intake.pending_series import Transfer
from oncontour_service.intake.series_assembler import SeriesAssembler
from oncontour_service.node import pynetdicom_patches
from oncontour_service.node.application_entity import (
    MAX_PDU_BYTES,
    VERIFICATION_SOP_CLASS,
    create_application_entity,
)
from oncontour_service.node.dimse import DimseRequestHandler
from oncontour_service.rejections import Rejection
from oncontour_service.settings import DicomSettings, ServiceSettings
from oncontour_service.tls import create_server_context

# The result, source and reasons of an A-ASSOCIATE-RJ, PS3.8 9.3.4
_REJECTED_PERMANENT, _SERVICE_USER = 1, 1
_REJECTION_REASONS = {"calling_title": 3, "called_title": 7}

_LOSSLESS_SYNTAXES = {
    *uid.UncompressedTransferSyntaxes,
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
}


@contextmanager
def run_storage_scp(settings: ServiceSettings, assembler: SeriesAssembler) -> Iterator[int]:
    """Serve C-STORE and C-ECHO into `assembler`, and yield the bound port.

    Raises `ConfigurationError` if the port cannot be bound or the TLS files cannot be used.
    """
    dicom = settings.dicom
    entity = create_application_entity("ONCONTOUR", timeout_seconds=dicom.idle_timeout_seconds)
    entity.maximum_associations = dicom.max_associations
    tls = create_server_context(dicom.tls, "dicom.tls") if dicom.tls else None
    server = pynetdicom_patches.run_association_server(
        entity,
        (dicom.host, dicom.port),
        contexts=[build_context(VERIFICATION_SOP_CLASS)],
        accept_connection=partial(_accept_connection, dicom, tls),
        on_open=lambda event: _AssociationHandler(event.assoc, settings, assembler),
    )
    with ExitStack() as stack:
        try:
            port = stack.enter_context(server)
        except OSError as error:
            raise ConfigurationError(
                f"dicom.port: cannot listen on {dicom.host}:{dicom.port}: {error.strerror}.",
                code="port_unavailable",
            ) from error
        yield port


def _accept_connection(
    settings: DicomSettings, tls: ssl.SSLContext | None, connection: socket.socket, address: str
) -> socket.socket | None:
    """Return `connection` after the TLS handshake, or record its rejection and return None."""
    if not settings.is_peer_allowed(address):
        rejections.record_rejection(Rejection("address", address), error="ConnectionRefusedError")
        return None
    try:
        connection.settimeout(settings.idle_timeout_seconds)
        return tls.wrap_socket(connection, server_side=True) if tls else connection
    except OSError as error:
        rejections.record_rejection(Rejection("tls", address), error=type(error).__name__)
        return None


class _AssociationHandler:
    """Translates the events of one association into calls on an `InstanceReceiver`."""

    def __init__(
        self, association: Association, settings: ServiceSettings, assembler: SeriesAssembler
    ) -> None:
        self._association = association
        self._settings = settings
        self._assembler = assembler
        self._receiver: InstanceReceiver | None = None
        pynetdicom_patches.patch_socket_reads(
            association,
            timeout_seconds=settings.dicom.idle_timeout_seconds,
            max_pdu_bytes=2 * MAX_PDU_BYTES,  # some senders exceed the negotiated length
        )
        pynetdicom_patches.patch_reactor_polling(association)
        pynetdicom_patches.patch_association_end(association, self._on_end)
        association.bind(evt.EVT_REQUESTED, self._on_requested)
        association.bind(evt.EVT_REJECTED, self._on_limit_exceeded)
        association.bind(evt.EVT_ACSE_SENT, self._on_acse_sent)

    def _on_requested(self, _event: Event) -> None:
        request = cast(A_ASSOCIATE, self._association.requestor.primitive)
        address = self._association.requestor.address
        calling_ae_title = request.calling_ae_title.strip()
        called_ae_title = request.called_ae_title.strip()
        route = self._settings.routes_by_title.get(called_ae_title)
        if not self._settings.dicom.is_peer_allowed(address, calling_ae_title):
            self._reject(Rejection("calling_title", address, calling_ae_title, called_ae_title))
        elif route is None:
            self._reject(Rejection("called_title", address, calling_ae_title, called_ae_title))
        else:
            principal = Principal.from_ae_title(calling_ae_title, address)
            self._accept(request, Transfer(route, "c-store", principal))

    def _accept(self, request: A_ASSOCIATE, transfer: Transfer) -> None:
        self._receiver = InstanceReceiver(self._assembler, transfer)
        handler = DimseRequestHandler(self._association, self._receiver)
        pynetdicom_patches.patch_p_data_handler(self._association, handler.handle_p_data)
        self._association.acceptor.ae_title = transfer.route.called_ae_title
        # pynetdicom accepts each context's first transfer syntax, so lossless ones go first.
        for context in request.presentation_context_definition_list:
            context.transfer_syntax.sort(key=lambda syntax: syntax not in _LOSSLESS_SYNTAXES)

    def _reject(self, rejection: Rejection) -> None:
        rejections.record_rejection(rejection)
        reason = _REJECTION_REASONS[rejection.cause]
        self._association.acse.send_reject(_REJECTED_PERMANENT, _SERVICE_USER, reason)
        self._association.kill()

    def _on_limit_exceeded(self, _event: Event) -> None:
        """Record pynetdicom's own rejection, which it sends only at `max_associations`."""
        requestor = self._association.requestor
        rejections.record_rejection(Rejection("busy", requestor.address, requestor.ae_title))

    def _on_acse_sent(self, event: Event) -> None:
        """Record the transfer as complete before the sender gets the A-RELEASE response."""
        if self._receiver and isinstance(event.primitive, A_RELEASE):  # type: ignore[attr-defined]
            self._receiver.close(transfer_ok=True)

    def _on_end(self) -> None:
        """Record the transfer as interrupted. After a release, this has no effect."""
        if self._receiver:
            self._receiver.close(transfer_ok=False)
