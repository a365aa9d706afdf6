"""What every HTTP request meets first: the API key, the limit on its body, and errors' shapes."""

import secrets

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvsift.io.sizes import size
from kvsift.protocol.errors import ApiError, as_api_error
from kvsift.serve.metrics import Metrics

CLIENT_LEFT = 499  # nginx's status for this. No client receives it.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def speaks_anthropic(scope: Scope) -> bool:
    """Returns whether a request is in Anthropic's API, which shares `/v1/models` with OpenAI's."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def error_response(scope: Scope, error: ApiError) -> JSONResponse:
    body = error.anthropic_body if speaks_anthropic(scope) else error.body
    return JSONResponse(body, error.status, _HEADERS.get(error.status))


async def on_error(raw_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(CLIENT_LEFT, "The client left.")
    return error_response(raw_request.scope, as_api_error(error))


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
        if not self._is_authorized(scope):
            header = "x-api-key: KEY" if speaks_anthropic(scope) else "Authorization: Bearer KEY"
            message = f"Give the server's API key, as '{header}'."
            app = error_response(scope, ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, count_and_send)

    def _is_authorized(self, scope: Scope) -> bool:
        if self._key is None or scope["type"] != "http" or scope["path"] == "/health":
            return True
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = [token] if scheme.lower() == "bearer" else []
        keys += [headers.get("x-api-key", "")] if speaks_anthropic(scope) else []
        expected = self._key.encode()
        return any(secrets.compare_digest(key.strip().encode("latin-1"), expected) for key in keys)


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
