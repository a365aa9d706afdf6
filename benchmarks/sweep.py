"""What twelve settings cost in an evaluation, beside one answer from the full cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import kvsift
from benchmarks.in_process import QUESTION, main, prose, timed_rounds
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table
from kvsift.evaluate.example import Example
from kvsift.evaluate.settings import sweep
from kvsift.evaluate.sweep import Conditions, sweep_example
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.text.prompts import Prompts
from kvsift.workers.local import Loaded

TOKENS = 4000
NEW_TOKENS = 16
ROUNDS = 3
ALONE = "The full cache alone"
SWEEPS = {
    "SnapKV and PyramidKV, with and without GraphKV, at 64, 128 and 512": sweep(
        ["snapkv,pyramidkv,graphkv:snapkv,graphkv:pyramidkv"], ["64,128,512"], []
    ),
    "H2O, CAKE and KNorm, with and without GraphKV, at 128 and 512": sweep(
        ["h2o,cake,knorm,graphkv:h2o,graphkv:cake,graphkv:knorm"], ["128,512"], []
    ),
}


def measure(model: Any, tokenizer: Any, tokens: int, rounds: int) -> Records:
    model.generation_config.eos_token_id = tokenizer.eos_token = None  # A fixed output length.
    text, reader = prose(tokenizer, tokens), kvsift.Reader(model, tokenizer, "full")
    example = Example(context=f"{text}\n\n", question=QUESTION, max_new_tokens=NEW_TOKENS)
    run = partial(
        sweep_example, Loaded(TransformersModel(model, Prompts(tokenizer))), Conditions(), example
    )
    calls: dict[str, Callable[[], object]] = {
        ALONE: partial(reader.ask, text, QUESTION, max_new_tokens=NEW_TOKENS),
        **{name: partial(run, settings) for name, settings in SWEEPS.items()},
    }
    reader.ask(text[:2000], QUESTION, max_new_tokens=2)  # Pays the costs of first use.
    return [{"run": r, "round": n, "seconds": s} for r, n, s in timed_rounds(calls, rounds)]


def report(records: Records) -> str:
    def seconds(run: str) -> Series:
        return {record["round"]: record["seconds"] for record in records if record["run"] == run}

    alone = seconds(ALONE)
    rows = [[ALONE, spread(alone, 1), ""]]
    for run in SWEEPS:
        ratios = {number: own / alone[number] for number, own in seconds(run).items()}
        rows.append([run, spread(seconds(run), 1), spread(ratios, 2)])
    return table(["Run", "Seconds", "Ratio"], rows)


if __name__ == "__main__":
    main("sweep", partial(measure, tokens=TOKENS, rounds=ROUNDS), report)
