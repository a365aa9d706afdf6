"""Builds a reply in Anthropic's Messages API, either whole or as server-sent events."""

import json
from collections.abc import Iterator

from kvsift.models.support import Context
from kvsift.protocol.bodies import Json
from kvsift.protocol.errors import ApiError
from kvsift.serve.blocks import Block, BlockReply
from kvsift.serve.choice import Choice, cache_figures
from kvsift.serve.logprobs import TokenLogprobs

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class AnthropicReply(BlockReply):
    def __init__(self, model: str, choice: Choice, context: Context, shows_reasoning: bool) -> None:
        super().__init__(choice, shows_reasoning)
        self._context = context
        self._envelope = {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def _whole(self) -> Json:
        content = list(map(_content, self._blocks))
        return self._envelope | {"content": content, "usage": self._usage()} | self._ending()

    def _first_events(self) -> Iterator[Json]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
        yield {"type": "message_start", "message": self._envelope | empty | {"usage": usage}}

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        content = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _delta_event(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> Json:
        kind, field = _DELTAS[block.kind]
        return _delta(block, {"type": kind, field: text})

    def _block_end_events(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": block.id})
        yield {"type": "content_block_stop", "index": block.index}

    def _last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        yield error.anthropic_body

    def _ending(self) -> Json:
        choice, reason = self._choice, self._last_delta.finish_reason
        stop_text = choice.stream.stop.found if reason == "stop" else None
        if reason == "length":
            fills_context = choice.usage.tokens + len(choice.tokens) - 1 == self._context.length
            reason = "model_context_window_exceeded" if fills_context else "max_tokens"
        elif reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop_text else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_text} | self._check

    def _usage(self) -> Json:
        choice, figures = self._choice, cache_figures([self._choice])
        cached = figures.pop("cached_tokens")
        return {
            "input_tokens": len(choice.prompt_ids) - cached,  # Anthropic counts the two apart.
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": choice.written_tokens,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens},
        } | figures


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        # Nothing checks the signature, but some clients drop a block that has none.
        return {"type": "thinking", "thinking": block.text, "signature": block.id}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    arguments = json.loads(block.text or "{}")
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
