"""A text that has been prefilled, in memory or from a file."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from kvsift.engine.engine import PrefillJob
from kvsift.engine.full_cache import check_full_cache
from kvsift.engine.prompt import PrefillStart, Prompt
from kvsift.engine.reuse import Reuse
from kvsift.engine.stats import Stats
from kvsift.errors import KvsiftError
from kvsift.eviction.names import built_in_policy, policy_text
from kvsift.eviction.policy import PolicyLike
from kvsift.identity.fingerprint import Fingerprint
from kvsift.identity.stamp import Stamp
from kvsift.integrations.transformers.generate_hooks import hooked
from kvsift.io.texts import require_text
from kvsift.models.pass_through import placed
from kvsift.models.running import running
from kvsift.paged.decode import DecodeOptions
from kvsift.paged.engine import PagedEngine
from kvsift.reader.answer import Answer
from kvsift.reader.answering import OnText, Pipeline
from kvsift.reader.chat import Chat
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.repeat.methods import Method
from kvsift.repeat.selectors import Scores, with_gate_of
from kvsift.text.prompts import Prompts


@dataclass(frozen=True)
class PrefilledText:
    pipeline: Pipeline
    text: str
    sequence: Any
    scores: Scores | None
    prompts: Prompts
    """With the date on which the text was read."""
    stamp: Stamp
    """The model as it was when it read the text."""

    def require_same_model(self) -> None:
        self.stamp.require_current(self.pipeline.engine.model, "document")

    def as_saved(
        self, path: Path, loading: dict[str, str | None], sources: list[str] | None = None
    ) -> Saved:
        engine, selector = _paged_engine(self.pipeline), self.pipeline.repeater.selector
        self.require_same_model()
        assert self.prompts.now is not None
        return Saved(
            text=self.text,
            read_at=self.prompts.now,
            template_args=self.prompts.arguments,
            snapshot=self.sequence.snapshot(),
            policy=policy_text(engine.policy.scorer),
            budget=str(engine.policy.budget),
            mode=engine.policy.mode,
            selector=selector.label if selector else None,
            scores=self.scores,
            fingerprint=Fingerprint.of(engine.model, self.prompts.tokenizer),
            loading=loading,
            sources=sources,
            path=path,
        )


class Document:
    """A text that has been prefilled, and cut if there is a budget. Questions leave it as it is."""

    def __init__(self, prefilled: PrefilledText) -> None:
        self._prefilled = prefilled

    def ask(
        self, question: str, *, on_text: OnText = None, **options: Unpack[AskOptions]
    ) -> Answer:
        return self._answer([question], options, on_text)[0]

    def ask_many(self, questions: Iterable[str], **options: Unpack[AskOptions]) -> list[Answer]:
        """`ask` for each question, decoded as one batch."""
        if isinstance(questions, str):
            raise KvsiftError("ask_many takes a list of questions. For one, use ask.")
        return self._answer(questions, options, None)

    def chat(self, *, reuse: Reuse = "wide") -> Chat:
        """Start a conversation, whose first message is a question about this text."""
        read = self._prefilled
        read.require_same_model()
        return Chat(
            read.pipeline,
            [],
            [read.sequence],
            read.prompts,
            reuse,
            read.text,
            read.scores,
            read.stamp,
        )

    def stats(self) -> Stats:
        return self._prefilled.pipeline.engine.stats([self._prefilled.sequence])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the cache, its settings and the whole text to one file."""
        name = self._prefilled.pipeline.engine.model.config.name_or_path or None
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
        """Open what `save` wrote, on the same model. It keeps its policy, budget and options.

        `policy` is only for a scorer of your own, which a file cannot name.
        """
        saved = Saved.read(Path(path))
        plan = saved_plan(saved, policy, repeat)
        options = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
        prompts = saved.prompts(Prompts(tokenizer, thinking, template_args))
        return Document(restored(saved, Pipeline(model, prompts, plan, options)))

    def _answer(
        self, questions: Iterable[str], options: AskOptions, on_text: OnText
    ) -> list[Answer]:
        read = self._prefilled
        read.require_same_model()
        pairs = [(read.text, question) for question in questions]
        turns = read.pipeline.questions(pairs, read.prompts, read.scores)
        return read.pipeline.answer(turns, [read.sequence], options, on_text).answers


def read_document(pipeline: Pipeline, text: str) -> PrefilledText:
    prompts, engine = pipeline.prompts.on(datetime.now()), pipeline.engine
    engine.context.require_not_far_past([require_text("document", text)], prompts)
    ids = prompts.before_question(text)
    engine.context.require_fits(len(ids))
    check_full_cache(engine, [len(ids)])
    scores: list[Scores | None] = []

    def build(prefill_start: PrefillStart) -> Prompt:
        scores.append(pipeline.repeater.score_opening(prefill_start, ids))
        return Prompt.document(ids)

    with hooked(engine.model):
        ((sequence, _),) = engine.prefill([PrefillJob(build)])
    return PrefilledText(pipeline, text, sequence, scores[0], prompts, Stamp.of(engine.model))


def saved_plan(saved: Saved, policy: PolicyLike | None, repeat: str | Method | None) -> Plan:
    if saved.policy is not None:
        if policy is not None:
            raise KvsiftError(f"{saved.path} keeps its own policy, {saved.policy}.")
        policy = built_in_policy(saved.policy) or "full"
    elif policy is None:
        raise KvsiftError(f"{saved.path} was cut by a scorer of your own. Give it as the policy.")
    plan = Plan.of(policy, saved.budget, repeat, saved.mode)
    return dataclasses.replace(plan, method=with_gate_of(plan.method, saved.selector))


def restored(saved: Saved, pipeline: Pipeline) -> PrefilledText:
    engine, prompts = _paged_engine(pipeline), pipeline.prompts.on(saved.read_at)
    name = engine.model.config.name_or_path or engine.model.config.model_type
    saved.require_no(saved.fingerprint.difference(engine.model, prompts.tokenizer), name)
    if prompts.before_question(saved.text) != saved.snapshot.ids:
        saved.require_no("another tokenizer or chat template, or other arguments for it", name)
    selector = pipeline.repeater.selector
    if selector is not None and selector.label != saved.selector:
        raise KvsiftError(
            f"{saved.path} lacks the scores that this repetition picks by. Compress the text with "
            "the same repetition."
        )
    with running(engine.model):
        pairs = zip(saved.snapshot.layers, engine.setup.specs, strict=True)
        layers = [own.to(spec.device) for own, spec in pairs]
        state = placed(saved.snapshot.state, engine.model)
        snapshot = dataclasses.replace(saved.snapshot, layers=layers, state=state)
        (sequence,) = engine.adopt([snapshot], [engine.policy], [0])
    scores = saved.scores if selector else None
    return PrefilledText(pipeline, saved.text, sequence, scores, prompts, Stamp.of(engine.model))


def _paged_engine(pipeline: Pipeline) -> PagedEngine:
    if not isinstance(engine := pipeline.engine, PagedEngine):
        kind = engine.model.config.model_type
        raise KvsiftError(f"kvsift cannot evict from {kind} models, nor save or load their cache.")
    return engine
