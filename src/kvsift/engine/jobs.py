"""Turns a request into the engine's jobs: which parents and store it uses, and its full cache."""

from dataclasses import replace
from typing import Any

from kvsift.engine.checking import smallest_policy
from kvsift.engine.engine import Engine, Extended, Extension, Pause
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.sequence import longest_parent
from kvsift.engine.verifier import StoreUse
from kvsift.eviction.options import UNMARKED


def job_for(engine: Engine[Any], request: Request, prompt: Prompt) -> Extension:
    """Returns the job that prefills a request's prompt. It takes the request's `start`."""
    start, request.start, parents = request.start, None, request.parents
    if request.check == "exact":
        # The first token comes from this prefill, so it may not build on an earlier cut.
        parents = [] if request.has_cut_parents else parents
        prompt = replace(prompt, policy=None, forget=range(0), marks=UNMARKED)
    job = Extension(prompt, parents, request.policy, request.answer_tokens, start)
    if request.store is None or _continues_a_cut(request, job):
        return job
    use = StoreUse(request.store, request.salt, _needs_verifier(engine, request, job))
    return replace(job, store=use)


def full_cache_for(
    engine: Engine[Any], request: Request, job: Extension, result: Extended, pause: Pause
) -> Extended | None:
    """Returns a prefill that has the request's verifier, or None if it needs none."""
    if not _needs_verifier(engine, request, job):
        return None
    if result.verifier is not None:
        return result
    # The answer continues a cut cache, so the full one takes a prefill of its own.
    assert request.store is not None
    policy = smallest_policy(request.policy or engine.policy)
    use = StoreUse(request.store, request.salt, wants_verifier=True)
    (whole,) = engine.extend([Extension(Prompt(job.prompt.ids), policy=policy, store=use)], pause)
    return whole


def _needs_verifier(engine: Engine[Any], request: Request, job: Extension) -> bool:
    """Returns whether the answer is to be checked, and could differ from the full cache's."""
    if request.check is None:
        return False
    schedule, length = engine.schedule(job.policy, job.prompt), len(job.prompt.ids)
    mode = schedule.policy.mode
    may_lose = schedule.kept(length) < length or mode.hold or mode.cache_bits
    return bool(may_lose or job.prompt.forget or _continues_a_cut(request, job))


def _continues_a_cut(request: Request, job: Extension) -> bool:
    return request.has_cut_parents and longest_parent(job.parents, job.prompt.ids)[1] > 0
