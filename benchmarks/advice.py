"""Measures how often the advice of `kvsift tune` holds, on SQuAD's questions about three articles.

Each article is tuned once, on all of its questions. Those are then split at random into halves,
many times, and the budget that one half advises is checked on the other.
"""

import argparse
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks import verdicts
from benchmarks.tables import table
from benchmarks.verdicts import Verdict
from kvsift.io import rows
from kvsift.io.disk import require_folder, write_atomically
from kvsift.report.advice import Advice, BudgetResult, Changed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are the three shortest articles with at least 44 questions in the sample of SQuAD that was
# used. With fewer, half of the questions could never show a rate of 0.9.
ARTICLES = ("Computational_complexity_theory", "French_and_Indian_War", "Islamism")
BUDGETS = "10%,40%,70%,95%"
RATES = (0.9, 0.7, 0.5, 0.3)
SPLITS = 200
RESULTS = Path(__file__).parent / "results" / "advice.csv"

Question = Sequence[Verdict]  # One for each budget.


def tune_on(article: str, squad: Path, runs: Path, measured: set[str]) -> None:
    """Runs `kvsift tune` on an article, with those of its questions that are not yet measured."""
    found = [row for _, row in rows.in_json_lines(squad) if row["title"] == article]
    if not found:
        sys.exit(f"{squad} has no questions about {article}.")
    left = [row["question"] for row in found if verdicts.key_of(row["question"]) not in measured]
    if not left:
        return
    require_folder(folder := runs / article / verdicts.key_of(left[0]))
    text, questions = folder / "article.txt", folder / "questions.txt"
    write_atomically(text, "\n\n".join(dict.fromkeys(row["context"] for row in found)).encode())
    write_atomically(questions, "\n".join(left).encode())
    command = [sys.executable, "-m", "kvsift", "tune", str(text), f"--questions={questions}"]
    command += [f"--model={MODEL}", "--quantize=int16", f"--budget={BUDGETS}"]
    command += [f"--samples={len(left)}", "--max-new-tokens=256", f"--output={folder}"]
    subprocess.run(command, stdout=sys.stderr, check=True)


def gather(runs: Path, results: Path) -> list[Verdict]:
    """Adds what the runs have measured, finished or not, to the results, and returns them all."""
    found = verdicts.read(results)
    for manifest in sorted(runs.glob("*/*/run.json")):
        found += verdicts.of_run(manifest.parent, article=manifest.parent.parent.name)
    latest = {(verdict.article, verdict.question, verdict.budget): verdict for verdict in found}
    verdicts.write(results, found := sorted(latest.values()))
    return found


def rungs_of(questions: Sequence[Question]) -> list[BudgetResult]:
    """Returns how each budget did on these questions, in the form that `tune` advises from."""
    rungs = []
    for at_budget in zip(*questions, strict=True):
        counts = Counter(verdict.answer for verdict in at_budget)
        rungs.append(
            BudgetResult(
                budget=at_budget[0].budget,
                examples=len(at_budget),
                changed=[Changed("", "", "")] * counts["changed"],
                cut_short=counts["cut short"],
                same_next_token=fmean(verdict.same_next_token for verdict in at_budget),
                cache_bytes=round(fmean(verdict.cache_bytes for verdict in at_budget)),
                held_bytes=0,
                full_bytes=0,
            )
        )
    return rungs


def held_out(questions: Sequence[Question]) -> dict[float, Counter[str]]:
    """Counts, for each rate, the splits in which one half advised and the other bore that out."""
    draws, counts = random.Random(0), {rate: Counter[str]() for rate in RATES}
    for _ in range(SPLITS):
        shuffled, half = draws.sample(questions, len(questions)), len(questions) // 2
        tuned = rungs_of(shuffled[:half])
        checked = {rung.budget: rung.rate for rung in rungs_of(shuffled[half:])}
        for rate in RATES:
            if advised := Advice.of(tuned, rate).safe:
                counts[rate].update(advised=1, held=int(checked[advised.budget] >= rate))
    return counts


def report(found: Sequence[Verdict]) -> str:
    """Returns two tables: how each budget did on each article, and how the advice held."""
    articles: dict[str, dict[str, list[Verdict]]] = {}
    for verdict in found:
        articles.setdefault(verdict.article, {}).setdefault(verdict.question, []).append(verdict)
    by_budget, by_rate = [], []
    for article, by_key in articles.items():
        name, questions = article.replace("_", " "), list(by_key.values())
        tokens = fmean(question[0].prompt_tokens for question in questions)
        rungs, document = rungs_of(questions), f"{name}: {tokens:,.0f} tokens"
        for rung in rungs:
            counts = map(str, (rung.same, len(rung.changed), rung.cut_short))
            by_budget.append([document, rung.budget, *counts, f"{rung.same_next_token:.1%}"])
            document = ""
        for rate, splits in held_out(questions).items():
            advised = Advice.of(rungs, rate).safe
            by_rate.append(
                [
                    f"{name}: {len(questions)} questions" if rate == RATES[0] else "",
                    str(rate),
                    advised.budget if advised else "none",
                    str(splits["advised"]),
                    str(splits["held"]) if splits["advised"] else "",
                ]
            )
    answers = ["Article", "Budget", "Same", "Changed", "Cut short", "Same next token"]
    advice = ["Article", "`--rate`", "Advice from all", f"Advised, of {SPLITS} halves", "Held"]
    return f"{table(answers, by_budget)}\n\n{table(advice, by_rate)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("runs", type=Path, help="the folder for tune's runs")
    parser.add_argument(
        "--squad", type=Path, help="SQuAD's rows as JSONL. Without it, nothing more is measured"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=RESULTS,
        help="to measure again, name a new file and a new folder for the runs",
    )
    options = parser.parse_args()
    found = gather(options.runs, options.results)
    for article in ARTICLES if options.squad else ():
        measured = {verdict.question for verdict in found if verdict.article == article}
        tune_on(article, options.squad, options.runs, measured)
        found = gather(options.runs, options.results)
    print(report(found))


if __name__ == "__main__":
    main()
