"""A conversation."""

from typing import TYPE_CHECKING, Unpack

from kvsift.engine.batch import Batch
from kvsift.engine.sampling_params import Options
from kvsift.integrations.transformers.cache import Stats
from kvsift.io.texts import require_text
from kvsift.models.prompts import Message, Prompts, user_message
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText
from kvsift.repeat.selectors import Scores

if TYPE_CHECKING:
    from kvsift.reader.reader import Reader


class Chat:
    """A conversation. Each turn reads, and repeats from, only what is new."""

    def __init__(
        self,
        reader: "Reader",
        messages: list[Message],
        batch: Batch,
        prompts: Prompts,
        document: str | None = None,
        scores: Scores | None = None,
    ) -> None:
        self.messages = messages
        """The history, as roles and contents. If you edit it, the next turn rereads as needed."""
        self._reader, self._batch, self._prompts = reader, batch, prompts
        self._document, self._scores = document, scores
        # By place in the history: what the user said, and what the model read in its place.
        self._rewritten: dict[int, tuple[Message, tuple[str, ...]]] = {}

    def ask(self, message: str, *, on_text: OnText = None, **options: Unpack[Options]) -> Answer:
        turn, reader, scores = message_of("user", message), self._reader, None
        if self._document is not None and not self.messages:
            turn, scores = user_message(self._document, message), self._scores
        request = reader._request(self._prompts.turn([*self._as_read(), turn]), scores)
        batch = self._batch.fork()  # A turn that fails leaves no trace.
        reply = reader._answer(batch, [request], options, on_text)[0]
        assert request.rewritten is not None
        self._rewritten[len(self.messages)] = dict(turn), request.rewritten.parts
        self.messages += [turn, {"role": "assistant", "content": reply.text}]
        self._batch = batch
        return reply

    def stats(self) -> Stats:
        return self._batch.stats()

    def _as_read(self) -> list[Message]:
        history = list(self.messages)
        for at, (said, parts) in self._rewritten.items():
            if history[at : at + 1] == [said]:
                history[at] = said | {"content": parts}
        return history


def message_of(role: str, content: str) -> Message:
    return {"role": role, "content": require_text(f"{role} message", content)}
