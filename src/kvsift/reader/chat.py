"""A conversation."""

from datetime import datetime
from typing import Any, Unpack

from kvsift.engine.sampling_params import Options
from kvsift.engine.stats import Stats
from kvsift.io.texts import require_text
from kvsift.models.prompts import Message, Prompts, user_message
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText, Pipeline
from kvsift.repeat.selectors import Scores


class Chat:
    """A conversation. Each turn reads, and repeats from, only what is new."""

    def __init__(
        self,
        pipeline: Pipeline,
        messages: list[Message],
        sequences: list[Any],
        prompts: Prompts,
        document: str | None = None,
        scores: Scores | None = None,
    ) -> None:
        self.messages = messages
        """The history, as roles and contents. If you edit it, the next turn rereads as needed."""
        self._pipeline, self._sequences, self._prompts = pipeline, sequences, prompts
        self._document, self._scores = document, scores
        # By place in the history: what the user said, and what the model read in its place.
        self._rewritten: dict[int, tuple[Message, tuple[str, ...]]] = {}

    def ask(self, message: str, *, on_text: OnText = None, **options: Unpack[Options]) -> Answer:
        turn, scores = _message_of("user", message), None
        if self._document is not None and not self.messages:
            turn, scores = user_message(self._document, message), self._scores
        builder = self._pipeline.turn(self._prompts.turn([*self._as_read(), turn]), scores)
        (reply,), sequences = self._pipeline.answer([builder], self._sequences, options, on_text)
        assert builder.rewritten is not None
        self._rewritten[len(self.messages)] = dict(turn), builder.rewritten.parts
        self.messages += [turn, {"role": "assistant", "content": reply.text}]
        self._sequences = sequences  # Only now, so that a turn which fails leaves no trace.
        return reply

    def stats(self) -> Stats:
        return self._pipeline.engine.stats(self._sequences)

    def _as_read(self) -> list[Message]:
        history = list(self.messages)
        for at, (said, parts) in self._rewritten.items():
            if history[at : at + 1] == [said]:
                history[at] = said | {"content": parts}
        return history


def new_chat(pipeline: Pipeline, system: str | None) -> Chat:
    opening = [] if system is None else [_message_of("system", system)]
    return Chat(pipeline, opening, [], pipeline.prompts.on(datetime.now()))


def _message_of(role: str, content: str) -> Message:
    return {"role": role, "content": require_text(f"{role} message", content)}
