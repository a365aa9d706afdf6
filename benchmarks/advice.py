"""Measures how often the advice of `kvsift tune` holds, on SQuAD's questions about three articles.

Each article is tuned once, on all of its questions. Those are then split at random into halves,
many times, and the budget that one half advises is checked on the other.
"""

import argparse
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

from benchmarks.tables import table
from kvsift.evaluate.folder import Record, RunFolder
from kvsift.io import rows
from kvsift.io.disk import require_folder, write_whole
from kvsift.report.advice import Advice, Rung
from kvsift.report.summary import Summary

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These are the three shortest articles with at least 44 questions in the sample of SQuAD that was
# used. With fewer, half of the questions could never show a rate of 0.9.
ARTICLES = ("Computational_complexity_theory", "French_and_Indian_War", "Islamism")
BUDGETS = "10%,40%,70%,95%"
RATES = (0.9, 0.7, 0.5, 0.3)
SPLITS = 200


def tune_on(article: str, squad: Path, folder: Path) -> None:
    """Runs `kvsift tune` on an article's paragraphs and questions, or resumes that run."""
    found = [row for _, row in rows.in_json_lines(squad) if row["title"] == article]
    if not found:
        sys.exit(f"{squad} has no questions about {article}.")
    require_folder(folder)
    text, questions = folder / "article.txt", folder / "questions.txt"
    write_whole(text, "\n\n".join(dict.fromkeys(row["context"] for row in found)).encode())
    write_whole(questions, "\n".join(row["question"] for row in found).encode())
    command = [sys.executable, "-m", "kvsift", "tune", str(text), f"--questions={questions}"]
    command += [f"--model={MODEL}", "--quantize=int16", f"--budget={BUDGETS}"]
    command += [f"--samples={len(found)}", "--max-new-tokens=256", f"--output={folder}"]
    subprocess.run(command, stdout=sys.stderr, check=True)


def rungs_of(records: list[Record], budgets: dict[str, str]) -> list[Rung]:
    """Returns how each budget did. `budgets` maps a setting's label to its budget."""
    return [rung for label, budget in budgets.items() if (rung := Rung.of(records, label, budget))]


def held_out(records: list[Record], budgets: dict[str, str]) -> dict[float, Counter[str]]:
    """Counts, for each rate, the splits in which one half advised and the other bore that out."""
    draws, counts = random.Random(0), {rate: Counter[str]() for rate in RATES}
    for _ in range(SPLITS):
        shuffled, half = draws.sample(records, len(records)), len(records) // 2
        tuned = rungs_of(shuffled[:half], budgets)
        checked = {rung.budget: rung.rate for rung in rungs_of(shuffled[half:], budgets)}
        for rate in RATES:
            if advised := Advice.of(tuned, rate).safe:
                counts[rate].update(advised=1, held=int(checked[advised.budget] >= rate))
    return counts


def report(runs: dict[str, Path]) -> str:
    """Returns two tables: how each budget did on each document, and how the advice held."""
    by_budget, by_rate = [], []
    for name, path in runs.items():
        summary = Summary(RunFolder(path), "full", 0)
        records = [record for task in summary.records.values() for record in task]
        if len(records) < sum(map(len, summary.manifest["tasks"].values())):
            sys.exit(f"The run in {path} is not finished. Give --squad to resume it.")
        settings = summary.manifest["settings"].items()
        budgets = {label: setting["budget"] for label, setting in settings if setting["budget"]}
        rungs, tokens = rungs_of(records, budgets), summary.overall[0].costs["prompt_tokens"]
        document = f"{name}: {tokens:,.0f} tokens, {len(records)} questions"
        for rung in rungs:
            counts = map(str, (rung.same, len(rung.changed), rung.cut_short + rung.failed))
            by_budget.append([document, rung.budget, *counts, f"{rung.same_next_token:.1%}"])
            document = ""
        for rate, splits in held_out(records, budgets).items():
            advised = Advice.of(rungs, rate).safe
            by_rate.append(
                [
                    name if rate == RATES[0] else "",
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
    parser.add_argument("runs", type=Path, help="holds a run for each article, which is resumed")
    parser.add_argument(
        "--squad", type=Path, help="SQuAD's rows as JSONL. Without it, only the tables are printed"
    )
    options = parser.parse_args()
    for article in ARTICLES if options.squad else ():
        tune_on(article, options.squad, options.runs / article)
    print(report({article.replace("_", " "): options.runs / article for article in ARTICLES}))


if __name__ == "__main__":
    main()
