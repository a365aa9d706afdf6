"""OpenAI's responses, whole and streamed."""

import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from kvsift.serve.choice import Choice, Piece
from kvsift.serve.protocol import ApiError, ChatRequest, Generation

Json = dict[str, Any]


class Reply:
    def __init__(self, asked: Generation, model: str, choices: list[Choice]) -> None:
        self._asked, self._choices, self._chat = asked, choices, isinstance(asked, ChatRequest)
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        texts = [""] * len(self._choices)
        async for piece in pieces:
            texts[piece.choice] += piece.text
        choices = [
            self._choice(
                Piece(own.index, text, own.finish_reason),
                message={"role": "assistant", "content": text, "refusal": None},
            )
            for own, text in zip(self._choices, texts, strict=True)
        ]
        kind = "chat.completion" if self._chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def events(self, first: Piece, later: AsyncIterator[Piece]) -> AsyncIterator[str]:
        counts, begun = self._asked.stream_options.include_usage, set[int]()
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}

        def chunk(piece: Piece) -> str:
            role = {} if piece.choice in begun else {"role": "assistant"}
            begun.add(piece.choice)
            choice = self._choice(piece, delta=role | {"content": piece.text})
            return _event(head | {"choices": [choice]} | ({"usage": None} if counts else {}))

        yield chunk(first)
        try:
            async for piece in later:
                yield chunk(piece)
        except ApiError as error:  # The status has been sent.
            yield _event(error.body)
            return
        if counts:
            yield _event(head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece, **in_chat: Json) -> Json:
        common = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        return common | (in_chat if self._chat else {"text": piece.text})

    def _usage(self) -> Json:
        each_prompt = self._choices[:: self._asked.n]
        prompt = sum(len(own.prompt_ids) for own in each_prompt)
        written = sum(len(own.tokens) for own in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {
                "cached_tokens": sum(own.reused_tokens for own in each_prompt),
                "repeated_tokens": sum(own.turn.repeated_tokens for own in each_prompt),
                "kept_tokens": sum(own.usage.kept_tokens for own in each_prompt),
                "cache_bytes": sum(own.usage.cache_bytes for own in each_prompt),
                "held_bytes": sum(own.usage.held_bytes for own in each_prompt),
            },
        }


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
