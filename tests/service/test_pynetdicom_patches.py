import socket
import struct
import threading

import pytest
from pynetdicom import AE, build_context

from oncontour_service.node.application_entity import VERIFICATION_SOP_CLASS
from oncontour_service.node.pynetdicom_patches import (
    patch_association_end,
    patch_dimse_response_race,
    patch_socket_reads,
    run_association_server,
)
from tests.support.environment import wait_until


@pytest.mark.parametrize("is_patched", [False, True])
def test_stalled_reactor_consumes_response_unless_patched(tps, is_patched):
    """If the unpatched case gets a response, pynetdicom has fixed the race: remove the patch."""
    entity = AE()
    entity.dimse_timeout = 0.3
    entity.add_requested_context(VERIFICATION_SOP_CLASS)
    association = entity.associate("127.0.0.1", tps.port, ae_title="TPS")
    if is_patched:
        patch_dimse_response_race(association)
    checkpoint, dimse = association._reactor_checkpoint, association.dimse
    wait_at_checkpoint, send_message = checkpoint.wait, dimse.send_msg
    reactor_passed, reactor_returned = threading.Event(), threading.Event()

    def wait_then_stall():
        if reactor_passed.is_set():
            reactor_returned.set()
        wait_at_checkpoint()
        if not reactor_passed.is_set():
            reactor_passed.set()
            wait_until(dimse.msg_queue.qsize)

    def send_then_stall(*arguments):
        send_message(*arguments)
        assert reactor_returned.wait(90)

    checkpoint.wait, dimse.send_msg = wait_then_stall, send_then_stall
    assert reactor_passed.wait(90)
    assert ("Status" in association.send_c_echo()) == is_patched
    association.release()


@pytest.mark.parametrize(
    "limit",
    [{"timeout_seconds": 0.1}, {"max_pdu_bytes": 99}, {"max_total_bytes": 105}],
    ids=lambda limit: next(iter(limit)),
)
def test_each_read_limit_closes_connection_within_a_pdu(limit):
    limits = {"timeout_seconds": 600, "max_pdu_bytes": 100, "max_total_bytes": 106} | limit

    def on_open(event):
        patch_socket_reads(event.assoc, **limits)
        patch_association_end(event.assoc, lambda: None)

    entity = AE()
    entity.acse_timeout = entity.network_timeout = 600
    server = run_association_server(
        entity,
        ("127.0.0.1", 0),
        contexts=[build_context(VERIFICATION_SOP_CLASS)],
        accept_connection=lambda connection, _address: connection,
        on_open=on_open,
    )
    with server as port, socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(struct.pack(">BxL", 1, 100))  # only the header of an A-ASSOCIATE-RQ
        assert connection.recv(1) == b""
