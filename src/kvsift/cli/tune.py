"""`kvsift tune`"""

import json
import shlex
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kvsift.cli import options as shared
from kvsift.cli.report import require_eval_extra
from kvsift.cli.terminal import aligned, inert, say, write
from kvsift.errors import KvsiftError, require_number
from kvsift.io.units import size

if TYPE_CHECKING:
    from kvsift.report.advice import Advice, Rung

_INPUTS_HELP = "Documents, a log of chat requests, or a table of contexts and questions."
_SMALLEST_BUDGET = 64
_SHOWN_CHANGES = 5


def tune(
    inputs: Annotated[list[str], Argument(metavar="FILE...", help=_INPUTS_HELP)],
    model: shared.Model,
    questions: shared.Questions = None,
    rate: Annotated[float, Option(help="The share of answers that must stay the same.")] = 0.9,
    samples: Annotated[int, Option(help="The most questions or requests.")] = 100,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")] = Path(
        "kvsift-tune"
    ),
    policy: Annotated[str, Option(help="As for ask.")] = "auto",
    budget: Annotated[str | None, Option(help="Those to try, with commas between.")] = None,
    chunk: shared.Chunk = None,
    hold: shared.Hold = False,
    cache_bits: shared.CacheBits = None,
    question: Annotated[str, Option(help="Cut with it 'in-view', or 'before' it.")] = "in-view",
    max_new_tokens: Annotated[int, Option(help="How much of each answer is compared.")] = 32,
    seed: Annotated[int, Option(help="For the questions that the model writes.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one object.")] = False,
    thinking: shared.Thinking = None,
    template_args: shared.TemplateArgs = None,
    device: shared.Device = "auto",
    dtype: shared.Dtype = "auto",
    revision: shared.Revision = None,
    adapter: shared.Adapter = None,
    quantize: shared.Quantize = None,
    ray: shared.Ray = None,
    workers: shared.WorkerCount = None,
) -> None:
    """Find the smallest budget that keeps the full cache's answers on your own files."""
    require_eval_extra("tune")
    require_number("--rate", rate, 0, 0.9999, above=True)
    from kvsift.cli.experiment import Experiment
    from kvsift.evaluate.folder import PAGE, RunFolder
    from kvsift.evaluate.settings import listed
    from kvsift.eviction.policy import Policy
    from kvsift.report.advice import Advice, Rung
    from kvsift.report.run_page import write_report
    from kvsift.report.summary import Summary

    with shared.scorers_here():
        if len(listed([policy])) > 1 or not (least := Policy.of(policy, 1.0).least):
            raise KvsiftError("tune takes one policy, which evicts. To compare several, use eval.")
    loading = {"revision": revision, "adapter": adapter, "quantize": quantize}
    settings = Experiment(
        tasks=inputs,
        questions=questions,
        model=model,
        output=output,
        policy=[policy],
        budget=[budget or str(max(least + 1, _SMALLEST_BUDGET))],
        chunk=[str(chunk)] if chunk else [],
        cache_bits=[str(cache_bits)] if cache_bits else [],
        hold=hold,
        samples=samples,
        seed=seed,
        question=question,
        max_new_tokens=max_new_tokens,
        loading=loading | {"device": device, "dtype": dtype},
        templating=shared.templating(thinking, template_args),
        ray=ray,
        workers=workers,
    ).fill(None if budget else lambda tokens: ladder(least, tokens))
    write_report(summary := Summary(RunFolder(output), "full", 0), RunFolder(output))
    records = [record for own in summary.records.values() for record in own]
    found = (Rung.of(records, own.label, own.budget) for own in settings if own.budget)
    if not (rungs := [rung for rung in found if rung]):
        raise KvsiftError(f"No budget both evicted and answered. See {output / PAGE}.")
    advice = Advice.of(rungs, rate)
    given = {"policy": policy != "auto" and policy, "chunk": chunk, "cache-bits": cache_bits}
    flags = [f"--{name} {shlex.quote(str(own))}" for name, own in given.items() if own]
    flags += ["--hold"] * hold
    use = " ".join([f"--budget {advice.safe.budget}", *flags]) if advice.safe else None
    text = _as_json(rungs, advice, rate, use) if as_json else _as_text(rungs, advice, rate, use)
    write(inert(text) + "\n")
    say(f"Every answer is in {output / PAGE} and beside it.")


def ladder(least: int, tokens: int) -> list[str]:
    """64, 96, 128, 192 and so on, up to the longest prompt."""
    steps = (_SMALLEST_BUDGET * 2 ** (n // 2) * (2 + n % 2) // 2 for n in count())
    if not (budgets := [str(n) for n in takewhile(lambda n: n < tokens, steps) if n > least]):
        raise KvsiftError(f"The longest prompt has only {tokens} tokens, and needs no budget.")
    return budgets


def _as_text(rungs: "list[Rung]", advice: "Advice", rate: float, flags: str | None) -> str:
    rows = [["Budget", "Same answer", "80% interval", "Cache", "Held at first"]]
    rows += [
        [own.budget, f"{own.rate:.0%}", _interval(own), size(own.cache_bytes), size(own.held_bytes)]
        for own in rungs
    ]
    rows.append(["full", "", "", size(rungs[0].full_bytes), ""])
    safe, unsure = advice
    lines = [aligned(rows), ""]
    if safe:
        lines += [
            f"A budget of {safe.budget} gave the full cache's answer {safe.rate:.0%} of "
            f"{safe.examples} times ({_interval(safe)}), so at least {rate:.0%} is 90% sure.",
            f"It saves {size(safe.full_bytes - safe.cache_bytes)} of each prompt's "
            f"{size(safe.full_bytes)}.",
            f"Use: {flags}",
        ]
    elif not unsure:
        lines.append(f"No budget tried keeps {rate:.0%} of the answers. Use: --policy full")
    if unsure:
        lines.append(
            f"This sample cannot tell whether {unsure.budget} keeps {rate:.0%}. About "
            f"{_more(unsure, rate):,} more examples would, if it does as well on them. "
            "Raise --samples, and the run goes on."
        )
    if (shown := safe or unsure or rungs[-1]).changed:
        lines += ["", f"{len(shown.changed)} answers changed at {shown.budget}:"]
    for change in shown.changed[:_SHOWN_CHANGES]:
        question, full, found = (" ".join(own.split()) for own in change)
        lines += [f"  {question[-200:]}", f"    full: {full}", f"    {shown.budget:>4}: {found}"]
    return "\n".join(lines)


def _as_json(rungs: "list[Rung]", advice: "Advice", rate: float, flags: str | None) -> str:
    def described(own: "Rung") -> dict[str, Any]:
        changed = [change._asdict() for change in own.changed]
        return vars(own) | {"rate": own.rate, "interval": own.interval, "changed": changed}

    safe, unsure = advice
    return json.dumps(
        {
            "budget": safe and safe.budget,
            "flags": flags,
            "unsure": unsure and {"budget": unsure.budget, "more_examples": _more(unsure, rate)},
            "budgets": list(map(described, rungs)),
        }
    )


def _interval(rung: "Rung") -> str:
    return " to ".join(f"{end:.0%}" for end in rung.interval)


def _more(rung: "Rung", rate: float) -> int:
    return max(1, (rung.examples_to_show(rate) or 0) - rung.examples)
