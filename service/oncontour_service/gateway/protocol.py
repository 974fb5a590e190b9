"""The only code that relies on uvicorn's internals.

uvicorn starts its keep-alive timer only after a response, and cancels it at the next byte. A
connection that sends nothing, or half a request's headers, would therefore stay open for ever.
`test_idle_connections_time_out` fails without this subclass, and
`test_stock_uvicorn_has_no_idle_timeout` fails once uvicorn no longer needs it.

The base is h11's protocol, because httptools accepts headers of any size, and drops the body of a
request that offers an upgrade to HTTP/2, as Java's client does by default.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol


class IdleTimeoutProtocol(H11Protocol):
    """Closes a connection that is idle for `timeout_keep_alive` with no request in progress."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idle_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)  # cancels the previous timer
        self._start_idle_timer()

    def _start_idle_timer(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.transport.close
            )
