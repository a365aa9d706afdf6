"""The HTTP routes, and the uvicorn server that runs them."""

import asyncio
import contextlib
import gc
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kvsift.engine.engine import Engine
from kvsift.engine.model import Model
from kvsift.engine.serving import ServingScheduler
from kvsift.errors import KvsiftError
from kvsift.io.texts import Markup
from kvsift.protocol.anthropic import MessagesRequest
from kvsift.protocol.bodies import Body, Json
from kvsift.protocol.conversation import Conversation
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeRequest,
)
from kvsift.protocol.responses import ResponsesRequest
from kvsift.protocol.translated import TranslatedRequest
from kvsift.serve.anthropic_reply import AnthropicReply
from kvsift.serve.blocks import BlockReply
from kvsift.serve.choice import Choice, ChoiceDelta, Event
from kvsift.serve.completions_reply import CompletionsReply
from kvsift.serve.guard import CLIENT_LEFT, Guard, on_error, read_body, speaks_anthropic
from kvsift.serve.intake import Intake
from kvsift.serve.logprobs import LogprobsFormatter
from kvsift.serve.responses_reply import ResponsesReply
from kvsift.serve.settings import Defaults, Limits
from kvsift.store.store import Store

_TOKENIZER_THREADS = 4  # Tokenising a text takes a hundred times its size in memory.
_PARSER_THREADS = 2  # Parsing holds the interpreter's lock, so more threads would only add memory.
_SECONDS_TO_FINISH = 5
_SECONDS_TO_SEND_ERRORS = 5

T = TypeVar("T")
B = TypeVar("B", bound=Body)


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
        self._context, self._started = engine.context, datetime.now(UTC)
        self._tokenising = asyncio.Semaphore(_TOKENIZER_THREADS)
        self._parsing = asyncio.Semaphore(_PARSER_THREADS)
        self._watchers: set[asyncio.Task[None]] = set()

    async def health(self) -> Response:
        if not self.scheduler.alive:
            raise ApiError(503, "The scheduler has stopped.")
        return JSONResponse({"status": "ok"})

    async def prometheus(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, raw_request: Request) -> Response:
        listing: Json = {"object": "list"}
        if speaks_anthropic(raw_request.scope):
            listing = {"has_more": False, "first_id": self._name, "last_id": self._name}
        return JSONResponse(listing | {"data": [self._model_card(raw_request)]})

    async def model(self, raw_request: Request, name: str) -> Response:
        self._require_served(name)
        return JSONResponse(self._model_card(raw_request))

    async def chat(self, raw_request: Request) -> Response:
        return await self._complete(raw_request, await self._parse(raw_request, ChatRequest))

    async def complete(self, raw_request: Request) -> Response:
        return await self._complete(raw_request, await self._parse(raw_request, CompletionRequest))

    async def responses(self, raw_request: Request) -> Response:
        request = await self._parse(raw_request, ResponsesRequest)
        (choice,), deltas = await self._submit(raw_request, await self._translate(request))
        reply = ResponsesReply(request, self._name, choice, self._formatter)
        return await _respond(reply, deltas, request.stream)

    async def messages(self, raw_request: Request) -> Response:
        chat = await self._translate(await self._parse(raw_request, MessagesRequest))
        (choice,), deltas = await self._submit(raw_request, chat)
        reply = AnthropicReply(self._name, choice, self._context, chat.include_reasoning)
        return await _respond(reply, deltas, chat.stream)

    async def count_responses_tokens(self, raw_request: Request) -> Response:
        count = await self._count_tokens(await self._parse(raw_request, ResponsesRequest))
        return JSONResponse({"object": "response.input_tokens", "input_tokens": count})

    async def count_messages_tokens(self, raw_request: Request) -> Response:
        count = await self._count_tokens(await self._parse(raw_request, MessagesRequest))
        return JSONResponse({"input_tokens": count})

    async def tokenize(self, raw_request: Request) -> Response:
        request = await self._parse(raw_request, TokenizeRequest)

        def encode() -> list[int]:
            if (request.prompt is None) != bool(request.messages):
                raise KvsiftError("Give either a prompt or messages.")
            if request.prompt is not None:
                return self._prompts.plain(Markup(request.prompt), request.add_special_tokens)
            return self._encode(request)

        ids, context = await self._run_tokenizer(encode), self._context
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

    async def _translate(self, request: TranslatedRequest) -> ChatRequest:
        async with self._parsing:
            return await run_in_threadpool(request.as_chat)

    async def _count_tokens(self, request: TranslatedRequest) -> int:
        chat = await self._translate(request)
        return len(await self._run_tokenizer(lambda: self._encode(chat)))

    def _encode(self, conversation: Conversation) -> list[int]:
        return conversation.prompts(self._prompts).conversation(conversation.for_template())

    def _model_card(self, raw_request: Request) -> Json:
        if speaks_anthropic(raw_request.scope):
            return {
                "id": self._name,
                "type": "model",
                "created_at": self._started.isoformat(timespec="seconds"),
                "display_name": self._name,
                "lifecycle": "active",
                "max_input_tokens": self._context.length,
            }
        return {
            "id": self._name,
            "object": "model",
            "created": int(self._started.timestamp()),
            "owned_by": "kvsift",
            "max_model_len": self._context.length,
        }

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

    async def _complete(
        self, raw_request: Request, request: ChatRequest | CompletionRequest
    ) -> Response:
        choices, deltas = await self._submit(raw_request, request)
        reply = CompletionsReply(request, self._name, choices, self._formatter)
        return await _respond(reply, deltas, request.stream)

    async def _submit(
        self, raw_request: Request, request: ChatRequest | CompletionRequest
    ) -> tuple[list[Choice], AsyncIterator[ChoiceDelta]]:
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
        return choices, _deltas(events, len(choices))

    async def _cancel_when_closed(
        self, raw_request: Request, choices: list[Choice], events: asyncio.Queue[Event]
    ) -> None:
        """Cancels the choices at ASGI's disconnect: the client left, or the response was sent."""
        try:
            while (await raw_request.receive())["type"] != "http.disconnect":
                pass
        finally:
            self.scheduler.cancel(choices)
            events.put_nowait(ApiError(CLIENT_LEFT, "The client left."))


async def _deltas(events: asyncio.Queue[Event], choices: int) -> AsyncIterator[ChoiceDelta]:
    while choices:
        if isinstance(event := await events.get(), ApiError):
            raise event
        choices -= event.finish_reason is not None
        yield event


async def _respond(
    reply: CompletionsReply | BlockReply, deltas: AsyncIterator[ChoiceDelta], is_streamed: bool
) -> Response:
    if not is_streamed:
        return JSONResponse(await reply.complete(deltas))
    # The status waits for the first token, so that a failed prefill gets an error status.
    stream, headers = reply.stream(await anext(deltas), deltas), {"Cache-Control": "no-cache"}
    return StreamingResponse(stream, media_type="text/event-stream", headers=headers)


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
        app.add_exception_handler(kind, on_error)
    app.get("/health")(service.health)
    app.get("/metrics")(service.prometheus)
    app.get("/v1/models")(service.models)
    app.get("/v1/models/{name:path}")(service.model)
    app.post("/v1/chat/completions")(service.chat)
    app.post("/v1/completions")(service.complete)
    app.post("/v1/responses")(service.responses)
    app.post("/v1/responses/input_tokens")(service.count_responses_tokens)
    app.post("/v1/messages")(service.messages)
    app.post("/v1/messages/count_tokens")(service.count_messages_tokens)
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
