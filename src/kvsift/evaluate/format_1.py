"""Taking up the records of a run in format 1, without changing what they mean."""

from kvsift.evaluate import metrics
from kvsift.evaluate.answers import FIDELITY_TOKENS
from kvsift.evaluate.example import Example
from kvsift.evaluate.folder import Record


def scores_stand(record: Record, example: Example) -> bool:
    """Returns whether today's metric gives each of the record's answers its stored score.

    In format 1, `contains`, `exact` and `number` ignored some signs and symbols.
    """
    return all(
        outcome["score"] == metrics.score(outcome["output"], example)
        for outcome in record["outcomes"].values()
        if "output" in outcome
    )


def completed(record: Record, example: Example) -> Record:
    """Returns the record with each field of format 2 that follows from what it holds."""
    full_tokens = record["outcomes"].get("full", {}).get("new_tokens", 0)
    outcomes = dict(record["outcomes"])
    for label, outcome in outcomes.items():
        if "new_tokens" not in outcome:
            continue
        # An answer that ended on its last allowed token cannot be told from one cut short.
        at_limit = not example.choices and outcome["new_tokens"] >= example.max_new_tokens
        added = {"cut_short": at_limit, "held_bytes": outcome["cache_bytes"]}
        if "top1" in outcome and full_tokens <= FIDELITY_TOKENS:
            added["same_next_token"] = outcome["top1"]
        outcomes[label] = added | outcome
    return record | {"outcomes": outcomes}
