"""What is refused before a body is parsed: a missing key, or too many bytes."""

import secrets

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvsift.io.sizes import size
from kvsift.serve.errors import ApiError
from kvsift.serve.metrics import Metrics

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(error: ApiError) -> JSONResponse:
    return JSONResponse(error.body, error.status, _HEADERS.get(error.status))


class Guard:
    """Asks for the key on every route but `/health`, and counts the responses."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1/"):
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if scope["type"] == "http" and scope["path"] != "/health" and not self._admits(scope):
            message = "Give the server's API key, as 'Authorization: Bearer KEY'."
            app = error_response(ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, counting)

    def _admits(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        same = secrets.compare_digest(given.strip().encode("latin-1"), self._key.encode())
        return same and scheme.lower() == "bearer"


async def body_within(request: Request, most: int) -> bytes:
    """One that declares too many bytes is not read at all."""
    declared, body = request.headers.get("content-length", ""), bytearray()
    if not declared.isdecimal() or int(declared) <= most:
        async for part in request.stream():
            body += part
            if len(body) > most:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"The body is over this server's {size(most)}.", "request_too_large")
