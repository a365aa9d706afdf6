"""The HTTP layer: the routes, the checks of the API key and the body's size, and uvicorn."""

import asyncio
import contextlib
import gc
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvsift.engine.engine import Engine
from kvsift.engine.model import Model
from kvsift.engine.serving import ServingScheduler
from kvsift.errors import KvsiftError
from kvsift.io.sizes import size
from kvsift.io.texts import Markup
from kvsift.serve.bodies import Body
from kvsift.serve.choice import Choice, ChoiceDelta, Event
from kvsift.serve.errors import ApiError, as_api_error
from kvsift.serve.intake import Intake
from kvsift.serve.logprobs import LogprobsFormatter
from kvsift.serve.metrics import Metrics
from kvsift.serve.prompts import chat_prompts
from kvsift.serve.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from kvsift.serve.replies import Reply
from kvsift.serve.settings import Defaults, Limits
from kvsift.store.store import Store

_CLIENT_LEFT = 499  # nginx's status for this. No client receives it.
_TOKENIZER_THREADS = 4  # Tokenising a text takes a hundred times its size in memory.
_PARSER_THREADS = 2  # Parsing holds the interpreter's lock, so more threads would only add memory.
_SECONDS_TO_FINISH = 5
_SECONDS_TO_SEND_ERRORS = 5
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

T = TypeVar("T")
B = TypeVar("B", bound=Body)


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
        if not self._is_authorized(scope):
            message = "Give the server's API key, as 'Authorization: Bearer KEY'."
            app = error_response(ApiError(401, message, "invalid_api_key"))
        await app(scope, receive, count_and_send)

    def _is_authorized(self, scope: Scope) -> bool:
        if self._key is None or scope["type"] != "http" or scope["path"] == "/health":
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


class Service:
    def __init__(
        self,
        name: str,
        model: Model,
        engine: Engine[Any],
        defaults: Defaults,
        limits: Limits,
        store: Store,
    ) -> None:
        self.scheduler = ServingScheduler(engine, limits.cache_bytes, limits.batch)
        self._intake = Intake(self.scheduler, model, defaults, limits, store)
        self.metrics = self._intake.metrics
        self._name, self._limits, self._prompts = name, limits, model.prompts
        self._formatter = LogprobsFormatter(model.prompts.tokenizer)
        self._stopping: ApiError | None = None
        self._model_card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "kvsift",
            "max_model_len": engine.context.length,
        }
        self._tokenising = asyncio.Semaphore(_TOKENIZER_THREADS)
        self._parsing = asyncio.Semaphore(_PARSER_THREADS)
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Response:
        if not self.scheduler.alive:
            raise ApiError(503, "The scheduler has stopped.")
        return JSONResponse({"status": "ok"})

    async def prometheus(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_card]})

    async def model(self, name: str) -> Response:
        self._require_served(name)
        return JSONResponse(self._model_card)

    async def chat(self, raw_request: Request) -> Response:
        return await self._answer(raw_request, await self._parse(raw_request, ChatRequest))

    async def complete(self, raw_request: Request) -> Response:
        return await self._answer(raw_request, await self._parse(raw_request, CompletionRequest))

    async def tokenize(self, raw_request: Request) -> Response:
        request = await self._parse(raw_request, TokenizeRequest)

        def encode() -> list[int]:
            if (request.prompt is None) != bool(request.messages):
                raise KvsiftError("Give either a prompt or messages.")
            if request.prompt is not None:
                return self._prompts.plain(Markup(request.prompt), request.add_special_tokens)
            return chat_prompts(request, self._prompts).conversation(request.for_template())

        ids, context = await self._run_tokenizer(encode), self.scheduler.engine.context
        return JSONResponse({"count": len(ids), "max_model_len": context.length, "tokens": ids})

    async def detokenize(self, raw_request: Request) -> Response:
        request = await self._parse(raw_request, DetokenizeRequest)
        self._intake.require_tokens("tokens", request.tokens)
        text = await self._run_tokenizer(lambda: self._prompts.tokenizer.decode(request.tokens))
        return JSONResponse({"prompt": text})

    def abort_all(self) -> None:
        """Ends every request with an error, including those still being tokenised."""
        self._stopping = ApiError(503, "The server is shutting down.", "shutting_down")
        self.scheduler.fail_all(self._stopping)

    async def _parse(self, raw_request: Request, kind: type[B]) -> B:
        """Validates the body on another thread, so that a large one blocks no other route."""
        body = await read_body(raw_request, self._limits.body_bytes)
        async with self._parsing:
            request = await run_in_threadpool(kind.parse, body)
        self._require_served(request.model)
        return request

    async def _run_tokenizer(self, work: Callable[[], T]) -> T:
        async with self._tokenising:
            result = await run_in_threadpool(work)
        if self._stopping:
            raise self._stopping
        return result

    def _require_served(self, name: str | None) -> None:
        if name is not None and name != self._name:
            message = f"This server has only the model {self._name!r}."
            raise ApiError(404, message, "model_not_found", "model")

    async def _answer(
        self, raw_request: Request, request: ChatRequest | CompletionRequest
    ) -> Response:
        self._intake.require_room()  # A full queue is refused before any tokenising.
        events, loop = asyncio.Queue[Event](), asyncio.get_running_loop()

        def send(event: Event) -> None:
            with contextlib.suppress(RuntimeError):  # The loop closes when the server stops.
                loop.call_soon_threadsafe(events.put_nowait, event)

        choices = await self._run_tokenizer(lambda: self._intake.choices(request, send))
        self._intake.submit(choices)
        watcher = asyncio.create_task(self._cancel_when_closed(raw_request, choices, events))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        reply = Reply(request, self._name, choices, self._formatter)
        deltas = _deltas(events, len(choices))
        if not request.stream:
            return JSONResponse(await reply.complete(deltas))
        # The status waits for the first token, so that a failed prefill gets an error status.
        stream, headers = reply.stream(await anext(deltas), deltas), {"Cache-Control": "no-cache"}
        return StreamingResponse(stream, media_type="text/event-stream", headers=headers)

    async def _cancel_when_closed(
        self, raw_request: Request, choices: list[Choice], events: asyncio.Queue[Event]
    ) -> None:
        """Cancels the choices at ASGI's disconnect: the client left, or the response was sent."""
        try:
            while (await raw_request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.scheduler.cancel(choices)
            events.put_nowait(ApiError(_CLIENT_LEFT, "The client left."))


async def _deltas(events: asyncio.Queue[Event], choices: int) -> AsyncIterator[ChoiceDelta]:
    while choices:
        if isinstance(event := await events.get(), ApiError):
            raise event
        choices -= event.finish_reason is not None
        yield event


async def _on_error(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(_CLIENT_LEFT, "The client left.")
    return error_response(as_api_error(error))


def build_app(service: Service, key: str | None, origins: Sequence[str]) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        service.scheduler.open()
        yield
        await run_in_threadpool(service.scheduler.close)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.add_middleware(Guard, key=key, metrics=service.metrics)
    if origins:  # CORS wraps the guard, since a browser's preflight carries no key.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    for kind in (ApiError, KvsiftError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)
    app.get("/health")(service.health)
    app.get("/metrics")(service.prometheus)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.complete)
    app.post("/tokenize")(service.tokenize)
    app.post("/detokenize")(service.detokenize)
    return app


class HttpServer(uvicorn.Server):
    def __init__(self, service: Service, key: str | None, origins: Sequence[str]) -> None:
        app = build_app(service, key, origins)
        timeout = _SECONDS_TO_FINISH + _SECONDS_TO_SEND_ERRORS
        super().__init__(
            uvicorn.Config(app, ws="none", log_level="warning", timeout_graceful_shutdown=timeout)
        )
        self._service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        # A body of many small lists sets off full garbage collections, which stop every thread.
        # Freezing lets them skip all that torch and transformers have loaded, so they are short.
        gc.collect()
        gc.freeze()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Sends an error to each answer that does not finish in time, before uvicorn drops it."""
        asyncio.get_running_loop().call_later(_SECONDS_TO_FINISH, self._service.abort_all)
        await super().shutdown(sockets)
