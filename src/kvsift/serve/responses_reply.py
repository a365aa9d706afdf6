"""Builds a reply in OpenAI's Responses API, either whole or as server-sent events."""

import json
import time
from collections.abc import Iterable, Iterator
from itertools import count

from kvsift.protocol.bodies import Json
from kvsift.protocol.errors import ApiError
from kvsift.protocol.responses import ResponsesRequest
from kvsift.serve.blocks import Block, BlockReply
from kvsift.serve.choice import Choice, cache_figures
from kvsift.serve.logprobs import LogprobsFormatter, TokenLogprobs

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"temperature", "tool_choice", "top_logprobs", "top_p"}


class ResponsesReply(BlockReply):
    def __init__(
        self, request: ResponsesRequest, model: str, choice: Choice, formatter: LogprobsFormatter
    ) -> None:
        super().__init__(choice, shows_reasoning=True)
        self._formatter, self._sequence_numbers = formatter, count()
        # pydantic writes a NaN or an infinity as null, where the reply's own encoder would fail.
        echoed = json.loads(request.model_dump_json(include={*_ECHOED, "tools"}))
        self._envelope = echoed | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "tools": [{"type": "function"} | tool for tool in echoed["tools"]],
            "store": False,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _whole(self) -> Json:
        choice, output = self._choice, list(map(self._item, self._blocks))
        response = self._envelope | {"status": "completed", "output": output} | self._check
        if self._is_cut_short:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        prompt, written = len(choice.prompt_ids), choice.written_tokens
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cache_write_tokens": 0} | cache_figures([choice]),
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": prompt + written,
        }
        return response

    def _first_events(self) -> Iterator[Json]:
        response = self._envelope | {"status": "in_progress"}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _block_start_events(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        item |= {} if block.kind == "call" else {"content": []}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _event("response.content_part.added", block) | {"part": self._part(block)}

    def _delta_event(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> Json:
        event = _event(f"{_EVENTS[block.kind]}.delta", block) | {"delta": text}
        return event | self._logprobs(block, logprobs)

    def _block_end_events(self, block: Block) -> Iterator[Json]:
        done, item = _event(f"{_EVENTS[block.kind]}.done", block), self._item(block)
        if block.kind == "call":
            yield done | {"name": block.name, "arguments": block.text}
        else:
            yield done | {"text": block.text} | self._logprobs(block, block.logprobs)
            yield _event("response.content_part.done", block) | {"part": self._part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _last_events(self) -> Iterator[Json]:
        response = self._whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _error_events(self, error: ApiError) -> Iterator[Json]:
        # OpenAI's SDK raises an exception only for an event that has the key `error`.
        yield error.body["error"] | {"type": "error"} | error.body
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failure = {"status": "failed", "error": {"code": code, "message": str(error)}}
        yield {"type": "response.failed", "response": self._envelope | failure}

    def _encoded(self, events: Iterable[Json]) -> str:
        return super()._encoded(
            event | {"sequence_number": next(self._sequence_numbers)} for event in events
        )

    @property
    def _is_cut_short(self) -> bool:
        return self._last_delta.finish_reason == "length" and self._choice.generates

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        if self._is_cut_short and block is self._blocks[-1]:
            item["status"] = "incomplete"
        item["content"] = [self._part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        part: Json = {"type": "output_text", "text": block.text, "annotations": []}
        return part | self._logprobs(block, block.logprobs)

    def _logprobs(self, block: Block, logprobs: list[TokenLogprobs]) -> Json:
        if block.kind != "text":
            return {}
        return {"logprobs": self._formatter.for_chat(logprobs)["content"]}


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _event(kind: str, block: Block) -> Json:
    event = {"type": kind, "item_id": _item_id(block), "output_index": block.index}
    return event if block.kind == "call" else event | {"content_index": 0}
