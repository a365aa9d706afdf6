"""Turns a command's flags into a pipeline or a document, checking before the weights load."""

import dataclasses
import math
from contextlib import AbstractContextManager

from kvsift.cli import options as shared
from kvsift.cli.checks import (
    check_method,
    check_policy,
    check_prompt,
    chunked_if_need_be,
    document_cut_by,
)
from kvsift.cli.terminal import layer_progress, say
from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions
from kvsift.engine.model import Model
from kvsift.engine.prompt import REPLAY_TOKENS
from kvsift.eviction.mode import Mode
from kvsift.identity.model import Identity
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.models.loading import Checkpoint
from kvsift.reader.answering import Pipeline
from kvsift.reader.document import PrefilledText, read_document, restored, saved_plan
from kvsift.reader.plan import Plan
from kvsift.reader.saved import Saved
from kvsift.repeat.methods import Method
from kvsift.text.prompts import asking_about


def plan_of(
    policy: str | None, budget: str | None, repeat: str | Method | None, mode: Mode
) -> Plan:
    with shared.scorers_here():
        return Plan.of(policy, budget, repeat, mode)


def load(checkpoint: Checkpoint, plan: Plan) -> Model:
    check_policy(checkpoint, plan.policy)
    check_method(checkpoint, plan.method)
    say(f"Loading {checkpoint.name}")
    return TransformersModel.load(checkpoint)


def pipeline_of(model: Model, plan: Plan, options: DecodeOptions) -> Pipeline:
    pipeline = Pipeline(model, plan, options)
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
    if policy.mode.chunk is None and not plan.method.repeats:
        mode = chunked_if_need_be(checkpoint, model, policy, tokens)
        plan = dataclasses.replace(plan, policy=dataclasses.replace(plan.policy, mode=mode))
    pipeline = pipeline_of(model, plan, options)
    pipeline.check_memory([pipeline.turn(prompts.turn(messages)).layout])  # Before the bar shows.
    question_tokens = 0 if question is None else prompts.question_tokens(question)
    passes = 1 + len(pipeline.engine.schedule().chunk_ends(0, tokens, question_tokens))
    if "replayed" in policy.needs:
        passes += max(passes, math.ceil(tokens / REPLAY_TOKENS))
    if (pass_tokens := pipeline.engine.pass_tokens(tokens)) and not plan.method.evicts:
        passes = math.ceil(tokens / pass_tokens)
    return pipeline, layer_progress(f"Reading {tokens:,} tokens", model, passes)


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
    return restored(saved, pipeline_of(load(checkpoint, plan), plan, options))
