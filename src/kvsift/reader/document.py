"""A document is a text that has been prefilled, here or in the process that saved it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from kvsift.engine.engine import DecodeOptions
from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import Reuse
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import Stats
from kvsift.errors import KvsiftError
from kvsift.eviction.names import built_in_policy, policy_text
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.io.texts import require_text
from kvsift.reader.answering import Answer, OnText, Pipeline
from kvsift.reader.chat import Chat
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.repeat.methods import Method
from kvsift.repeat.selectors import Scores, with_gate_of
from kvsift.text.prompts import Prompts

_NO_SAVING = ", nor save or load their cache"


class PrefilledText(NamedTuple):
    pipeline: Pipeline
    text: str
    sequence: Any
    scores: Scores | None
    prompts: Prompts
    """The chat template, with its date fixed at when the text was prefilled."""
    require_same_model: Callable[[str], None]
    """Raises if the model has changed since the text was prefilled."""

    def as_saved(
        self, path: Path, loading: dict[str, str | None], sources: list[str] | None = None
    ) -> Saved:
        engine, selector = self.pipeline.engine, self.pipeline.repeater.selector
        engine.capabilities.require_cuts(_NO_SAVING)
        self.require_same_model("document")
        assert self.prompts.now is not None
        return Saved(
            text=self.text,
            read_at=self.prompts.now,
            template_args=self.prompts.arguments,
            snapshot=engine.export(self.sequence),
            policy=policy_text(engine.policy.scorer),
            budget=str(engine.policy.budget),
            mode=engine.policy.mode,
            selector=selector.label if selector else None,
            scores=self.scores,
            fingerprint=self.pipeline.model.fingerprint(),
            loading=loading,
            sources=sources,
            path=path,
        )


class Document:
    """A text that has been prefilled, and cut if there is a budget. Questions do not change it."""

    def __init__(self, prefilled: PrefilledText) -> None:
        self._prefilled = prefilled

    def ask(
        self, question: str, *, on_text: OnText = None, **options: Unpack[AskOptions]
    ) -> Answer:
        return self._answer([question], options, on_text)[0]

    def ask_many(self, questions: Iterable[str], **options: Unpack[AskOptions]) -> list[Answer]:
        """Answers each question, as one batch."""
        if isinstance(questions, str):
            raise KvsiftError("ask_many takes a list of questions. For one, use ask.")
        return self._answer(questions, options, None)

    def chat(self, *, reuse: Reuse = "wide") -> Chat:
        """Starts a conversation, whose first message is a question about this text."""
        pipeline, text, sequence, scores, prompts, require_same_model = self._prefilled
        require_same_model("document")
        return Chat(pipeline, [], [sequence], prompts, reuse, text, scores, require_same_model)

    def stats(self) -> Stats:
        return self._prefilled.pipeline.engine.stats([self._prefilled.sequence])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache, its settings and the whole text to one file."""
        name = self._prefilled.pipeline.model.name or None
        self._prefilled.as_saved(Path(path), {"model": name}).write()

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        model: Any,
        tokenizer: Any,
        *,
        policy: PolicyLike | None = None,
        repeat: str | Method | None = None,
        compile: bool = False,
        cuda_graphs: bool = True,
        thinking: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> "Document":
        """Opens a file that `save` wrote with the same model. Its policy and budget are kept.

        `policy` is only for a scorer of your own, which a file cannot name.
        """
        saved = Saved.read(Path(path))
        plan = saved_plan(saved, policy, repeat)
        options = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
        prompts = saved.prompts(Prompts(tokenizer, thinking, template_args))
        return Document(
            restore_document(saved, Pipeline(TransformersModel(model, prompts), plan, options))
        )

    def _answer(
        self, questions: Iterable[str], options: AskOptions, on_text: OnText
    ) -> list[Answer]:
        prefilled = self._prefilled
        prefilled.require_same_model("document")
        pairs = [(prefilled.text, question) for question in questions]
        turns = prefilled.pipeline.questions(pairs, prefilled.prompts, prefilled.scores)
        return prefilled.pipeline.answer(turns, [prefilled.sequence], options, on_text).answers


def read_document(pipeline: Pipeline, text: str) -> PrefilledText:
    prompts, engine = pipeline.prompts.at_time(datetime.now()), pipeline.engine
    engine.context.require_plausible_length([require_text("document", text)], prompts)
    ids = prompts.before_question(text)
    engine.context.require_fits(len(ids))
    check_full_cache(engine, [len(ids)])
    request = Request(pipeline.repeater.document(ids))
    with pipeline.model.in_use():
        Scheduler(engine).prefill([request])
    scores = pipeline.repeater.document_scores(ids, request.activations)
    return PrefilledText(pipeline, text, request.sequence, scores, prompts, pipeline.model.watch())


def saved_plan(saved: Saved, policy: PolicyLike | None, repeat: str | Method | None) -> Plan:
    if saved.policy is not None:
        if policy is not None:
            raise KvsiftError(f"{saved.path} keeps its own policy, {saved.policy}.")
        policy = built_in_policy(saved.policy) or "full"
    elif policy is None:
        raise KvsiftError(f"{saved.path} was cut by a scorer of your own. Give it as the policy.")
    plan = Plan.of(policy, saved.budget, repeat, saved.mode)
    return dataclasses.replace(plan, method=with_gate_of(plan.method, saved.selector))


def restore_document(saved: Saved, pipeline: Pipeline) -> PrefilledText:
    model, prompts = pipeline.model, pipeline.prompts.at_time(saved.read_at)
    pipeline.engine.capabilities.require_cuts(_NO_SAVING)
    name = model.name or model.architecture
    saved.require_no(model.difference_from(saved.fingerprint), name)
    if prompts.before_question(saved.text) != saved.snapshot.ids:
        saved.require_no("another tokenizer or chat template, or other arguments for it", name)
    selector = pipeline.repeater.selector
    if selector is not None and selector.label != saved.selector:
        raise KvsiftError(
            f"{saved.path} lacks the scores that this repetition picks by. Compress the text with "
            "the same repetition."
        )
    sequence, scores = pipeline.engine.restore(saved.snapshot), saved.scores if selector else None
    return PrefilledText(pipeline, saved.text, sequence, scores, prompts, model.watch())
