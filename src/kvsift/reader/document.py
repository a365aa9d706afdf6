"""A text that has been read and cut, in memory or from a file."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from kvsift.engine.batch import Batch, SiftedBatch
from kvsift.engine.sampling_params import Options
from kvsift.errors import KvsiftError
from kvsift.eviction.names import built_in_policy, policy_text
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.transformers.cache import Stats
from kvsift.models.fingerprint import Fingerprint
from kvsift.models.prompts import Prompts
from kvsift.models.running import input_device, running
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText
from kvsift.reader.chat import Chat
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.repeat.methods import Method
from kvsift.repeat.selectors import Scores

if TYPE_CHECKING:
    from kvsift.reader.reader import Reader


class Document:
    """A text that has been read and cut. Questions leave it as it is."""

    def __init__(
        self, reader: "Reader", text: str, batch: Batch, scores: Scores | None, prompts: Prompts
    ) -> None:
        self._reader = reader
        self._text = text
        self._batch = batch
        self._scores = scores
        self._prompts = prompts

    def ask(self, question: str, *, on_text: OnText = None, **options: Unpack[Options]) -> Answer:
        return self._answer([question], options, on_text)[0]

    def ask_many(self, questions: Iterable[str], **options: Unpack[Options]) -> list[Answer]:
        """`ask` for each question, decoded as one batch."""
        if isinstance(questions, str):
            raise KvsiftError("ask_many takes a list of questions. For one, use ask.")
        return self._answer(questions, options, None)

    def chat(self) -> Chat:
        """Start a conversation, whose first message is a question about this text."""
        return Chat(self._reader, [], self._batch, self._prompts, self._text, self._scores)

    def stats(self) -> Stats:
        return self._batch.stats()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache, its settings and the whole text to one file."""
        self._as_saved(Path(path), {"model": self._batch.model.config.name_or_path or None}).write()

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        model: Any,
        tokenizer: Any,
        *,
        policy: PolicyLike | None = None,
        repeat: str | Method | None = None,
        compile: bool = False,
    ) -> "Document":
        """Open what `save` wrote, on the same model. It keeps its policy, budget and options.

        `policy` is only for a scorer of your own, which a file cannot name.
        """
        from kvsift.reader.reader import Reader

        saved = Saved.read(Path(path))
        plan = saved_plan(saved, policy, repeat)
        return restored(saved, Reader._of(model, tokenizer, plan, compile))

    def _answer(self, questions: Iterable[str], options: Options, on_text: OnText) -> list[Answer]:
        pairs = [(self._text, question) for question in questions]
        requests = self._reader._questions(pairs, self._prompts, self._scores)
        return self._reader._answer(self._batch.fork(), requests, options, on_text)

    def _as_saved(self, path: Path, loading: dict[str, str | None]) -> Saved:
        batch, selector = _sifted(self._batch), self._reader._repeater.selector
        policy = batch.cache._policy
        assert self._prompts.now is not None
        return Saved(
            text=self._text,
            read_at=self._prompts.now,
            row=batch.cache._store.row(0),
            policy=policy_text(policy.scorer),
            budget=str(policy.budget),
            mode=policy.mode,
            selector=selector.label if selector else None,
            scores=self._scores,
            fingerprint=Fingerprint.of(batch.model, self._prompts.tokenizer),
            loading=loading,
            path=path,
        )


def saved_plan(saved: Saved, policy: PolicyLike | None, repeat: str | Method | None) -> Plan:
    if saved.policy is not None:
        if policy is not None:
            raise KvsiftError(f"{saved.path} keeps its own policy, {saved.policy}.")
        policy = built_in_policy(saved.policy) or "full"
    elif policy is None:
        raise KvsiftError(f"{saved.path} was cut by a scorer of your own. Give it as the policy.")
    return Plan.of(policy, saved.budget, repeat, saved.mode)


def restored(saved: Saved, reader: "Reader") -> Document:
    batch, prompts = _sifted(reader._empty).fork(), reader._prompts.on(saved.read_at)
    found = Fingerprint.of(batch.model, prompts.tokenizer)
    saved.require_no(saved.fingerprint.difference(found), found.identity.name)
    if prompts.before_question(saved.text) != saved.row.ids:
        saved.require_no("another tokenizer or chat template", found.identity.name)
    selector = reader._repeater.selector
    if selector is not None and selector.label != saved.selector:
        raise KvsiftError(
            f"{saved.path} lacks the scores that this repetition picks by. Compress the text with "
            "the same repetition."
        )
    with running(batch.model):
        layers = [lanes.to(input_device(batch.model)) for lanes in saved.row.layers]
        batch.hold([dataclasses.replace(saved.row, layers=layers)])
    return Document(reader, saved.text, batch, saved.scores if selector else None, prompts)


def _sifted(batch: Batch) -> SiftedBatch:
    if not isinstance(batch, SiftedBatch):
        kind = batch.model.config.model_type
        raise KvsiftError(f"kvsift cannot evict from {kind} models, nor save or load their cache.")
    return batch
