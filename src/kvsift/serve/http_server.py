"""Runs the app under uvicorn, and shuts it down gracefully."""

import asyncio
import gc
import socket
from collections.abc import Sequence

import uvicorn

from kvsift.serve.app import Service, build_app

_SECONDS_TO_FINISH = 5
_SECONDS_TO_SEND_ERRORS = 5


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, key: str | None, origins: Sequence[str]) -> None:
        app = build_app(service, key, origins)
        timeout = _SECONDS_TO_FINISH + _SECONDS_TO_SEND_ERRORS
        super().__init__(
            uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=timeout)
        )
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A body of many small lists sets off full collections, which stop every thread. They are
        # short if they can skip all that torch and transformers have loaded.
        gc.collect()
        gc.freeze()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Ends answers that are not done in time with an error, before uvicorn drops them."""
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self._service.abort_all)
        await super().shutdown(sockets)
