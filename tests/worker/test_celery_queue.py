"""Assumptions about Celery and kombu, against a real Redis."""

import pytest
import trustme
from kombu.exceptions import OperationalError

from oncontour_worker.tasks.broker import is_broker_writable
from oncontour_worker.tasks.celery_queue import create_celery_sender
from tests.support.backends import run_redis
from tests.support.environment import find_free_port, run_program

pytestmark = pytest.mark.needs("redis-server", "redis-cli")


def get_queue_length(port):
    return int(run_program("redis-cli", "-p", port, "llen", "oncontour").stdout)


def test_celery_environment_variables_are_ignored(tmp_path, monkeypatch):
    with run_redis(tmp_path, port := find_free_port()):
        monkeypatch.setenv("CELERY_BROKER_URL", f"redis://127.0.0.1:{port}/1")
        create_celery_sender(f"redis://127.0.0.1:{port}/0")("job")
        assert get_queue_length(port) == 1


def test_rediss_verifies_the_certificate(tmp_path):
    authority, port, tls_port = trustme.CA(), find_free_port(), find_free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ["--tls-port", tls_port, "--tls-cert-file", pem, "--tls-key-file", pem]
    with run_redis(tmp_path, port, *tls, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{tls_port}"
        with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
            create_celery_sender(f"{url}/1")("job")  # kombu pools connections by their address
        create_celery_sender(f"{url}/0?ssl_ca_certs={ca}")("job")
        assert get_queue_length(port) == 1
        assert not is_broker_writable(f"{url}/1")
        assert is_broker_writable(f"{url}/0?ssl_ca_certs={ca}")


@pytest.mark.parametrize(
    "setting", [("maxmemory", 1), ("min-replicas-to-write", 1), ("requirepass", "another")]
)
def test_broker_that_refuses_writes_is_not_writable(tmp_path, setting):
    with run_redis(tmp_path, port := find_free_port()):
        assert is_broker_writable(url := f"redis://127.0.0.1:{port}/0")
        run_program("redis-cli", "-p", port, "config", "set", *setting)
        assert not is_broker_writable(url)
