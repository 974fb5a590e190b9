"""TLS 1.2 or later, for both ports and for delivery."""

import copy
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oncontour_core.errors import ConfigurationError
from oncontour_service.settings import Tls

# The X509_V_ERR_* codes of OpenSSL's x509_vfy.h.
_VALIDITY_PERIOD_CODES = (9, 10)
_UNKNOWN_ISSUER_CODES = (2, 7, 18, 19, 20, 21)
_HOST_MISMATCH_CODES = (62, 64)
_INVALID_CA_CODE = 79
_STRICT_CODES = range(80, 95)


def create_server_context(tls: Tls, setting_name: str) -> ssl.SSLContext:
    """Return a server context. Raises `ConfigurationError`, which names `setting_name`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")  # None would prompt
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise ConfigurationError(
            f"{setting_name}: the files are not a PEM certificate and its unencrypted key: {error}",
            code="invalid_tls_files",
        ) from error
    return context


def create_client_context(ca_path: Path | None, client_tls: Tls | None) -> ssl.SSLContext:
    """Return a context that trusts `ca_path`, or the system's CAs, and presents `client_tls`."""
    context = ssl.create_default_context(cafile=ca_path)
    if client_tls:
        context.load_cert_chain(client_tls.certificate, client_tls.key)
    return context


def record_tls_errors(context: ssl.SSLContext, errors: list[ssl.SSLError]) -> None:
    """Append the TLS errors of `context`'s sockets to `errors`, since pynetdicom discards them."""

    @contextmanager
    def record_error() -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            errors.append(copy.copy(error))  # the traceback would keep the socket open
            raise

    class RecordingSocket(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            with record_error():
                super().do_handshake(block)

        def read(self, *args: Any, **kwargs: Any) -> Any:
            with record_error():  # TLS 1.3 rejects a client certificate after the handshake
                return super().read(*args, **kwargs)

    context.sslsocket_class = RecordingSocket


def describe_tls_error(error: ssl.SSLError) -> str:
    """Return OpenSSL's cause for a failed client connection, and the remedy."""
    if not isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"OpenSSL reports {error.reason or 'that the connection was closed'}. Check that the "
            "peer uses TLS 1.2 or later on this port, and that it accepts our client certificate."
        )
    if error.verify_code in _VALIDITY_PERIOD_CODES:
        remedy = "Renew the certificate, or correct this machine's clock."
    elif error.verify_code in _UNKNOWN_ISSUER_CODES:
        remedy = "The CA file must hold the root CA that signed it, and any intermediate CA."
    elif error.verify_code in _HOST_MISMATCH_CODES:
        remedy = "Call it by a host name or address that is in its subjectAltName."
    elif error.verify_code == _INVALID_CA_CODE or error.verify_code in _STRICT_CODES:
        remedy = (
            "X.509 checks are strict: a CA needs a critical basicConstraints with CA:TRUE and a "
            "keyUsage with keyCertSign, and each certificate an authorityKeyIdentifier. Reissue "
            "them as docs/deployment.md shows under TLS."
        )
    else:
        remedy = "Reissue the certificate as docs/deployment.md shows under TLS."
    return f"The peer's certificate is not trusted: {error.verify_message.rstrip('.')}. {remedy}"
