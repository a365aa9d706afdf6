"""The reader, and the documents and conversations that it holds."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import torch

from kvsift.errors import KvsiftError
from kvsift.hf.batch import Batch, empty_batch
from kvsift.hf.cache import Stats
from kvsift.hf.drafts import Look, Prompt
from kvsift.hf.prompts import Message, Prompts, Turn, user_message
from kvsift.keep.mode import Mode
from kvsift.keep.policy import PolicyLike
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText, Request, answer
from kvsift.reader.plan import Plan
from kvsift.reader.settings import Options, Settings
from kvsift.repeat.methods import Method
from kvsift.repeat.repeater import Repeater
from kvsift.repeat.selectors import Scores
from kvsift.texts import require_text


class Reader:
    """Answers questions about text, with part of it repeated, or from a cache cut to `budget`.

    The policy and the budget default to "auto" and 512, but `repeat` with neither of them
    evicts nothing. `chunk`, `hold`, `renumber` and `cache_bits` are as for `sift`.

    Every `ask` is greedy unless given `temperature`, `top_k`, `top_p` or `num_beams`, and takes
    `max_new_tokens` and `seed`. `on_text` is called with each piece of the answer as it comes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        policy: PolicyLike | None = None,
        *,
        budget: int | float | str | None = None,
        repeat: str | Method | None = None,
        compile: bool = False,
        chunk: int | None = None,
        hold: bool = False,
        renumber: bool = False,
        cache_bits: int | None = None,
    ) -> None:
        mode = Mode(chunk=chunk, hold=hold, renumber=renumber, cache_bits=cache_bits)
        plan = Plan.of(policy, budget, repeat, mode)
        self._tokenizer = tokenizer
        self._prompts = Prompts(tokenizer)
        self._empty = empty_batch(model, plan.policy, compile, plan.evicts, self._prompts)
        self._repeater = Repeater(plan.method, self._empty.model, self._prompts, mode)

    def ask(
        self, text: str, question: str, *, on_text: OnText = None, **options: Unpack[Options]
    ) -> Answer:
        """Read `text` with the question in view, which tells the policy what matters."""
        requests = self._questions([(text, question)])
        return self._answer(self._empty.fork(), requests, options, on_text)[0]

    def ask_many(
        self, pairs: Iterable[tuple[str, str]], **options: Unpack[Options]
    ) -> list[Answer]:
        """`ask` for each (text, question), decoded as one batch."""
        return self._answer(self._empty.fork(), self._questions(pairs), options)

    def complete(
        self, prompt: str, *, ending: str = "", on_text: OnText = None, **options: Unpack[Options]
    ) -> Answer:
        """Go on from `prompt`, with no chat template. A repetition comes before the `ending`."""
        request = self._request(self._prompts.raw_turn(prompt, ending))
        return self._answer(self._empty.fork(), [request], options, on_text)[0]

    def read(self, text: str) -> "Document":
        """Read and cut `text` once, for questions that are not yet known."""
        ids, batch = self._prompts.before_question(text), self._empty.fork()
        batch.context.require_fits(len(ids))
        scores: list[Scores | None] = []

        def draft(look: Look) -> Prompt:
            scores.append(self._repeater.score_opening(look, ids))
            return Prompt.document(ids)

        with batch.open():
            batch.read([draft])
        return Document(self, text, batch, scores[0])

    def chat(self, system: str | None = None) -> "Chat":
        """Start a conversation, whose cache is cut to the budget at each turn."""
        opening = [] if system is None else [_message("system", system)]
        return Chat(self, opening, self._empty.fork())

    def warm_up(self) -> float:
        """Compile now, where the first answer otherwise would. Returns the seconds it took."""
        batch = self._empty.fork()
        before = batch.stats()
        if before.compiled:
            with batch.open():
                batch.read([lambda _: Prompt([0, 0])])
                batch.step(torch.zeros(1, 1, dtype=torch.long))
        return batch.stats().warmup_s - before.warmup_s

    def _questions(
        self, pairs: Iterable[tuple[str, str]], earlier: Scores | None = None
    ) -> list[Request]:
        return [
            self._request(self._prompts.turn([user_message(text, question)]), earlier, question)
            for text, question in pairs
        ]

    def _request(
        self, turn: Turn, earlier: Scores | None = None, question: str | None = None
    ) -> Request:
        asking = None if question is None else self._prompts.question_tokens(question)
        return Request(self._repeater, self._repeater.planner.lay_out(turn), earlier, asking)

    def _answer(
        self, batch: Batch, requests: Sequence[Request], options: Options, on_text: OnText = None
    ) -> list[Answer]:
        settings = Settings.of(options)
        if not requests:
            return []
        with batch.open():
            return answer(batch, self._tokenizer, requests, settings, on_text)


class Document:
    """A text that has been read and cut. Questions leave it as it is."""

    def __init__(self, reader: Reader, text: str, batch: Batch, scores: Scores | None) -> None:
        self._reader = reader
        self._text = text
        self._batch = batch
        self._scores = scores

    def ask(self, question: str, *, on_text: OnText = None, **options: Unpack[Options]) -> Answer:
        return self._answer([question], options, on_text)[0]

    def ask_many(self, questions: Iterable[str], **options: Unpack[Options]) -> list[Answer]:
        """`ask` for each question, decoded as one batch."""
        if isinstance(questions, str):
            raise KvsiftError("ask_many takes a list of questions. For one, use ask.")
        return self._answer(questions, options, None)

    def stats(self) -> Stats:
        return self._batch.stats()

    def _answer(self, questions: Iterable[str], options: Options, on_text: OnText) -> list[Answer]:
        requests = self._reader._questions([(self._text, q) for q in questions], self._scores)
        return self._reader._answer(self._batch.fork(), requests, options, on_text)


class Chat:
    """A conversation. Each turn reads, and repeats from, only what is new."""

    def __init__(self, reader: Reader, messages: list[Message], batch: Batch) -> None:
        self.messages = messages
        """The history, as roles and contents. If you edit it, the next turn rereads as needed."""
        self._reader = reader
        self._batch = batch
        # By place in the history: what the user said, and what the model read in its place.
        self._rewritten: dict[int, tuple[Message, tuple[str, ...]]] = {}

    def ask(self, message: str, *, on_text: OnText = None, **options: Unpack[Options]) -> Answer:
        turn, reader = _message("user", message), self._reader
        request = reader._request(reader._prompts.turn([*self._as_read(), turn]))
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


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": require_text(f"{role} message", content)}
