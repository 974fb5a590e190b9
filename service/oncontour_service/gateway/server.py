"""The uvicorn server that runs the gateway."""

import math
import socket

import uvicorn

from oncontour_core.errors import ConfigurationError
from oncontour_service.application.service import Service
from oncontour_service.gateway.app import create_app
from oncontour_service.gateway.authentication import Authenticator
from oncontour_service.gateway.protocol import IdleTimeoutProtocol
from oncontour_service.settings import HttpSettings
from oncontour_service.tls import create_server_context

_SHUTDOWN_TIMEOUT_SECONDS = 20
_MAX_HEADER_BYTES = 2**16


class _Server(uvicorn.Server):
    """Prints the sign-in link once the port accepts requests."""

    def __init__(
        self, config: uvicorn.Config, http: HttpSettings, authenticator: Authenticator
    ) -> None:
        super().__init__(config)
        self._http = http
        self._authenticator = authenticator

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():
            url = self._http.format_url(listener.getsockname()[1])
            self._authenticator.print_sign_in_link(url)


def open_listening_socket(http: HttpSettings) -> socket.socket:
    """Bind `http.host` and `http.port`. Raises `ConfigurationError` if that fails."""
    family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
    try:
        listener = socket.create_server((http.host, http.port), family=family, backlog=512)
    except OSError as error:
        raise ConfigurationError(
            f"http.port: cannot listen on {http.host}:{http.port}: {error.strerror}.",
            code="port_unavailable",
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def create_http_server(service: Service) -> uvicorn.Server:
    """Return a server to run on the socket from `open_listening_socket`."""
    app = create_app(service)
    config = uvicorn.Config(
        app,
        http=IdleTimeoutProtocol,
        h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
        timeout_keep_alive=math.ceil(service.settings.http.idle_timeout_seconds),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # a query may hold a patient's ID
        server_header=False,
        proxy_headers=False,  # X-Forwarded-For could falsify the audit trail's address
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    config.load()
    if tls := service.settings.http.tls:
        config.ssl = create_server_context(tls, "http.tls")
    return _Server(config, service.settings.http, app.state.authenticator)
