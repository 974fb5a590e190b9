import socket
import ssl

import httpx
import pytest
import trustme

from tests.support import scans
from tests.support.environment import wait_until
from tests.support.service import PlanningSystem, Service, get_roi_names, make_route

KEY = "a-key-of-sixteen-or-more"


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(scope="module")
def tps():
    return PlanningSystem()


def create_client_context(authority, *, has_certificate=False):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    if has_certificate:
        authority.issue_cert("scanner").configure_cert(context)
    return context


@pytest.fixture(scope="module")
def service(tmp_path_factory, authority, tps):
    directory = tmp_path_factory.mktemp("security")
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        directory / "server.pem"
    )
    tls = {"certificate": directory / "server.pem", "key": directory / "server.pem"}
    route = make_route(port=tps.port)
    route["send_to"][0]["tls_ca"] = directory / "ca.pem"
    senders = [
        {"ae_title": "SCANNER", "address": "127.0.0.1"},
        {"ae_title": "TWO", "address": "127.0.0.2/32"},
    ]
    with Service(
        directory,
        routes=[route],
        http={"api_keys": {"physics": KEY}, "tls": tls},
        dicom={
            "senders": senders,
            "tls": tls | {"client_ca": directory / "ca.pem"},
            "max_retry_seconds": 0.3,
        },
        client={
            "verify": create_client_context(authority),
            "headers": {"Authorization": f"Bearer {KEY}"},
        },
    ) as running:
        yield running


@pytest.mark.parametrize("authorization", ["", "Bearer wrong", f"Basic {KEY}", b"Bearer \xe9"])
def test_all_operations_except_health_checks_need_the_key(service, authorization):
    document = service.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            response = service.http.request(method, path, headers={"Authorization": authorization})
            assert response.status_code == (401 if operation["security"] else 200)
            assert operation["security"] or path in ("/healthz", "/readyz")


def test_unauthenticated_request_is_rejected_before_its_body_is_sent(service, authority):
    with (
        socket.create_connection(("127.0.0.1", service.http_port), timeout=30) as plain,
        create_client_context(authority).wrap_socket(
            plain, server_hostname="127.0.0.1"
        ) as connection,
    ):
        connection.sendall(
            b"POST /segment HTTP/1.1\r\nHost: a\r\n"
            b"Content-Length: 999\r\nExpect: 100-continue\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


def test_the_audit_trail_names_the_key_and_no_log_holds_it(service):
    assert service.get_job(service.submit_scan({"a": b"x"}))["sender"] == "physics@127.0.0.1"
    assert KEY not in service.log.read_text()
    with pytest.raises(httpx.TransportError):
        httpx.get(f"http://127.0.0.1:{service.http_port}/healthz", trust_env=False)


@pytest.mark.parametrize(
    ("calling_ae_title", "address", "has_certificate", "is_accepted"),
    [
        ("SCANNER", "127.0.0.1", True, True),
        ("TWO", "127.0.0.2", True, True),
        ("TWO", "127.0.0.1", True, False),
        ("SCANNER", "127.0.0.3", True, False),
        ("SCANNER", "127.0.0.1", False, False),
    ],
)
def test_a_sender_needs_its_title_its_address_and_a_certificate(
    service, authority, calling_ae_title, address, has_certificate, is_accepted
):
    tls = (create_client_context(authority, has_certificate=has_certificate), "127.0.0.1")
    with socket.create_connection(("127.0.0.1", service.dicom_port)):  # idle, and must not block
        association = service.associate(
            calling_ae_title=calling_ae_title, tls_args=tls, bind_address=(address, 0)
        )
        assert association.is_established == is_accepted
        association.release()


def test_result_is_delivered_only_to_a_trusted_certificate(service, authority, tps):
    def create_server_context(issuer):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        issuer.issue_cert("127.0.0.1").configure_cert(context)
        return context

    slices = scans.make_thorax_slices()
    with tps.run_scp(ssl_context=create_server_context(trustme.CA())):
        service.send_c_store(
            slices, tls_args=(create_client_context(authority, has_certificate=True), "127.0.0.1")
        )
        job_id = service.wait_for_series_job(slices)["id"]
        assert "trusted" in wait_until(lambda: service.get_job(job_id)["deliveries"][0]["error"])
    assert tps.list_received(slices) == []
    with tps.run_scp(ssl_context=create_server_context(authority)):
        assert get_roi_names(tps.wait_for_rtstructs(slices)[0][0]) == ["GTVp^AI"]
