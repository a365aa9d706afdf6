"""Refuses a request before its body is parsed, if it lacks the API key or is too large."""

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
    """Requires the API key on every route but `/health`, and counts the responses."""

    def __init__(self, app: ASGIApp, key: str | None, metrics: Metrics) -> None:
        self._app, self._key, self._metrics = app, key, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"].startswith("/v1/"):
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        app = self._app
        if (
            scope["type"] == "http"
            and scope["path"] != "/health"
            and not self._is_authorized(scope)
        ):
            message = "Give the server's API key, as 'Authorization: Bearer KEY'."
            app = error_response(ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, count_and_send)

    def _is_authorized(self, scope: Scope) -> bool:
        if self._key is None:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        same = secrets.compare_digest(key.strip().encode("latin-1"), self._key.encode())
        return same and scheme.lower() == "bearer"


async def read_body(raw_request: Request, max_bytes: int) -> bytes:
    """Returns the body, or refuses it. A body that declares too many bytes is not read at all."""
    declared, body = raw_request.headers.get("content-length", ""), bytearray()
    if not declared.isdecimal() or int(declared) <= max_bytes:
        async for part in raw_request.stream():
            body += part
            if len(body) > max_bytes:
                break
        else:
            return bytes(body)
    raise ApiError(413, f"The body is over this server's {size(max_bytes)}.", "request_too_large")
