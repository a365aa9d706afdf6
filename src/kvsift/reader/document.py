"""A document is a text that has been prefilled, here or in the process that saved it."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Unpack

from kvsift.engine.checking import smallest_policy
from kvsift.engine.engine import DecodeOptions
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sampling_params import CheckMode, Reuse
from kvsift.engine.scheduler import Scheduler
from kvsift.engine.sequence import Stats
from kvsift.engine.verifier import StoreUse
from kvsift.errors import KvsiftError
from kvsift.eviction.names import built_in_policy
from kvsift.eviction.options import PLAIN, Mode
from kvsift.eviction.policy import PolicyLike
from kvsift.integrations.loading import handle_of
from kvsift.io.texts import require_text
from kvsift.reader.answering import Answer, OnText, Pipeline, PrefilledText
from kvsift.reader.chat import Chat
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.reader.saved import NO_SAVING, Saved, write_document
from kvsift.reader.storing import StoreLike, StoreSettings
from kvsift.repeat.methods import Method
from kvsift.repeat.selectors import with_gate_of
from kvsift.text.prompts import Prompts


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
        self._prefilled.require_same_model("document")
        return Chat(self._prefilled.pipeline, None, reuse, self._prefilled)

    def stats(self) -> Stats:
        prefilled, engine = self._prefilled, self._prefilled.pipeline.engine
        if prefilled.sequence is not None:
            return engine.stats([prefilled.sequence])
        tokens = len(prefilled.prompts.before_question(prefilled.text))
        full = engine.full_bytes(tokens)
        return Stats(seen_tokens=(tokens,), kept_tokens=(0,), cache_bytes=0, full_cache_bytes=full)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the cache, its settings and the whole text to one file."""
        name = self._prefilled.pipeline.model.name or None
        write_document(self._prefilled, Path(path), {"model": name})

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        model: Any,
        tokenizer: Any,
        *,
        policy: PolicyLike | None = None,
        budget: int | float | str | None = None,
        repeat: str | Method | None = None,
        compile: bool = False,
        cuda_graphs: bool = True,
        thinking: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        store: StoreLike = None,
        store_limit: int | str | None = None,
        check: CheckMode | None = None,
    ) -> "Document":
        """Opens a file that `save` wrote with the same model.

        A file with the full cache takes any `policy` and `budget`. One that was cut keeps its own,
        and `policy` is then only for a scorer of your own, which a file cannot name.
        """
        saved = Saved(Path(path))
        plan = saved_plan(saved, policy, budget, repeat)
        options = DecodeOptions(compile=compile, cuda_graphs=cuda_graphs)
        prompts = saved.prompts(Prompts(tokenizer, thinking, template_args))
        pipeline = Pipeline(
            handle_of(model, prompts), plan, options, StoreSettings.of(store, store_limit, check)
        )
        return Document(restore_document(saved, pipeline))

    def _answer(
        self, questions: Iterable[str], options: AskOptions, on_text: OnText
    ) -> list[Answer]:
        prefilled = self._prefilled
        prefilled.require_same_model("document")
        pairs = [(prefilled.text, question) for question in questions]
        turns = prefilled.pipeline.questions(pairs, prefilled.prompts, prefilled.scores)
        return prefilled.answer(turns, options, on_text).answers


def read_document(pipeline: Pipeline, text: str, stays_in_store: bool = False) -> PrefilledText:
    """Prefills a text. If it `stays_in_store`, or is too long for memory, it is not cut or held."""
    prompts, engine = pipeline.prompts.at_time(datetime.now()), pipeline.engine
    engine.context.require_plausible_length([require_text("document", text)], prompts)
    ids = prompts.before_question(text)
    engine.context.require_fits(len(ids))
    stays_in_store |= pipeline.drafting_unless_it_fits([len(ids)], 0, 1) is not None
    request = Request(pipeline.repeater.document(ids))
    if stays_in_store:
        request = Request(Prompt(ids, question=0), policy=smallest_policy(engine.policy))
    if stays_in_store or pipeline.storing.is_asked_for:
        request.store = pipeline.storing.store
    with pipeline.model.in_use():
        Scheduler(engine).prefill([request])
    if stays_in_store:
        return PrefilledText(pipeline, text, None, None, prompts, pipeline.model.watch())
    scores = pipeline.repeater.document_scores(ids, request.activations)
    return PrefilledText(pipeline, text, request.sequence, scores, prompts, pipeline.model.watch())


def saved_plan(
    saved: Saved,
    policy: PolicyLike | None,
    budget: int | float | str | None,
    repeat: str | Method | None,
    mode: Mode = PLAIN,
) -> Plan:
    """Returns the plan that a saved document is asked with. Only a full cache takes a new one."""
    if saved.is_full and (policy is not None or budget is not None or mode.in_use):
        if mode.chunk:
            raise KvsiftError(f"{saved.path} has been read, so it takes no {mode.in_use[0]}.")
        plan = Plan.of(policy, budget, repeat, mode)
        return dataclasses.replace(plan, method=with_gate_of(plan.method, saved.selector))
    if options := ["budget"] * (budget is not None) + mode.in_use:
        raise KvsiftError(
            f"{saved.path} keeps the settings that it was compressed with, so it takes no "
            f"--{options[0].replace('_', '-')}. One that is saved with no budget does."
        )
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
    pipeline.engine.capabilities.require_cuts(NO_SAVING)
    name = model.name or model.architecture
    saved.require_no(model.difference_from(saved.fingerprint), name)
    if prompts.before_question(saved.text) != saved.snapshot.ids:
        saved.require_no("another tokenizer or chat template, or other arguments for it", name)
    # Nothing shows that the file's cache was made from its text, so no other prompt may use it.
    salt = f"document {saved.checksum}"
    if saved.is_full and not pipeline.plan.policy.is_lossless:
        pipeline.engine.store_snapshot(saved.snapshot, StoreUse(pipeline.storing.store, salt))
        return PrefilledText(pipeline, saved.text, None, None, prompts, model.watch(), salt)
    selector = pipeline.repeater.selector
    if selector is not None and selector.label != saved.selector:
        raise KvsiftError(
            f"{saved.path} lacks the scores that this repetition picks by. Compress the text with "
            "the same repetition."
        )
    sequence, scores = pipeline.engine.restore(saved.snapshot), saved.scores if selector else None
    return PrefilledText(pipeline, saved.text, sequence, scores, prompts, model.watch(), salt)
