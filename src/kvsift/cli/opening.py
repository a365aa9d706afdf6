"""Turns a command's flags into a pipeline or a document, checking before the weights load."""

import dataclasses
import math
from contextlib import AbstractContextManager
from typing import Any

from kvsift.cli import options as shared
from kvsift.cli.checks import check_method, check_policy, check_prompt
from kvsift.cli.fitting import chunked_if_need_be, document_cut_by
from kvsift.cli.terminal import layer_progress, say
from kvsift.eviction.mode import Mode
from kvsift.identity.model import Identity
from kvsift.models.loading import Checkpoint
from kvsift.models.tuning import decoder_layers
from kvsift.paged.chunks import chunk_stops
from kvsift.paged.decode import DEFAULT_DECODING, DecodeOptions
from kvsift.paged.engine import PagedEngine
from kvsift.paged.replay import REPLAY_TOKENS
from kvsift.paged.uncut_prefill import pass_tokens_for
from kvsift.reader.answering import Pipeline
from kvsift.reader.document import PrefilledText, read_document, restored, saved_plan
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.repeat.methods import Method, NoRepetition
from kvsift.text.prompts import asking_about


def plan_of(
    policy: str | None, budget: str | None, repeat: str | Method | None, mode: Mode
) -> Plan:
    with shared.scorers_here():
        return Plan.of(policy, budget, repeat, mode)


def load(checkpoint: Checkpoint, plan: Plan) -> Any:
    check_policy(checkpoint, plan.policy)
    check_method(checkpoint, plan.method)
    say(f"Loading {checkpoint.name}")
    return checkpoint.load()


def pipeline_of(model: Any, checkpoint: Checkpoint, plan: Plan, options: DecodeOptions) -> Pipeline:
    pipeline = Pipeline(model, checkpoint.prompts, plan, options)
    if options.compile:
        say("Compiling the decode step")
    return pipeline


def pipeline_for(
    text: str,
    question: str | None,
    plan: Plan,
    checkpoint: Checkpoint,
    options: DecodeOptions,
    system: str | None = None,
) -> tuple[Pipeline, AbstractContextManager[None]]:
    """Returns a pipeline, which chunks `text` if it would not fit, and its prefill's bar."""
    messages, policy = asking_about(text, question or "?", system), plan.policy
    tokens = check_prompt(checkpoint, plan.method, lambda p: p.turn(messages), policy.mode)
    model, prompts = load(checkpoint, plan), checkpoint.prompts
    if question is None:
        policy = document_cut_by(checkpoint, policy, tokens)
    if policy.mode.chunk is None and isinstance(plan.method, NoRepetition):
        mode = chunked_if_need_be(checkpoint, model, policy, tokens)
        plan = dataclasses.replace(plan, policy=dataclasses.replace(plan.policy, mode=mode))
    asking = 0 if question is None else prompts.question_tokens(question)
    calls = 1 + len(chunk_stops(0, tokens, asking, plan.policy))
    if "replayed" in policy.needs:
        calls += max(calls, math.ceil(tokens / REPLAY_TOKENS))
    pipeline = pipeline_of(model, checkpoint, plan, options)
    pipeline.check_memory([pipeline.turn(prompts.turn(messages)).layout])  # Before the bar shows.
    if isinstance(engine := pipeline.engine, PagedEngine) and not plan.method.evicts:
        length = pass_tokens_for(engine.setup, plan.policy, tokens)
        calls = math.ceil(tokens / length) if length else calls
    return pipeline, layer_progress(f"Reading {tokens:,} tokens", decoder_layers(model), calls)


def prefill_document(
    text: str, plan: Plan, loading: shared.Loading, options: DecodeOptions = DEFAULT_DECODING
) -> tuple[PrefilledText, Checkpoint]:
    checkpoint = loading.open(evicts=True)
    pipeline, bar = pipeline_for(text, None, plan, checkpoint, options)
    with bar:
        return read_document(pipeline, text), checkpoint


def load_document(
    saved: Saved,
    loading: shared.Loading,
    policy: str | None,
    repeat: str | Method | None,
    options: DecodeOptions,
) -> PrefilledText:
    with shared.scorers_here():
        plan = saved_plan(saved, policy, repeat)
    checkpoint = loading.with_defaults_from(saved).open(evicts=True)
    checkpoint = dataclasses.replace(checkpoint, prompts=saved.prompts(checkpoint.prompts))
    identity = Identity.of(checkpoint.config, checkpoint.tokenizer)
    saved.require_no(saved.fingerprint.identity.difference(identity), checkpoint.name)
    return restored(saved, pipeline_of(load(checkpoint, plan), checkpoint, plan, options))
