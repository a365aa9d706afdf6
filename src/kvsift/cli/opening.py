"""Turns a command's flags into a pipeline or a document, checking before the weights load."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

from kvsift.cli import options as shared
from kvsift.cli.checks import (
    check_method,
    check_prompt,
    document_policy,
    mode_that_fits,
)
from kvsift.cli.terminal import prefill_progress, say
from kvsift.engine.checkpoint import Checkpoint
from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions
from kvsift.engine.model import Model
from kvsift.engine.prompt import REPLAY_TOKENS
from kvsift.engine.recall import can_recall
from kvsift.eviction.policy import Policy
from kvsift.reader.answering import Pipeline, PrefilledText
from kvsift.reader.document import read_document, restore_document, saved_plan
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.reader.storing import StoreSettings
from kvsift.repeat.methods import Method
from kvsift.text.prompts import question_messages


def plan_of(
    eviction: shared.Eviction, repeat: str | Method | None, source: str | Saved | None = None
) -> Plan:
    with shared.own_code_here():
        if isinstance(source, Saved):
            return saved_plan(source, eviction.policy, eviction.budget, repeat, eviction.mode())
        return Plan.of(eviction.policy, eviction.budget, repeat, eviction.mode())


def checkpoint_for(source: str | Saved, loading: shared.Loading) -> Checkpoint:
    """Opens the checkpoint. A saved document fills unset flags; with `--model`, only the dtype."""
    if isinstance(source, str):
        return loading.open(evicts=True)
    names = ("model", "revision", "adapter", "quantize") if loading.model is None else ()
    filled: dict[str, Any] = {n: getattr(loading, n) or source.loading.get(n) for n in names}
    dtype = source.fingerprint.dtype if loading.dtype == "auto" else loading.dtype
    checkpoint = dataclasses.replace(loading, dtype=dtype, **filled).open(evicts=True)
    source.require_no(source.fingerprint.identity.difference(checkpoint.identity), checkpoint.name)
    return dataclasses.replace(checkpoint, prompts=source.prompts(checkpoint.prompts))


def load(checkpoint: Checkpoint, plan: Plan) -> Model:
    checkpoint.require(plan.policy)
    check_method(checkpoint, plan.method)
    say(f"Loading {checkpoint.name}")
    return checkpoint.load()


def pipeline_of(
    model: Model,
    plan: Plan,
    options: DecodeOptions = DEFAULT_DECODING,
    storing: StoreSettings | None = None,
) -> Pipeline:
    pipeline = Pipeline(model, plan, options, storing)
    if options.compile:
        say("Compiling the decode step")
    return pipeline


def pipeline_for(
    text: str,
    question: str | None,
    plan: Plan,
    checkpoint: Checkpoint,
    options: DecodeOptions,
    storing: StoreSettings | None,
    system: str | None = None,
) -> tuple[Pipeline, AbstractContextManager[None]]:
    """Returns a pipeline and its prefill's progress bar. It chunks a text that would not fit."""
    messages, policy = question_messages(text, question or "?", system), plan.policy
    tokens = check_prompt(checkpoint, plan.method, lambda p: p.turn(messages), policy.mode)
    model, prompts = load(checkpoint, plan), checkpoint.prompts
    if question is None:
        policy = document_policy(checkpoint, policy, tokens)
    if policy.mode.chunk is None and not (
        plan.method.repeats or _is_read_whole(model, policy, storing, tokens)
    ):
        mode = mode_that_fits(checkpoint, model, policy, tokens)
        plan = dataclasses.replace(plan, policy=dataclasses.replace(plan.policy, mode=mode))
    pipeline = pipeline_of(model, plan, options, storing)
    if pipeline.check_memory([pipeline.turn(prompts.turn(messages)).layout]):  # It fails early.
        say("The full cache does not fit in memory, so it stays on disk. The answer is the same.")
    question_tokens = 0 if question is None else prompts.question_tokens(question)
    passes = 1 + len(pipeline.engine.schedule().chunk_ends(0, tokens, question_tokens))
    if replays := "replayed" in policy.needs:
        passes += max(passes, math.ceil(tokens / REPLAY_TOKENS))
    if (pass_tokens := pipeline.engine.pass_tokens(tokens)) and not plan.method.evicts:
        passes = math.ceil(tokens / pass_tokens)
    label = f"Reading {tokens:,} tokens"
    return pipeline, prefill_progress(label, model, passes, tokens * (1 + replays))


def _is_read_whole(
    model: Model, policy: Policy, storing: StoreSettings | None, tokens: int
) -> bool:
    """Returns whether a prompt must not be given chunks, or has the store to bound its memory."""
    if storing is None:
        return False
    if storing.check:
        return True
    if not (storing.is_asked_for and policy.scorer is not None and can_recall(policy)):
        return False
    engine = model.engine()
    fits_on_disk = storing.store.can_hold(engine.stored_bytes(tokens))
    return engine.capabilities.attends_to_store and fits_on_disk


def document_of(
    source: str | Saved,
    plan: Plan,
    checkpoint: Checkpoint,
    options: DecodeOptions = DEFAULT_DECODING,
    storing: StoreSettings | None = None,
    stays_in_store: bool = False,
) -> PrefilledText:
    """Restores a saved document, or prefills a text. See `read_document` for `stays_in_store`."""
    if isinstance(source, Saved):
        return restore_document(source, pipeline_of(load(checkpoint, plan), plan, options, storing))
    question = "?" if stays_in_store else None
    pipeline, bar = pipeline_for(source, question, plan, checkpoint, options, storing)
    with bar:
        return read_document(pipeline, source, stays_in_store and pipeline.plan.can_recall)
