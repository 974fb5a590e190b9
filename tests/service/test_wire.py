"""The DICOM port's messages (PS3.7, PS3.8), and large objects on both ports with a memory limit."""

import socket
import struct

import psutil
import pydicom
import pytest

from oncontour_core.imaging.phantom.writing import encode_file
from tests.support import scans, wire
from tests.support.environment import wait_until
from tests.support.service import Service, generate_padded_chunks

MIB = 2**20
MEMORY_LIMIT_BYTES = 250 * MIB


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    dicom = {"resend_seconds": 0.3, "idle_seconds": 600}
    with Service(tmp_path_factory.mktemp("wire"), dicom=dicom) as running:
        running.limit_memory(MEMORY_LIMIT_BYTES)
        yield running


@pytest.fixture
def slices():
    return scans.ct_slices(scans.make_noise_image(slice_count=3))


def test_fragmented_instance_is_stored_unchanged(service, slices):
    command, content = wire.encode_store_command(slices[0]), wire.encode_data_set(slices[0])
    with wire.RawScu(service.dicom_port, max_pdu_bytes=50) as scu:
        scu.send_fragment(1, command[:9])
        fragments = [(3, command[9:]), (0, content[:1]), (2, content[1:])]
        items = b"".join(
            struct.pack(">LBB", len(fragment) + 2, 1, control) + fragment
            for control, fragment in fragments
        )
        scu.sendall(struct.pack(">BxL", wire.DATA, len(items)) + items)
        response = scu.read_response()
        scu.release()
    assert max(scu.response_pdu_sizes) == 50
    assert {element.keyword: element.value for element in response} == {
        "CommandGroupLength": sum(size - 6 for size in scu.response_pdu_sizes) - 12,
        "AffectedSOPClassUID": slices[0].SOPClassUID,
        "CommandField": 0x8001,
        "MessageIDBeingRespondedTo": 7,
        "CommandDataSetType": 0x0101,
        "Status": 0,
        "AffectedSOPInstanceUID": slices[0].SOPInstanceUID,
    }
    (path,) = (
        service.data_directory / "scans" / service.wait_for_series_job(slices)["id"]
    ).iterdir()
    meta = pydicom.dcmread(path).file_meta
    assert path.read_bytes()[144 + meta.FileMetaInformationGroupLength :] == content
    assert meta.MediaStorageSOPInstanceUID == slices[0].SOPInstanceUID
    assert meta.TransferSyntaxUID == pydicom.uid.ImplicitVRLittleEndian


def send_truncated_data_set_and_release(scu, image):
    scu.send_store_command(image)
    scu.send_fragment(0, wire.encode_data_set(image)[:-10])
    scu.release()
    scu.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize(
    "send_invalid_message",
    [
        pytest.param(lambda scu, _: scu.send_fragment(3, b"Secret^Name"), id="no command"),
        pytest.param(lambda scu, _: scu.send_fragment(1, bytes(2**15)), id="oversized command"),
        pytest.param(lambda scu, _: scu.send_fragment(2, b"ab"), id="data first"),
        pytest.param(
            lambda scu, image: scu.send_store_command(image, CommandField=0x20), id="C-FIND"
        ),
        pytest.param(
            lambda scu, image: scu.send_store_command(image, CommandField=0x77), id="no service"
        ),
        pytest.param(
            lambda scu, image: (scu.send_store_command(image), scu.send_store_command(image)),
            id="command before data set ends",
        ),
        pytest.param(
            lambda scu, image: scu.send_fragment(3, wire.encode_store_command(image), 9),
            id="no context",
        ),
        pytest.param(lambda scu, _: scu.sendall(b"\x09" + bytes(5)), id="no PDU"),
        send_truncated_data_set_and_release,
    ],
)
def test_invalid_message_ends_association_and_series_is_refused(
    service, slices, send_invalid_message
):
    with wire.RawScu(service.dicom_port) as scu:
        assert scu.send_c_store(slices[0]).Status == 0
        send_invalid_message(scu, slices[1])
        assert scu.read_pdu()[0] in (wire.ABORTED, wire.CLOSED)
    assert "broke off" in service.wait_for_series_job(slices)["message"]
    assert not any((service.data_directory / "uploading").iterdir())
    assert all(line.startswith("{") for line in service.log.read_text().splitlines())


def test_pdu_size_limit(service, slices):
    with wire.RawScu(service.dicom_port) as scu:
        assert (
            scu.send_c_store(slices[0], padding_bytes=2 * MIB, fragment_bytes=2 * MIB - 6).Status
            == 0
        )
        scu.sendall(struct.pack(">BxL", wire.DATA, 2 * MIB + 1))
        assert scu.read_pdu()[0] == wire.CLOSED


def test_connections_without_request_leak_nothing_and_block_no_sender(service, slices):
    gateway = psutil.Process(service.gateway.pid)
    descriptor_count, thread_count = gateway.num_fds(), gateway.num_threads()
    for _ in range(60):
        with socket.create_connection(("127.0.0.1", service.dicom_port)) as connection:
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
    wait_until(
        lambda: gateway.num_fds() <= descriptor_count and gateway.num_threads() <= thread_count
    )
    assert service.send_c_store(slices) == {0}


def test_object_larger_than_memory_is_received_by_each_protocol(service, slices):
    size = MEMORY_LIMIT_BYTES + 50 * MIB
    plan = scans.make_sibling_instance(slices[0], SOPClassUID=pydicom.uid.RTPlanStorage)
    assert service.send_stow_rs(generate_padded_chunks(encode_file(plan), size)).status_code == 200
    with wire.RawScu(service.dicom_port) as scu:
        assert scu.send_c_store(plan, padding_bytes=size).Status == 0
    for path in (paths := list(service.data_directory.glob("set-aside/*/*.dcm"))):
        assert path.stat().st_size >= size
        path.unlink()
    assert len(paths) == 2
    job = service.http.post("/segment", content=generate_padded_chunks(b"", size)).json()["job"]
    assert (service.data_directory / "scans" / job["id"] / "upload").stat().st_size == size
    service.http.delete(f"/jobs/{job['id']}").raise_for_status()


@pytest.mark.parametrize(("excess_bytes", "expected_status"), [(0, 422), (1, 413)])
def test_approval_size_limit(service, excess_bytes, expected_status):
    response = service.http.post(
        "/approvals", content=generate_padded_chunks(b"", 128 * MIB + excess_bytes)
    )
    assert response.status_code == expected_status
