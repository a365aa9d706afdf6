"""OpenAI's responses, whole and streamed."""

import json
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator

from kvsift.serve.bodies import Json
from kvsift.serve.choice import Choice, Piece
from kvsift.serve.errors import ApiError
from kvsift.serve.protocol import ChatRequest, CompletionRequest
from kvsift.serve.token_scores import Scored, TokenScores
from kvsift.text.prompts import Prompts

_CALL_ID_LETTERS = 9  # Mistral's templates take no other length.


class Reply:
    def __init__(
        self,
        asked: ChatRequest | CompletionRequest,
        model: str,
        choices: list[Choice],
        prompts: Prompts,
        scores: TokenScores,
    ) -> None:
        self._asked, self._choices, self._chat = asked, choices, isinstance(asked, ChatRequest)
        self._prompts, self._scores = prompts, scores
        prefix = "chatcmpl" if self._chat else "cmpl"
        self._head = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()
        self._calls, self._offsets = Counter[int](), Counter[int]()

    async def whole(self, pieces: AsyncIterator[Piece]) -> Json:
        wholes = [Piece(own.index) for own in self._choices]
        async for piece in pieces:
            wholes[piece.choice].extend(piece)
        kind = "chat.completion" if self._chat else "text_completion"
        choices = list(map(self._choice, wholes))
        return self._head | {"object": kind, "choices": choices, "usage": self._usage()}

    async def events(self, first: Piece, later: AsyncIterator[Piece]) -> AsyncIterator[str]:
        counts = self._asked.stream_options.include_usage
        head = self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion"}

        def chunk(piece: Piece) -> str:
            usage = {"usage": None} if counts else {}
            return _event(head | {"choices": [self._choice(piece)]} | usage)

        if self._chat:
            # OpenAI's SDK files choices in the order of their first chunks, and counts twice any
            # log-probability that comes in one.
            for choice in self._choices:
                yield chunk(Piece(choice.index))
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

    def _choice(self, piece: Piece) -> Json:
        asked, is_first = self._asked, piece.choice not in self._begun
        self._begun.add(piece.choice)
        choice = {"index": piece.choice, "logprobs": None, "finish_reason": piece.finish_reason}
        if isinstance(asked, CompletionRequest):
            return choice | self._completion(asked, piece, echoes=asked.echo and is_first)
        said = ({"role": "assistant"} if is_first else {}) | self._said(piece)
        scored = (
            {} if asked.likeliest is None else {"logprobs": self._scores.in_chat(piece.logprobs)}
        )
        return (
            choice
            | scored
            | ({"delta": said} if asked.stream else {"message": said | {"refusal": None}})
        )

    def _said(self, piece: Piece) -> Json:
        said: Json = {"content": piece.text or (None if piece.calls else "")}
        # Clients differ in which of the two fields they read.
        if (
            piece.reasoning
            and isinstance(self._asked, ChatRequest)
            and self._asked.include_reasoning
        ):
            said |= dict.fromkeys(("reasoning", "reasoning_content"), piece.reasoning)
        for call in piece.calls:
            place = {"index": self._calls[piece.choice]} if self._asked.stream else {}
            self._calls[piece.choice] += 1
            own = {"id": uuid.uuid4().hex[:_CALL_ID_LETTERS], "type": "function"}
            said.setdefault("tool_calls", []).append(place | own | {"function": call._asdict()})
        return said

    def _completion(self, asked: CompletionRequest, piece: Piece, echoes: bool) -> Json:
        choice, text = self._choices[piece.choice], piece.text
        if echoes:
            prompt = asked.prompt[piece.choice // asked.n]
            text = (prompt if isinstance(prompt, str) else self._prompts.decode(prompt)) + text
        if asked.logprobs is None:
            return {"text": text}
        found = [*map(Scored, choice.prompt.logprobs if echoes else []), *piece.logprobs]
        first = choice.prompt_ids[0] if echoes else None
        scores = self._scores.in_completion(found, self._offsets[piece.choice], first)
        self._offsets[piece.choice] += sum(map(len, scores["tokens"]))
        return {"text": text, "logprobs": scores}

    def _usage(self) -> Json:
        each_prompt = self._choices[:: self._asked.n]
        prompt = sum(len(own.prompt_ids) for own in each_prompt)
        written = sum(len(own.tokens) for own in self._choices if own.writes)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {
                "cached_tokens": sum(own.reused_tokens for own in each_prompt),
                "repeated_tokens": sum(own.prompt.repeated_tokens for own in each_prompt),
                "kept_tokens": sum(own.usage.kept_tokens for own in each_prompt),
                "cache_bytes": sum(own.usage.cache_bytes for own in each_prompt),
                "held_bytes": sum(own.usage.held_bytes for own in each_prompt),
                "state_bytes": sum(own.usage.state_bytes for own in each_prompt),
            },
        }


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
