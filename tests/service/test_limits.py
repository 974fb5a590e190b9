"""Each limit of the two ports, just below and just past, with the gateway's memory capped."""

import socket
import time
from contextlib import ExitStack, contextmanager

import pydicom
import pytest

from oncontour_core.imaging.phantom.writing import encode_file
from tests.support import scans, wire
from tests.support.environment import ONCONTOUR_COMMAND, run_program, stop_process, wait_until
from tests.support.service import Service, format_toml, generate_padded_chunks

MIB = 2**20
LIMITS = {"upload_bytes": 3 * MIB, "file_bytes": 100_000, "unpacked_bytes": 500_000, "files": 12}
IDLE_TIMEOUT_SECONDS = 3
MAX_ASSOCIATIONS = 3
MAX_QUEUED_JOBS = 2
INTERRUPTED = "transfer_interrupted"
POST_HEADERS = b"POST /segment HTTP/1.1\r\nHost: localhost\r\nPrefer: respond-async\r\n"


def test_low_disk_space_rejects_scans_on_both_ports(tmp_path):
    class UnreadyService(Service):
        def wait_until_ready(self, _path=None):
            super().wait_until_ready("/healthz")

    with UnreadyService(tmp_path, min_free_gib=1e9) as service:
        assert service.send_c_store(scans.make_thorax_slices()[:2]) == {0xA700}
        response = service.http.post("/segment", content=b"x")
        assert (response.status_code, response.headers["retry-after"]) == (507, "30")
        assert service.http.get("/readyz").json()["code"] == "insufficient_storage"
        assert not any(service.data_directory.rglob("*.dcm"))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(
        tmp_path_factory.mktemp("limits"),
        limits=LIMITS,
        max_queued_jobs=MAX_QUEUED_JOBS,
        http={"idle_seconds": IDLE_TIMEOUT_SECONDS, "wait_seconds": 0.5},
        dicom={
            "idle_seconds": IDLE_TIMEOUT_SECONDS,
            "resend_seconds": 1.5,
            "max_associations": MAX_ASSOCIATIONS,
        },
    ) as running:
        running.limit_memory(250 * MIB)
        yield running


@pytest.fixture
def idle_service(service):
    def has_no_pending_work():
        states = ("series_arriving", 'jobs{status="queued"}', 'jobs{status="running"}')
        return not any(map(service.get_metric, states))

    wait_until(has_no_pending_work)


def make_small_slices(count):
    return scans.ct_slices(scans.make_noise_image(slice_count=count))


def list_failure_reasons(response):
    dataset = pydicom.Dataset.from_json(response.json())
    return [item.FailureReason for item in dataset.get("FailedSOPSequence", [])]


@pytest.mark.parametrize(("excess", "status"), [(0, 202), (1, 413)])
def test_upload_bytes(service, idle_service, excess, status):
    size = LIMITS["upload_bytes"] + excess
    declared = b"Content-Length: %d\r\n\r\n" % size + bytes(0 if excess else size)
    chunked = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (size, bytes(size))
    assert [service.send_raw_request(POST_HEADERS + rest) for rest in (declared, chunked)] == [
        status
    ] * 2
    assert not any((service.data_directory / "uploading").iterdir())


def test_upload_bytes_by_stow_rs(service, idle_service):
    size = LIMITS["upload_bytes"] - len(
        b"--part\r\nContent-Type: application/dicom\r\n\r\n\r\n--part--"
    )
    assert [service.send_stow_rs(bytes(length)).status_code for length in (size, size + 1)] == [
        409,
        413,
    ]


def test_file_bytes(service, idle_service):
    first, second = make_small_slices(2)
    limit = LIMITS["file_bytes"]
    files = (
        generate_padded_chunks(encode_file(first), limit),
        generate_padded_chunks(encode_file(second), limit + 1),
    )
    response = service.send_stow_rs(*files)
    assert (response.status_code, list_failure_reasons(response)) == (202, [0xA700])
    assert list(response.json()) == sorted(response.json())  # PS3.18 F.2.2
    with wire.RawScu(service.dicom_port) as scu:
        scu.send_c_store(first)
        scan_directory = max(
            (service.data_directory / "scans").iterdir(), key=lambda path: path.stat().st_mtime
        )
        remaining_bytes = limit - min(path.stat().st_size for path in scan_directory.glob("*.dcm"))
        at_limit, past_limit = (
            scu.send_c_store(first, padding_bytes=padding)
            for padding in (remaining_bytes, remaining_bytes + 1)
        )
    assert (at_limit.Status, past_limit.Status) == (0, 0xA700)
    assert "100,000 bytes" in past_limit.ErrorComment


def test_files(service, idle_service):
    slices = make_small_slices(LIMITS["files"] + 1)
    with wire.RawScu(service.dicom_port) as scu:
        assert [scu.send_c_store(dataset).Status for dataset in slices] == [0] * LIMITS["files"] + [
            0xA700
        ]
        scu.release()
    assert service.wait_for_series_job(slices)["code"] == INTERRUPTED
    statuses = [
        service.send_stow_rs(*[b"x"] * (LIMITS["files"] + excess)).status_code for excess in (0, 1)
    ]
    assert statuses == [409, 413]


@pytest.mark.parametrize(("excess", "expected_reasons"), [(0, []), (1, [0xA700])])
def test_unpacked_bytes(service, idle_service, excess, expected_reasons):
    sizes = [LIMITS["unpacked_bytes"] // 10] * 9 + [LIMITS["unpacked_bytes"] // 10 + excess]
    files = map(generate_padded_chunks, map(encode_file, make_small_slices(10)), sizes)
    assert list_failure_reasons(service.send_stow_rs(*files)) == expected_reasons


@pytest.mark.parametrize("is_resent", [False, True])
def test_slice_rejected_in_another_association_counts_as_missing(service, idle_service, is_resent):
    slices = make_small_slices(4)
    with wire.RawScu(service.dicom_port) as open_scu:
        open_scu.send_c_store(slices[0])
        with wire.RawScu(service.dicom_port) as scu:
            assert scu.send_c_store(slices[-1], padding_bytes=LIMITS["file_bytes"]).Status == 0xA700
            scu.release()
        assert service.send_c_store(slices[1:] if is_resent else slices[1:-1]) == {0}
        open_scu.release()
    assert (service.wait_for_series_job(slices)["code"] == INTERRUPTED) != is_resent


def test_rejected_slice_is_still_missing_after_a_restart(tmp_path):
    slices = make_small_slices(4)
    with Service(tmp_path, limits=LIMITS) as service:
        with wire.RawScu(service.dicom_port) as scu:
            scu.send_c_store(slices[0])
            assert scu.send_c_store(slices[-1], padding_bytes=LIMITS["file_bytes"]).Status == 0xA700
            scu.release()
        stop_process(service.gateway)
        assert any(service.data_directory.rglob("*.owed"))
        service.start_gateway()
        assert service.send_c_store(slices[1:-1]) == {0}
        time.sleep(1)  # three times dicom.quiet_seconds
        assert not service.list_series_jobs(slices)
        assert service.send_c_store(slices[-1:]) == {0}
        assert service.wait_for_series_job(slices)["code"] != INTERRUPTED
        assert not any(service.data_directory.rglob("*.owed"))


@contextmanager
def suspend_inference_process(service):
    (process,) = service.list_inference_processes()
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def test_max_queued_jobs_and_wait_seconds(service, idle_service):
    with suspend_inference_process(service):
        responses = [
            service.http.post("/segment", content=b"x") for _ in range(MAX_QUEUED_JOBS + 1)
        ]
        assert [response.status_code for response in responses] == [202] * MAX_QUEUED_JOBS + [503]
        assert responses[-1].json()["code"] == "queue_full"
        assert service.send_stow_rs(b"x").headers["retry-after"] == "30"
        assert service.send_c_store(make_small_slices(1)) == {0}
    assert service.wait_for_job(responses[0].json()["id"])["status"] == "refused"


def test_page_size_filter_length_and_header_size_limits(service):
    def get_status(**options):
        return service.http.get("/jobs", **options).status_code

    assert [get_status(params={"limit": size}) for size in (500, 501)] == [200, 422]
    assert [get_status(params={"search": "a" * size}) for size in (256, 257)] == [200, 422]
    assert get_status(headers={"Cookie": "a" * 65_000}) == 200
    assert service.send_raw_request(b"GET / HTTP/1.1\r\nCookie: ".ljust(2**16 + 1, b"a")) == 400


def test_idle_connections_time_out(service, idle_service):
    slices = make_small_slices(2)
    with ExitStack() as stack:
        _, partial_headers, stalled, slow, _ = connections = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            for port in [service.http_port] * 4 + [service.dicom_port]
        ]
        partial_headers.sendall(POST_HEADERS)
        for upload in (stalled, slow):
            upload.sendall(service.add_authorization(POST_HEADERS) + b"Content-Length: 4\r\n\r\nP")
        scu = stack.enter_context(wire.RawScu(service.dicom_port))
        for _ in range(3):  # together longer than the limit
            time.sleep(0.4 * IDLE_TIMEOUT_SECONDS)
            slow.sendall(b"K")
            assert scu.send_c_store(slices[0]).Status == 0
        assert [connection.recv(12)[9:] for connection in connections] == [
            b"",
            b"",
            b"408",
            b"202",
            b"",
        ]
        assert scu.read_pdu()[0] == wire.ABORTED
    assert service.wait_for_series_job(slices)["code"] == INTERRUPTED
    assert not any((service.data_directory / "uploading").iterdir())


def test_max_associations(service, idle_service):
    with ExitStack() as stack:

        def open_association():
            return (
                stack.enter_context(wire.RawScu(service.dicom_port)).association_response[0]
                == wire.ACCEPTED
            )

        assert all(open_association() for _ in range(MAX_ASSOCIATIONS))
        with wire.RawScu(service.dicom_port) as scu:
            assert scu.association_response == (
                wire.REJECTED,
                bytes([0, 2, 3, 2]),
            )  # try later, PS3.8 9.3.4
    wait_until(lambda: "rejected_busy" in service.list_alert_codes())


def test_second_gateway_cannot_use_the_same_data_directory_or_port(service, tmp_path):
    ports = ["--http-port", 0, "--dicom-port", 0]
    second = run_program(
        ONCONTOUR_COMMAND, "serve", "--data-dir", service.data_directory, *ports, check=False
    )
    assert (second.returncode, "another `oncontour serve`" in second.stderr) == (1, True)
    third = run_program(
        ONCONTOUR_COMMAND,
        "serve",
        "--data-dir",
        tmp_path,
        "--http-port",
        service.http_port,
        check=False,
    )
    assert (third.returncode, "http.port: cannot listen" in third.stderr) == (1, True)


@pytest.mark.parametrize("engine", ["onnxruntime", "torchscript"])
def test_cuda_device_without_a_gpu_fails_at_startup(tmp_path, monkeypatch, engine):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "config").write_text(
        f"runtime = {format_toml({'engine': engine, 'device': 'cuda'})}"
    )
    options = ["--config", tmp_path / "config", "--data-dir", tmp_path, "--http-port", 0]
    process = run_program(
        ONCONTOUR_COMMAND, "serve", *options, "--dicom-port", 0, check=False, timeout=120
    )
    assert (process.returncode, "cannot use a GPU here" in process.stderr) == (1, True)
