"""uvicorn's server, which by itself would wait for ever for a client that has stalled."""

from __future__ import annotations

import asyncio
import socket
import time
from types import FrameType

import uvicorn
from fastapi import FastAPI

_GRACE = 2  # seconds without a running request, for clients to finish sending or reading


class Server(uvicorn.Server):
    """The first signal lets running requests end. A second one ends them."""

    def __init__(self, app: FastAPI):
        super().__init__(uvicorn.Config(app))
        self._state, self._is_urgent = app.state, False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._is_urgent = self.should_exit
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_connections())
        await super().shutdown(sockets)
        dropping.cancel()

    async def _drop_connections(self) -> None:
        idle_since = time.monotonic()
        while not self._is_urgent and time.monotonic() < idle_since + _GRACE:
            await asyncio.sleep(0.05)
            if self._state.under_way:
                idle_since = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
