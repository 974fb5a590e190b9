"""`python -m oncontour.healthcheck`: a container's check that its own gateway answers.

It reads the gateway's settings, so that one command serves plain HTTP, TLS and mutual TLS.
"""

import http.client
import ssl
import sys
from contextlib import closing

from oncontour.settings import load_settings
from oncontour_core.errors import ConfigurationError
from oncontour_service.settings import HttpSettings

_TIMEOUT_SECONDS = 5
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def check_gateway(settings: HttpSettings) -> None:
    """Raise `OSError` or `http.client.HTTPException` unless the gateway at `settings` answers."""
    host = _LOOPBACK_OF_WILDCARD.get(settings.host, settings.host)
    connection = http.client.HTTPConnection(host, settings.port, _TIMEOUT_SECONDS)
    if settings.tls:
        # The certificate names the host that clients use. The check sends no key and no data.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        connection = http.client.HTTPSConnection(
            host, settings.port, timeout=_TIMEOUT_SECONDS, context=context
        )
    with closing(connection):
        connection.connect()
        if settings.tls and settings.tls.client_ca:
            # A request would need a client certificate. A TLS 1.3 client completes the handshake
            # without one, and the server's half of it runs in the gateway's event loop.
            return
        connection.request("GET", "/healthz")
        if (status := connection.getresponse().status) != http.client.OK:
            raise http.client.HTTPException(f"/healthz answered with status {status}")


if __name__ == "__main__":
    try:
        check_gateway(load_settings().http)
    except (ConfigurationError, OSError, http.client.HTTPException) as error:
        sys.exit(f"The gateway is not healthy: {error}")
