"""Running the app under uvicorn, and stopping it in good order."""

import asyncio
import gc
import socket
from collections.abc import Sequence

import uvicorn

from kvsift.serve.app import Service, build_app

_SECONDS_TO_FINISH = 5
_SECONDS_TO_SAY_SO = 5


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, key: str | None, origins: Sequence[str]) -> None:
        app, patience = build_app(service, key, origins), _SECONDS_TO_FINISH + _SECONDS_TO_SAY_SO
        super().__init__(
            uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=patience)
        )
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A body of many small lists sets off full collections, which stop every thread. They are
        # short if they can skip all that torch and transformers have loaded.
        gc.collect()
        gc.freeze()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Answers that are not done in time end with an error, before uvicorn would drop them."""
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self._service.turn_away)
        await super().shutdown(sockets)
