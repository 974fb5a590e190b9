"""Why `IdleTimeoutProtocol` exists. `test_limits.py` tests it through the running service."""

import asyncio
import socket

import pytest
import uvicorn
from fastapi import FastAPI


@pytest.mark.parametrize("request_bytes", [b"", b"GET / HTTP/1.1\r\n"])
def test_stock_uvicorn_has_no_idle_timeout(request_bytes):
    """If this fails, uvicorn has gained the timeout, and `gateway/protocol.py` can be deleted."""
    options = {"lifespan": "off", "ws": "none", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(FastAPI(), http="h11", timeout_keep_alive=0, **options))

    async def check_connection_stays_open(listener):
        serving = asyncio.create_task(server.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        try:
            writer.write(request_bytes)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(reader.read(), 0.3)
            assert len(server.server_state.connections) == 1
        finally:
            writer.close()
            server.should_exit = True
            await serving

    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(check_connection_stays_open(listener))
