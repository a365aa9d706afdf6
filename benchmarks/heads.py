"""Decoding from unequal heads beside equal ones, at the same budget."""

from functools import partial
from typing import Any

import torch

import kvsift
from benchmarks.in_process import main, prose, timed_rounds
from benchmarks.plan import BUDGET
from benchmarks.records import Records
from benchmarks.tables import Series, spread, table
from kvsift.models.attention_hook import CACHE_ARGUMENT

EQUAL, UNEQUAL = "snapkv", ("ada:snapkv", "auto")
STEPS = 32


def measure(
    model: Any, tokenizer: Any, tokens: int = 2000, rounds: int = 9, compiled: bool = True
) -> Records:
    ids = torch.tensor([tokenizer.encode(prose(tokenizer, tokens))])

    def decode(read: kvsift.Cache) -> None:
        with kvsift.sift(model, read.fork()) as cache:
            for token in ids[:, :STEPS].split(1, dim=1):
                model(token, **{CACHE_ARGUMENT: cache})

    records = []
    for compile in (False, True)[: 1 + compiled]:
        calls, sizes = {}, {}
        for policy in (EQUAL, *UNEQUAL):
            with kvsift.sift(model, policy, budget=BUDGET, compile=compile) as cache:
                model(ids, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
            calls[policy], sizes[policy] = partial(decode, cache), cache.stats().kept_tokens[0]
            decode(cache)  # Pays the costs of first use.
            if cache.stats().compiled != compile:
                raise RuntimeError("The decode step did not compile.")
        records += [
            {"policy": policy, "compiled": compile, "round": number}
            | {"tokens_per_s": STEPS / seconds, "kept_tokens": sizes[policy]}
            for policy, number, seconds in timed_rounds(calls, rounds)
        ]
    return records


def report(records: Records) -> str:
    def speeds(policy: str, compiled: bool) -> Series:
        own = (r for r in records if (r["policy"], r["compiled"]) == (policy, compiled))
        return {record["round"]: record["tokens_per_s"] for record in own}

    rows = []
    for compiled in sorted({record["compiled"] for record in records}):
        equal, suffix = speeds(EQUAL, compiled), ", compiled" * compiled
        rows.append([f"`{EQUAL}`{suffix}", spread(equal, 1), ""])
        for policy in UNEQUAL:
            own = speeds(policy, compiled)
            ratios = {number: speed / equal[number] for number, speed in own.items()}
            rows.append([f"`{policy}`{suffix}", spread(own, 1), spread(ratios, 2)])
    return table(["Policy", "Tokens/s", "Against equal heads"], rows)


if __name__ == "__main__":
    main("heads", measure, report)
