"""Adds kvpress's answers to a run of `kvsift eval`, whose report then pairs them with its own."""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from benchmarks.records import ROOT
from kvsift.evaluate import metrics
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import FORMAT, RunFolder
from kvsift.evaluate.tasks import catalogue
from kvsift.evaluate.tasks.source import Source
from kvsift.eviction.options import Budget
from kvsift.io.disk import held
from kvsift.io.texts import common_prefix
from kvsift.models.support import Context
from kvsift.text.prompts import Prompts

PRESSES = ("snapkv", "ada-expected-attention", "kvzip")

Json = dict[str, Any]


def job_of(example: Example, prompts: Prompts, allowed: int | str, before: bool) -> Json:
    """kvpress presses a context, and reads the rest of the prompt uncut.

    With the question in view, the rest is the template's end, and it counts against the budget.
    """
    turn = example.turn(prompts)
    ids = turn.encode(turn.text)
    budget = Budget.parse(allowed).tokens(len(ids), 1)
    if before:
        split = len(example.opening(turn, ids))
    else:
        split = common_prefix(ids[:-1], turn.encode(turn.text + "\u00a7"))
        budget -= len(ids) - split
    parts = {"context": ids[:split], "rest": ids[split:] + example.lead_tokens(prompts)}
    return parts | {"budget": budget, "max_new_tokens": example.max_new_tokens}


def outcome_of(job: Json, reply: Json, example: Example, full: Json) -> Json:
    """A press that only masks is counted at the bytes it would hold if it freed them."""
    if "failure" in reply:
        return reply
    kept = min(job["budget"], len(job["context"])) + full["prompt_tokens"] - len(job["context"])
    return reply | {
        "score": metrics.score(reply["output"], example),
        "prompt_tokens": full["prompt_tokens"],
        "repeated_tokens": 0,
        "kept_tokens": kept,
        "cache_bytes": kept * full["cache_bytes"] // full["kept_tokens"],
        "prefill_flops": full["prefill_flops"] * (1 + (job["press"] == "kvzip")),
    }


@contextmanager
def worker(python: str, model: Json) -> Iterator[Callable[[Json], Json]]:
    command = [python, "-m", "benchmarks.press_worker", model["name"], model["dtype"]]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as process:

        def ask(job: Json) -> Json:
            assert process.stdin
            assert process.stdout
            print(json.dumps(job), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit("kvpress failed."))

        yield ask


def add_presses(folder: RunFolder, manifest: Json, options: argparse.Namespace) -> None:
    model, conditions = manifest["model"], manifest["conditions"]
    source = Source(
        prompts=Prompts(AutoTokenizer.from_pretrained(model["name"])),
        context=Context.of(AutoConfig.from_pretrained(model["name"])).length,
        data=options.data,
        samples=options.samples,
        seed=conditions["seed"],
    )
    tasks = catalogue.load(dict.fromkeys(manifest["tasks"]), source, "", options.max_new_tokens)
    labels = {f"kvpress:{press}@{options.budget}": press for press in options.press or PRESSES}
    for label, press in labels.items():
        setting = {"policy": f"kvpress:{press}", "budget": str(options.budget), "repeat": "none"}
        manifest["settings"][label] = setting | {"gate": None}
    folder.save_manifest(manifest)
    places = sorted((n, task) for task, own in tasks.items() for n in range(len(own)))
    with worker(options.kvpress_python, model) as ask:
        for number, task in places:
            example, record = tasks[task][number], folder.record(task, number)
            if record is None or record["digest"] != example.digest:
                sys.exit(f"The run lacks {task}, example {number + 1}. Give the run's own options.")
            if record["format"] < FORMAT:
                sys.exit("An earlier release made this run. Repeat its kvsift eval command first.")
            outcomes, before = record["outcomes"], conditions["question"] == "before"
            for label in (label for label in labels if label not in outcomes):
                print(f"{task}, example {number + 1}: {label}", file=sys.stderr)
                job = job_of(example, source.prompts, options.budget, before)
                job["press"] = labels[label]
                reply = ask(job)
                if "output" in reply:  # kvpress returns only text, so its tokens are counted again.
                    tokens = len(source.prompts.plain(reply["output"]))
                    reply["cut_short"] = tokens >= example.max_new_tokens
                outcomes[label] = outcome_of(job, reply, example, outcomes["full"])
                folder.save_record(task, number, record)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rivals", description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--kvpress-python", required=True, help="a Python that has kvpress")
    parser.add_argument("--budget", required=True, help="tokens, or a fraction")
    parser.add_argument("--press", action="append", choices=PRESSES, help="by default, each")
    parser.add_argument("--data", type=Path, help="as for the run")
    parser.add_argument("--samples", type=int, help="at most the run's")
    parser.add_argument("--max-new-tokens", type=int, help="as for the run")
    options = parser.parse_args()
    folder = RunFolder(options.run)
    if (manifest := folder.manifest()) is None:
        parser.error(f"{options.run} holds no run")
    with held(folder.path, "evaluation"):
        add_presses(folder, manifest, options)


if __name__ == "__main__":
    main()
