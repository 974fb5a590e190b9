"""The containers' health check, against uvicorn with the gateway's own TLS context."""

import threading
from contextlib import contextmanager
from http.client import HTTPException

import pytest
import trustme
import uvicorn
from fastapi import Response

from oncontour.healthcheck import check_gateway
from oncontour_service.settings import HttpSettings, Tls
from oncontour_service.tls import create_server_context
from tests.support.environment import find_free_port, wait_until


@contextmanager
def serve_status(settings, status):
    config = uvicorn.Config(
        Response(status_code=status), port=settings.port, lifespan="off", ws="none", log_config=None
    )
    config.load()
    config.ssl = settings.tls and create_server_context(settings.tls, "http.tls")
    server = uvicorn.Server(config)
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: server.started)
        yield
    finally:
        server.should_exit = True
        thread.join()


@pytest.mark.parametrize("mode", ["plain", "tls", "mutual tls"])
def test_check_passes_only_while_gateway_listens(tmp_path, mode):
    authority, pem, ca = trustme.CA(), tmp_path / "server.pem", tmp_path / "ca.pem"
    authority.issue_cert("oncontour.example").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    tls = Tls(certificate=pem, key=pem, client_ca=ca if mode == "mutual tls" else None)
    settings = HttpSettings(port=find_free_port(), tls=None if mode == "plain" else tls)
    with serve_status(settings, 200):
        check_gateway(settings)
    with pytest.raises(ConnectionRefusedError):
        check_gateway(settings)


def test_error_status_fails_check():
    settings = HttpSettings(port=find_free_port())
    with serve_status(settings, 500), pytest.raises(HTTPException, match="500"):
        check_gateway(settings)
