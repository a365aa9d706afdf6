"""Compressing a document by a gate and by a replay, beside one plain prefill."""

from functools import partial
from typing import Any

import kvsift
from benchmarks.in_process import main, prose, timed_rounds
from benchmarks.records import Records
from benchmarks.tables import spread, table

TOKENS, ROUNDS = 2048, 3
POLICIES = ("full", "hunch", "recital")


def measure(model: Any, tokenizer: Any) -> Records:
    text = prose(tokenizer, TOKENS)
    readers = {name: kvsift.Reader(model, tokenizer, name, budget=128) for name in POLICIES}
    for reader in readers.values():
        reader.read(text[:1000])
    calls = {name: partial(reader.read, text) for name, reader in readers.items()}
    return [{"policy": n, "round": at, "seconds": s} for n, at, s in timed_rounds(calls, ROUNDS)]


def report(records: Records) -> str:
    took = {(own["policy"], own["round"]): own["seconds"] for own in records}
    rows = [
        [f"`{name}`", spread({at: took[name, at] / took["full", at] for at in range(ROUNDS)}, 2)]
        for name in POLICIES[1:]
    ]
    return table(["Policy", "Time, against one prefill"], rows)


if __name__ == "__main__":
    main("documents", measure, report)
