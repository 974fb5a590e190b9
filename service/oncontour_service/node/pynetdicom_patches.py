"""All use of pynetdicom 3.0's internals.

Each patch names what justifies it: a test of the behaviour that it adds, or a figure from
`benchmarks/receiving.py`.
"""

import math
import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.pdu_primitives import P_DATA
from pynetdicom.presentation import PresentationContext
from pynetdicom.transport import RequestHandler, ThreadedAssociationServer

from oncontour_core.logs import get_logger

_log = get_logger(__name__)

_WAKE_INTERVAL_SECONDS = 0.05  # the reactors must still check their timers and stop flags
_SHUTDOWN_POLL_SECONDS = 0.1
_DATA_TRANSFER_STATE = "Sta6"  # PS3.8 9.2.1
_INVALID_PDU_EVENT = "Evt19"  # PS3.8 9.2.3


class _AssociationServer(ThreadedAssociationServer):
    request_queue_size = 128
    daemon_threads = True

    def service_actions(self) -> None:
        """Skip pynetdicom's periodic `gc.collect()`, whose pause the benchmark measures."""


@contextmanager
def run_association_server(
    entity: AE,
    address: tuple[str, int],
    *,
    contexts: list[PresentationContext],
    accept_connection: Callable[[socket.socket, str], socket.socket | None],
    on_open: Callable[[Event], object],
) -> Iterator[int]:
    """Serve `entity` at `address`, and yield the bound port. Raises `OSError` if it cannot bind.

    `accept_connection(connection, peer_address)` returns the socket to use, or None to close it.
    It runs in the connection's thread. `AE.start_server` does the TLS handshake in the accepting
    thread, where one silent peer blocks all others (`test_security.py`).
    """

    class Handler(RequestHandler):
        def handle(self) -> None:
            if connection := accept_connection(self.request, self.client_address[0]):
                self.request = connection
                super().handle()
            else:
                self.request.close()

    server = entity.make_server(
        address,
        contexts=contexts,
        evt_handlers=[(evt.EVT_CONN_OPEN, on_open)],
        server_class=_AssociationServer,
        request_handler=Handler,
    )
    entity._servers.append(server)  # as `start_server` does: `server.shutdown` removes it
    threading.Thread(
        target=server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], name="scp", daemon=True
    ).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        entity.shutdown()


def patch_socket_reads(
    association: Association,
    *,
    timeout_seconds: float,
    max_pdu_bytes: int,
    max_total_bytes: float = math.inf,
) -> None:
    """Read each PDU into one buffer, and close the connection on a stall or at a size limit.

    pynetdicom has no limit on a PDU's length, and no timeout within one
    (`test_pynetdicom_patches.py`).
    """
    transport = association.dul.socket
    if transport is None or transport.socket is None:
        raise ConnectionAbortedError
    connection, remaining_bytes = transport.socket, max_total_bytes
    connection.settimeout(timeout_seconds)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read_exactly(nr_bytes: int) -> bytearray:
        nonlocal remaining_bytes
        remaining_bytes -= nr_bytes
        if nr_bytes > max_pdu_bytes or remaining_bytes < 0:
            _log.warning("dicom_message_too_large")
            raise ConnectionAbortedError
        buffer, offset = bytearray(nr_bytes), 0
        while offset < nr_bytes:
            # Delayed ACKs cost a sender that uses Nagle's algorithm 40 ms for each instance.
            if hasattr(socket, "TCP_QUICKACK"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            byte_count = connection.recv_into(memoryview(buffer)[offset:])
            if not byte_count:
                return buffer[:offset]
            offset += byte_count
        return buffer

    transport.recv = read_exactly  # type: ignore[method-assign]


def patch_p_data_handler(association: Association, handle: Callable[[P_DATA], None]) -> None:
    """Pass each P-DATA to `handle` in the reading thread. Abort the association if it raises.

    This replaces pynetdicom's DIMSE provider. With `STORE_RECV_CHUNKED_DATASET`, that writes an
    instance of any size before a handler can refuse it (`test_limits.py`), and takes somewhat more
    CPU time (the benchmark's "pynetdicom" receivers).
    """

    def receive_primitive(primitive: P_DATA) -> None:
        try:
            handle(primitive)
        except Exception:
            _log.exception("dicom_message_unusable")
            association.dul.event_queue.put(_INVALID_PDU_EVENT)

    association.dimse.receive_primitive = receive_primitive  # type: ignore[method-assign]


def patch_reactor_polling(association: Association) -> None:
    """Make an acceptor's two reactor threads block on their input, and not poll each millisecond.

    Polling costs about nine times the CPU time while an association is idle (the benchmark's
    "oncontour, polling"). Needs `patch_p_data_handler`, since it delivers no DIMSE message.
    """
    provider, user_queue = association.dul, association.dul.to_user_queue
    check_transport, poll_seconds = provider._is_transport_event, provider._run_loop_delay

    def wait_for_transport_event() -> bool:
        is_transferring = provider.state_machine.current_state == _DATA_TRANSFER_STATE
        provider._run_loop_delay = 0 if is_transferring else poll_seconds
        connection: Any = provider.socket and provider.socket.socket
        has_tls_data = hasattr(connection, "pending") and connection.pending()
        if is_transferring and connection and provider.event_queue.empty() and not has_tls_data:
            with suppress(OSError, ValueError):  # a closed socket, which `check_transport` reports
                select.select([connection], [], [], _WAKE_INTERVAL_SECONDS)
        return check_transport()

    def wait_for_release_or_abort(block: bool = False) -> tuple[None, None]:
        with user_queue.not_empty:
            user_queue.not_empty.wait_for(lambda: user_queue.queue, _WAKE_INTERVAL_SECONDS)
        return None, None

    provider._is_transport_event = wait_for_transport_event  # type: ignore[method-assign]
    association.dimse.get_msg = wait_for_release_or_abort  # type: ignore[method-assign]


def patch_association_end(association: Association, on_end: Callable[[], None]) -> None:
    """Call `on_end` when an acceptor's thread ends, and end it once a bare connection closes.

    No event of pynetdicom's covers every way in which an association ends. And a connection that
    closes without a request, such as a port monitor's, would count against `maximum_associations`
    until the ACSE timeout. Both are in `test_wire.py`.
    """
    run_reactor = association.run

    def run() -> None:
        try:
            run_reactor()
        finally:
            on_end()

    def stop_waiting_for_request(_event: Event) -> None:
        if association.requestor.primitive is None:
            association.dul.to_user_queue.put(None)  # type: ignore[arg-type]

    association.run = run  # type: ignore[method-assign]
    association.bind(evt.EVT_CONN_CLOSE, stop_waiting_for_request)


def patch_dimse_response_race(association: Association) -> None:
    """Leave a requestor's DIMSE responses to the thread that sent the request.

    Under load, the reactor thread can dequeue a response just after it was told to pause, and
    the request then times out (`test_pynetdicom_patches.py`).
    """
    get_message = association.dimse.get_msg

    def get_message_if_blocking(block: bool = False) -> Any:
        return get_message(block) if block else (None, None)

    association.dimse.get_msg = get_message_if_blocking  # type: ignore[method-assign]
