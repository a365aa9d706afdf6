"""A conversation, which keeps its KV cache from one turn to the next."""

import dataclasses
from datetime import datetime
from typing import Unpack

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
        self._pipeline, self._reuse, self._stored_tokens = pipeline, reuse, 0
        self._prompts = document.prompts if document else pipeline.prompts.at_time(datetime.now())
        self._sequences = self._parents = document.parents if document else []
        # To recall a document that was cut, the chat would have to read all of it again.
        starts_from_a_cut = bool(self._parents) and pipeline.plan.evicts
        self._recalls = reuse == "wide" and pipeline.plan.can_recall and not starts_from_a_cut
        self._require_same_model = document.require_same_model if document else None
        # The document's cache is left out, so that it can be freed after the first turn.
        self._document = document._replace(sequence=None) if document else None
        # Maps an index in the history to the user's message and its parts after repetition.
        self._rewritten: dict[int, tuple[Message, tuple[str, ...]]] = {}

    def ask(self, message: str, *, on_text: OnText = None, **options: Unpack[AskOptions]) -> Answer:
        turn, scores = {"role": "user", "content": require_text("user message", message)}, None
        if self._document is not None and not self.messages:
            turn, scores = user_message(self._document.text, message), self._document.scores
        pipeline, document = self._pipeline, self._document
        builder = pipeline.turn(self._prompts.turn([*self._rewritten_history(), turn]), scores)
        if (self._parents or self._recalls) and self._require_same_model is not None:
            self._require_same_model("chat")
        recalls = self._recalls or (document is not None and not self._sequences)
        (reply,), sequences, were_drafts = pipeline.answer(
            [builder], self._parents, options, on_text, recalls, document.salt if document else None
        )
        pipeline.engine.cut(sequences, answers_ended=True)
        for sequence in sequences:
            sequence.can_be_continued = True
        assert builder.rewritten is not None
        self._rewritten[len(self.messages)] = dict(turn), builder.rewritten.parts
        self.messages += [turn, {"role": "assistant", "content": reply.text}]
        # The state changes last, so that a turn which fails leaves no trace.
        is_recalled = were_drafts or (self._recalls and pipeline.plan.evicts)
        self._sequences, self._stored_tokens = sequences, reply.read_tokens * is_recalled
        self._parents = [] if self._reuse == "none" or is_recalled else sequences
        if self._reuse != "none" and self._require_same_model is None:
            self._require_same_model = pipeline.model.watch()
        return reply

    def stats(self) -> Stats:
        engine, store = self._pipeline.engine, self._pipeline.storing.store
        stored = engine.stored_bytes(self._stored_tokens)
        stored = stored and min(stored, store.used_bytes)
        return dataclasses.replace(engine.stats(self._sequences), wide_bytes=stored)

    def _rewritten_history(self) -> list[Message]:
        history = list(self.messages)
        for index, (message, parts) in self._rewritten.items():
            if history[index : index + 1] == [message]:
                history[index] = message | {"content": parts}
        return history
