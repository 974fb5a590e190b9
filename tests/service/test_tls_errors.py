"""What a failed TLS connection to a destination reports."""

import re
import ssl
from datetime import UTC, datetime

import pytest
import trustme

from oncontour_service.node import scu
from oncontour_service.settings import Destination, DicomSettings
from tests.support.environment import ROOT, run_program
from tests.support.service import PlanningSystem


def send_echo(ca_path, server_context):
    with PlanningSystem().run_scp(ssl_context=server_context) as tps:
        destination = Destination(ae_title="TPS", host="127.0.0.1", port=tps.port, tls_ca=ca_path)
        return scu.send_c_echo("ONCONTOUR", destination, DicomSettings())


@pytest.mark.parametrize(
    ("fault", "expected_pattern"),
    [
        ("another CA", "unable to get local issuer.*root CA"),
        ("another host", "mismatch.*subjectAltName"),
        ("expired", "has expired.*Renew"),
        ("no client certificate", "client certificate"),
    ],
)
def test_the_error_gives_the_cause_and_the_remedy(tmp_path, fault, expected_pattern):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    issuer = trustme.CA() if fault == "another CA" else authority
    issuer.issue_cert(
        "tps.example" if fault == "another host" else "127.0.0.1",
        not_after=datetime(2020, 1, 1, tzinfo=UTC) if fault == "expired" else None,
    ).configure_cert(context)
    if fault == "no client certificate":
        authority.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    assert re.search(expected_pattern, send_echo(tmp_path / "ca.crt", context))


@pytest.mark.needs("openssl")
@pytest.mark.parametrize("has_key_usage", [True, False])
def test_the_manuals_ca_is_trusted_and_a_plain_one_is_explained(tmp_path, has_key_usage):
    (commands,) = re.findall(
        r"```sh\n(openssl .*?)```", (ROOT / "docs/deployment.md").read_text(), re.S
    )
    commands = commands.replace("DNS:oncontour.hospital.example", "IP:127.0.0.1")
    if not has_key_usage:
        commands = re.sub(r"-addext keyUsage=\S+", "", commands)
    run_program("sh", "-ec", commands, cwd=tmp_path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "tls.crt", tmp_path / "tls.key")
    error = send_echo(tmp_path / "ca.crt", context)
    if has_key_usage:
        assert error is None
    else:
        assert re.search("does not include key usage.*keyCertSign", error)
