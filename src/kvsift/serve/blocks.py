"""The base of the replies that give an answer as a list of blocks: reasoning, text and calls."""

import dataclasses
import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from kvsift.protocol.bodies import Json
from kvsift.protocol.errors import ApiError
from kvsift.serve.choice import Choice, ChoiceDelta, new_call_id
from kvsift.serve.logprobs import TokenLogprobs

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    """The name of the tool that a call is to."""
    text: str = ""
    """For a call, its arguments as JSON."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    call_id: str = field(default_factory=new_call_id)


class BlockReply(ABC):
    """Divides one choice's deltas into blocks. A subclass formats the events and the reply."""

    def __init__(self, choice: Choice, shows_reasoning: bool) -> None:
        self._choice, self._shows_reasoning = choice, shows_reasoning
        self._id = uuid.uuid4().hex
        self._blocks: list[Block] = []
        self._last_delta = ChoiceDelta(0)

    async def complete(self, deltas: AsyncIterator[ChoiceDelta]) -> Json:
        async for delta in deltas:
            self._take(delta)
        return self._whole()

    async def stream(
        self, first: ChoiceDelta, later: AsyncIterator[ChoiceDelta]
    ) -> AsyncIterator[str]:
        yield self._encoded([*self._first_events(), *self._take(first)])
        try:
            async for delta in later:
                yield self._encoded(self._take(delta))
        except ApiError as error:  # The status has been sent, so the error is an event.
            yield self._encoded(self._error_events(error))
        else:
            yield self._encoded([*self._close_last_block(), *self._last_events()])

    def _take(self, delta: ChoiceDelta) -> list[Json]:
        """Adds a delta to the blocks, and returns the events that announce it."""
        events: list[Json] = []
        if delta.reasoning and self._shows_reasoning:
            events += self._write("reasoning", delta.reasoning, [])
        is_in_text = bool(self._blocks) and self._blocks[-1].kind == "text"
        if delta.text or (delta.logprobs and is_in_text):
            events += self._write("text", delta.text, delta.logprobs)
        for call in delta.calls:
            events += self._write("call", call.arguments, [], call.name)
        self._last_delta = delta
        return events

    def _write(
        self, kind: Kind, text: str, logprobs: list[TokenLogprobs], name: str = ""
    ) -> Iterator[Json]:
        if kind == "call" or not self._blocks or self._blocks[-1].kind != kind:
            yield from self._close_last_block()
            self._blocks.append(Block(kind, len(self._blocks), name))
            yield from self._block_start_events(self._blocks[-1])
        block = self._blocks[-1]
        block.text += text
        block.logprobs += logprobs
        yield self._delta_event(block, text, logprobs)

    def _close_last_block(self) -> Iterable[Json]:
        return self._block_end_events(self._blocks[-1]) if self._blocks else ()

    @property
    def _check(self) -> Json:
        check = self._last_delta.check
        return {} if check is None else {"check": dataclasses.asdict(check)}

    def _encoded(self, events: Iterable[Json]) -> str:
        return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events)

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _first_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def _block_start_events(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _delta_event(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> Json: ...

    @abstractmethod
    def _block_end_events(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _last_events(self) -> Iterable[Json]: ...

    @abstractmethod
    def _error_events(self, error: ApiError) -> Iterable[Json]: ...
