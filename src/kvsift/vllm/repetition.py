"""Repeats a chat's last message before vLLM tokenizes it."""

import json
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

from kvsift.errors import KvsiftError, require_choice
from kvsift.eviction.scorers import Trail
from kvsift.models.support import Context
from kvsift.repeat.connectors import BLANK_LINE
from kvsift.repeat.layout import Planner
from kvsift.repeat.methods import parse_method
from kvsift.text.prompts import Message, Prompts, last_user_turn
from kvsift.vllm.settings import BUDGET, POLICY, REPEAT

Extra = dict[str, Any]

_prompts_of = lru_cache(4)(Prompts)


def repeated(
    llm: Any, messages: list[Message], repeat: str = "auto"
) -> tuple[list[Message], Extra]:
    """Returns the messages to give `llm.chat`, and the `extra_args` of its sampling parameters.

    `repeat` is "full", or "auto": repeat if that fits the context, and then cut.
    """
    return _repeated(llm.get_tokenizer(), llm.model_config.max_model_len, messages, repeat)


def _repeated(
    tokenizer: Any, context: int, messages: list[Message], repeat: str
) -> tuple[list[Message], Extra]:
    require_choice("repetition inside vLLM", repeat, ("none", "full", "auto"))
    method, last = parse_method(repeat), last_user_turn(messages)
    planner = Planner(method, _prompts_of(tokenizer), Context(context, None, None))
    as_text = [message | {"content": _text_of(message.get("content"))} for message in messages]
    layout = planner.lay_out(turn := planner.prompts.turn(as_text))
    if not layout.span:
        return messages, {}
    parts = planner.connector.joining(turn.text, turn.text)
    messages = list(messages)
    messages[last] = messages[last] | {"content": "".join(parts)}
    if (kept := method.cut_budget(layout, len(turn.encode(parts)))) is None:
        return messages, {}
    return messages, {POLICY: "even:trail", BUDGET: max(kept, Trail.window)}


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise KvsiftError("Only messages of text can be repeated.")
    return BLANK_LINE.join(part["text"] for part in content)


class Repeating:
    """ASGI middleware for vLLM's server, which acts on a chat's `kvsift_repeat`."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from starlette.concurrency import run_in_threadpool
        from starlette.requests import Request
        from starlette.responses import JSONResponse

        if scope["type"] != "http" or not scope["path"].endswith("/v1/chat/completions"):
            return await self._app(scope, receive, send)
        body = await Request(scope, receive).body()
        if REPEAT.encode() in body:
            try:
                body = await run_in_threadpool(_rewritten, scope["app"].state.engine_client, body)
            except KvsiftError as error:
                details = {"message": str(error), "type": "BadRequestError", "code": 400}
                return await JSONResponse({"error": details}, 400)(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        await self._app(scope, receive_again, send)


def _rewritten(engine: Any, body: bytes) -> bytes:
    try:
        request = json.loads(body)
        extra, messages = request["vllm_xargs"], list(request["messages"])
        repeat = extra.pop(REPEAT)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return body  # vLLM reports a malformed body itself.
    messages, cut = _repeated(
        engine.renderer.tokenizer, engine.model_config.max_model_len, messages, repeat
    )
    # A policy or budget in the request overrides the repetition's cut.
    extra = extra if extra.keys() & {POLICY, BUDGET} else extra | cut
    return json.dumps(request | {"messages": messages, "vllm_xargs": extra}).encode()
