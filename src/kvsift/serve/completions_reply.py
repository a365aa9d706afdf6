"""Builds the reply to a chat or a completion, either whole or as server-sent events."""

import dataclasses
import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator

from kvsift.protocol.bodies import Json
from kvsift.protocol.errors import ApiError
from kvsift.protocol.requests import ChatRequest, CompletionRequest
from kvsift.serve.choice import Choice, ChoiceDelta, cache_figures, new_call_id
from kvsift.serve.logprobs import LogprobsFormatter, TokenLogprobs


class CompletionsReply:
    def __init__(
        self,
        request: ChatRequest | CompletionRequest,
        model: str,
        choices: list[Choice],
        formatter: LogprobsFormatter,
    ) -> None:
        self._request, self._choices, self._formatter = request, choices, formatter
        self._chat = isinstance(request, ChatRequest)
        reply_id = ("chatcmpl-" if self._chat else "cmpl-") + uuid.uuid4().hex
        self._envelope = {"id": reply_id, "created": int(time.time()), "model": model}
        self._begun: set[int] = set()
        self._calls, self._offsets = Counter[int](), Counter[int]()

    async def complete(self, deltas: AsyncIterator[ChoiceDelta]) -> Json:
        merged = [ChoiceDelta(choice.index) for choice in self._choices]
        async for delta in deltas:
            merged[delta.index].extend(delta)
        kind = "chat.completion" if self._chat else "text_completion"
        choices = list(map(self._choice, merged))
        return self._envelope | {"object": kind, "choices": choices, "usage": self._usage()}

    async def stream(
        self, first: ChoiceDelta, later: AsyncIterator[ChoiceDelta]
    ) -> AsyncIterator[str]:
        has_usage = self._request.stream_options.include_usage
        kind = "chat.completion.chunk" if self._chat else "text_completion"
        envelope = self._envelope | {"object": kind}

        def chunk(delta: ChoiceDelta) -> str:
            usage = {"usage": None} if has_usage else {}
            return _event(envelope | {"choices": [self._choice(delta)]} | usage)

        if self._chat:
            # OpenAI's SDK stores choices in the order of their first chunks, and counts twice any
            # log-probability in a first chunk. So each choice starts with an empty chunk.
            for choice in self._choices:
                yield chunk(ChoiceDelta(choice.index))
        yield chunk(first)
        try:
            async for delta in later:
                yield chunk(delta)
        except ApiError as error:  # The status has been sent, so the error is an event.
            yield _event(error.body)
            return
        if has_usage:
            yield _event(envelope | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, delta: ChoiceDelta) -> Json:
        request, index, is_first = self._request, delta.index, delta.index not in self._begun
        self._begun.add(index)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason}
        if delta.check is not None:
            choice["check"] = dataclasses.asdict(delta.check)
        if isinstance(request, CompletionRequest):
            return choice | self._completion(request, delta, echoes=request.echo and is_first)
        if request.num_logprobs is not None:
            choice["logprobs"] = self._formatter.for_chat(delta.logprobs)
        message = ({"role": "assistant"} if is_first else {}) | self._message(request, delta)
        if request.stream:
            return choice | {"delta": message}
        return choice | {"message": message | {"refusal": None}}

    def _message(self, request: ChatRequest, delta: ChoiceDelta) -> Json:
        message: Json = {"content": delta.text or (None if delta.calls else "")}
        if delta.reasoning and request.include_reasoning:
            # Clients differ in which of the two fields they read.
            message |= dict.fromkeys(("reasoning", "reasoning_content"), delta.reasoning)
        for call in delta.calls:
            index = {"index": self._calls[delta.index]} if request.stream else {}
            self._calls[delta.index] += 1
            entry = {"id": new_call_id(), "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(index | entry)
        return message

    def _completion(self, request: CompletionRequest, delta: ChoiceDelta, echoes: bool) -> Json:
        choice, text = self._choices[delta.index], delta.text
        if echoes:
            prompt = request.prompt[delta.index // request.n]
            text = (prompt if isinstance(prompt, str) else choice.detokenize(prompt)) + text
        if request.logprobs is None:
            return {"text": text}
        items = [*map(TokenLogprobs, choice.prompt.logprobs if echoes else []), *delta.logprobs]
        first = choice.prompt_ids[0] if echoes else None
        logprobs = self._formatter.for_completion(items, self._offsets[delta.index], first)
        self._offsets[delta.index] += sum(map(len, logprobs["tokens"]))
        return {"text": text, "logprobs": logprobs}

    def _usage(self) -> Json:
        firsts = self._choices[:: self._request.n]  # A prompt is counted once, whatever `n` is.
        prompt = sum(len(choice.prompt_ids) for choice in firsts)
        completion = sum(choice.written_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": cache_figures(firsts),
            "completion_tokens_details": {
                "reasoning_tokens": sum(choice.reasoning_tokens for choice in self._choices)
            },
        }


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
