"""strace shows that the only network peers are those in the settings."""

import re

import pytest

from oncontour_core.imaging.phantom.writing import write_zip
from tests.support import scans
from tests.support.environment import ONCONTOUR_COMMAND, find_program, run_program
from tests.support.service import Service, make_route

pytestmark = pytest.mark.needs("strace")

NSCD_SOCKET = "/var/run/nscd/socket"  # glibc tries it before it reads /etc/passwd or /etc/hosts


@pytest.fixture
def strace_command(tmp_path, monkeypatch):
    """Unsets the variables with which libraries disable telemetry, as on a new user's machine."""
    for name in (
        "CI",
        "TF_BUILD",
        "JENKINS_URL",
        "OPENVINO_TELEMETRY_OPTOUT",
        "ORT_DISABLE_TELEMETRY",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    trace_expression = "trace=execve,bind,connect,sendto,sendmsg,sendmmsg"
    return [
        find_program("strace"),
        "-DffqqA",
        "--seccomp-bpf",
        "-s0",
        "-e",
        trace_expression,
        "-o",
        tmp_path / "trace",
    ]


def read_traced_addresses(directory, syscall_pattern):
    lines = [line for path in directory.glob("trace.*") for line in path.read_text().splitlines()]
    assert any(line.startswith("execve") for line in lines)
    addresses = set()
    for line in lines:
        if re.match(syscall_pattern, line) and re.search(r"sa_family=AF_(?!NETLINK|UNSPEC)", line):
            port = re.search(r"port=htons\((\d+)\)", line)
            host = re.search(r'"([^"]*)"', line.partition("sa_family")[2])
            addresses.add((host and host[1], port and int(port[1])))
    # Nothing can be reached at port 0. With it, glibc sorts addresses and urllib3 looks for IPv6.
    return {(host, port) for host, port in addresses if port != 0 and host != NSCD_SOCKET}


@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_segment_command_opens_no_socket(tmp_path, strace_command, monkeypatch, engine):
    monkeypatch.setenv("ONCONTOUR_RUNTIME__ENGINE", engine)
    scan = write_zip(scans.make_thorax_slices(), tmp_path / "scan.zip")
    run_program([*strace_command, *ONCONTOUR_COMMAND], "segment", scan, "-o", tmp_path / "out.dcm")
    assert b"GTVp^AI" in (tmp_path / "out.dcm").read_bytes()
    assert read_traced_addresses(tmp_path, "bind|connect|send") == set()


def test_service_connects_only_to_its_database_broker_and_destination(
    tmp_path, strace_command, new_database, tps
):
    slices, database = scans.make_thorax_slices(), new_database()
    with Service(
        tmp_path, database, wrapper_command=strace_command, routes=[make_route(port=tps.port)]
    ) as service:
        service.send_c_store(slices)
        tps.wait_for_rtstructs(slices)
        job_path = f"/jobs/{service.wait_for_series_job(slices)['id']}"
        for path in (
            f"{job_path}/seg",
            f"{job_path}/nifti",
            f"{job_path}/views",
            "/docs",
            "/metrics",
            "/attention",
        ):
            service.http.get(path).raise_for_status()
    expected_ports = {tps.port}
    if database:
        expected_ports |= {service.redis_port, int(re.search(r":(\d+)/", database)[1])}
    assert read_traced_addresses(tmp_path, "connect|send") == {
        ("127.0.0.1", port) for port in expected_ports
    }
    listening_ports = (service.http_port, service.dicom_port)
    assert read_traced_addresses(tmp_path, "bind") == {
        ("127.0.0.1", port) for port in listening_ports
    }
