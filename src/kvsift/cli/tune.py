"""Defines `kvsift tune`."""

import shlex
from itertools import count, takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.evaluate import Experiment
from kvsift.cli.groups import Without
from kvsift.cli.terminal import inert, say, write
from kvsift.engine.sampling_params import DEFAULT_MAX_NEW_TOKENS
from kvsift.errors import KvsiftError, require_number
from kvsift.eviction.spelling import GRAPHKV_READING, with_graphkv_reading

_INPUTS_HELP = "Documents, a log of requests, or a table of contexts and questions."
_LENGTH_HELP = (
    f"The longest answer: by default {DEFAULT_MAX_NEW_TOKENS}, or what the context leaves. One "
    "that is cut short counts as not the same."
)
_DEFAULT_OUTPUT = Path("kvsift-tune")
_SMALLEST_BUDGET = 64


def tune(
    inputs: Annotated[list[str], Argument(metavar="FILE...", help=_INPUTS_HELP)],
    *,
    model: shared.Model,
    questions: shared.Questions = None,
    rate: Annotated[float, Option(help="The share of answers that must stay the same.")] = 0.9,
    samples: Annotated[int, Option(help="The most questions or requests.")] = 100,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")] = _DEFAULT_OUTPUT,
    policy: Annotated[str, Option(help="As for ask.")] = "auto",
    budget: Annotated[str | None, Option(help="Those to try, with commas between.")] = None,
    eviction: Annotated[shared.Eviction, Without("renumber")],
    question: Annotated[str, Option(help="Cut with it 'in-view', or 'before' it.")] = "in-view",
    max_new_tokens: Annotated[int | None, Option(help=_LENGTH_HELP)] = None,
    seed: Annotated[int, Option(help="For the questions that the model writes.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one object.")] = False,
    chat_template: shared.ChatTemplate = None,
    loading: shared.Loading,
    cluster: shared.Cluster,
) -> None:
    """Find the smallest budget that keeps the full cache's answers on your own files."""
    shared.require_eval_extra("tune")
    require_number("--rate", rate, 0, 0.9999, above=True)
    from kvsift.cli.tune_output import Findings
    from kvsift.evaluate.folder import PAGE, RunFolder, graphkv_reading
    from kvsift.evaluate.settings import listed
    from kvsift.evaluate.tasks.catalogue import DistinctPrompts, PastContextError
    from kvsift.eviction.policy import Policy
    from kvsift.report.advice import BudgetResult
    from kvsift.report.run_page import write_report
    from kvsift.report.summary import Summary

    with shared.own_code_here():
        if len(listed([policy])) > 1 or not (smallest := Policy.of(policy, 1.0).least):
            raise KvsiftError("tune takes one policy, which evicts. To compare several, use eval.")
    chunk, hold, cache_bits = eviction.chunk, eviction.hold, eviction.cache_bits
    distinct = DistinctPrompts()
    experiment = Experiment(
        tasks=inputs,
        questions=questions,
        output=output,
        policy=[policy],
        budget=[budget or str(max(smallest + 1, _SMALLEST_BUDGET))],
        chunk=[str(chunk)] if chunk else [],
        cache_bits=[str(cache_bits)] if cache_bits else [],
        hold=hold,
        samples=samples,
        seed=seed,
        question=question,
        max_new_tokens=DEFAULT_MAX_NEW_TOKENS if max_new_tokens is None else max_new_tokens,
        shorten_to_fit=max_new_tokens is None,
        distinct=distinct,
        adds_bases=False,
        chat_template=chat_template,
        loading=loading,
        cluster=cluster,
    )
    try:
        scored = experiment.score(None if budget else lambda tokens: ladder(smallest, tokens))
    except PastContextError as error:
        raise KvsiftError(
            f"{error} tune compares with the full cache, which cannot hold so much. "
            "Tune on a part that fits."
        ) from error
    write_report(summary := Summary(RunFolder(output), "full", 0))
    records = [
        record
        for task, examples in scored.tasks.items()
        for record in summary.records[task][: len(examples)]
    ]
    results = (BudgetResult.of(records, s.label, s.budget) for s in scored.settings if s.budget)
    if not (rungs := [rung for rung in results if rung]):
        raise KvsiftError(f"No budget both evicted and answered. See {output / PAGE}.")
    if (reading := graphkv_reading(summary.manifest)) != GRAPHKV_READING:
        # Outside this run, the plain name would stand for a policy that was not measured.
        policy = with_graphkv_reading(policy, reading)
    values = {"policy": policy != "auto" and policy, "chunk": chunk, "cache-bits": cache_bits}
    flags = [f"--{name} {shlex.quote(str(value))}" for name, value in values.items() if value]
    findings = Findings(
        rungs=rungs,
        rate=rate,
        flags=flags + ["--hold"] * hold,
        unused_examples=distinct.unused,
        context_is_full=_fills_the_context(records, scored.context),
    )
    write(inert(findings.as_json() if as_json else findings.as_text()) + "\n")
    say(f"Every answer is in {output / PAGE} and beside it.")


def ladder(smallest: int, tokens: int) -> list[str]:
    """Returns the budgets to try: 64, 96, 128, 192 and so on, between the two arguments."""
    steps = (_SMALLEST_BUDGET * 2 ** (n // 2) * (2 + n % 2) // 2 for n in count())
    if not (budgets := [str(n) for n in takewhile(lambda n: n < tokens, steps) if n > smallest]):
        raise KvsiftError(f"The longest prompt has only {tokens} tokens, and needs no budget.")
    return budgets


def _fills_the_context(records: list[dict[str, Any]], context: int | None) -> bool:
    """Returns whether some answer was cut short at the last position that the model has."""
    return context is not None and any(
        outcome.get("cut_short") and outcome["prompt_tokens"] + outcome["new_tokens"] > context
        for record in records
        for outcome in record["outcomes"].values()
    )
