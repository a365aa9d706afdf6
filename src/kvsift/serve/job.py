"""One choice of one request, as the scheduler sees it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvsift.reader.answering import Request
from kvsift.reader.plan import Plan
from kvsift.serve.protocol import ApiError
from kvsift.serve.writer import Writer


class Piece(NamedTuple):
    choice: int
    text: str
    finish_reason: str | None


Event = Piece | ApiError


@dataclass(eq=False, kw_only=True)
class Job:
    choice: int
    request: Request
    plan: Plan
    document: list[int]
    """The start of the prompt, if it is to be cut apart and kept for other questions."""
    writer: Writer
    most_tokens: int
    reserved_bytes: int
    """The most cache that it will hold from now on."""
    tell: Callable[[Event], None]
    cancelled: bool = False
    reused_tokens: int = 0
    kept_tokens: int = 0
    cache_bytes: int = 0
    last_token: int = 0
    arrived: float = field(default_factory=time.perf_counter)

    @property
    def over(self) -> bool:
        return self.cancelled or self.writer.finish_reason is not None

    def put(self, token: int) -> None:
        self.last_token = token
        text = self.writer.put(token, self.most_tokens)
        if text or self.writer.finish_reason or self.writer.written == 1:
            self.tell(Piece(self.choice, text, self.writer.finish_reason))

    def fail(self, error: ApiError) -> None:
        self.cancelled = True
        self.tell(error)
