"""A conversation, which keeps its KV cache from one turn to the next."""

import dataclasses
from datetime import datetime
from typing import Any, Unpack

from kvsift.engine.sampling_params import Reuse, require_reuse
from kvsift.engine.sequence import Stats
from kvsift.io.texts import require_text
from kvsift.reader.answering import Answer, OnText, Pipeline, PrefilledText
from kvsift.reader.marking import AskOptions
from kvsift.text.prompts import Message, system_messages, user_message


class Chat:
    """A conversation. Each turn prefills only what is new, and repeats only from that."""

    def __init__(
        self, pipeline: Pipeline, system: str | None, reuse: Reuse, document: PrefilledText | None
    ) -> None:
        require_reuse(reuse)
        self.messages = system_messages(system)
        """The history, as roles and contents. If you edit it, the next turn prefills again."""
        self._pipeline, self._reuse, self._wide = pipeline, reuse, list[Any]()
        self._prompts = document.prompts if document else pipeline.prompts.at_time(datetime.now())
        self._sequences = self._parents = [document.sequence] if document else []
        self._require_same_model = document.require_same_model if document else None
        # The document's cache is left out, so that it can be freed after the first turn.
        self._document = document._replace(sequence=None) if document else None
        # Maps an index in the history to the user's message and its parts after repetition.
        self._rewritten: dict[int, tuple[Message, tuple[str, ...]]] = {}

    def ask(self, message: str, *, on_text: OnText = None, **options: Unpack[AskOptions]) -> Answer:
        turn, scores = {"role": "user", "content": require_text("user message", message)}, None
        if self._document is not None and not self.messages:
            turn, scores = user_message(self._document.text, message), self._document.scores
        pipeline, keeps_wide = self._pipeline, self._reuse == "wide"
        builder = pipeline.turn(self._prompts.turn([*self._rewritten_history(), turn]), scores)
        if self._parents and self._require_same_model is not None:
            self._require_same_model("chat")
        (reply,), sequences, wide = pipeline.answer(
            [builder], self._parents, options, on_text, keeps_wide
        )
        pipeline.engine.cut(sequences, answers_ended=True)
        for sequence in sequences:
            sequence.can_be_continued = True
        assert builder.rewritten is not None
        self._rewritten[len(self.messages)] = dict(turn), builder.rewritten.parts
        self.messages += [turn, {"role": "assistant", "content": reply.text}]
        # The state changes last, so that a turn which fails leaves no trace.
        self._sequences, self._wide = sequences, wide
        self._parents = [] if self._reuse == "none" else wide or sequences
        if self._parents and self._require_same_model is None:
            self._require_same_model = pipeline.model.watch()
        return reply

    def stats(self) -> Stats:
        stats = self._pipeline.engine.stats
        return dataclasses.replace(stats(self._sequences), wide_bytes=stats(self._wide).cache_bytes)

    def _rewritten_history(self) -> list[Message]:
        history = list(self.messages)
        for index, (message, parts) in self._rewritten.items():
            if history[index : index + 1] == [message]:
                history[index] = message | {"content": parts}
        return history
