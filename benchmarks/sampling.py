"""What sampling options and a schema cost the server's decoding of eight rows."""

import json
from typing import Any

from benchmarks.in_process import main, prose
from benchmarks.plan import BUDGET
from benchmarks.records import Records
from benchmarks.tables import spread, table
from kvsift.engine.serving import ServingScheduler
from kvsift.integrations.transformers.model import TransformersModel
from kvsift.protocol.requests import ChatRequest
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import NoRepetition
from kvsift.serve.intake import Intake
from kvsift.serve.settings import Defaults, Limits
from kvsift.store.store import Store
from kvsift.text.prompts import Prompts

ROWS, TOKENS, ROUNDS = 8, 48, 5
_TERM = {"name": {"type": "string", "maxLength": 30}, "count": {"enum": [1, 2, 3]}}
_ITEM = {"type": "object", "properties": _TERM, "required": list(_TERM)}
_SCHEMA = {"schema": {"type": "array", "items": _ITEM, "minItems": 50}}
_SAMPLING = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.02, "seed": 0}
_SAMPLING |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2}
_FORMAT = {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}}
KINDS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampling": _SAMPLING,
    "schema": _FORMAT,
    "both": _SAMPLING | _FORMAT,
}


def measure(model: Any, tokenizer: Any) -> Records:
    plan, handle = Plan.of("auto", BUDGET, None), TransformersModel(model, Prompts(tokenizer))
    limits = Limits(
        cache_bytes=2**30, budget=None, new_tokens=TOKENS, batch=ROWS, queue=ROWS, body_bytes=1
    )
    defaults = Defaults(
        plan=plan, repeat=NoRepetition(), names_a_policy=True, reuse_documents=False
    )
    scheduler = ServingScheduler(handle.engine(plan.policy), 2**30, ROWS)
    intake = Intake(scheduler, handle, defaults, limits, Store())
    # So short that the rows share one prefill, and every timed step has all of them.
    messages = [{"role": "user", "content": f"{prose(tokenizer, 40)}\n\nList its terms."}]

    def tokens_per_second(options: dict[str, Any]) -> float:
        body = {"messages": messages, "n": ROWS, "temperature": 0, "ignore_eos": True} | options
        choices = intake.choices(ChatRequest.parse(json.dumps(body).encode()), lambda _: None)
        intake.submit(choices)
        while scheduler.waiting:
            scheduler.step()
        totals = scheduler.totals
        tokens, seconds = totals.decoded_tokens, totals.decode_seconds
        while scheduler.running:
            scheduler.step()
        if any(len(own.tokens) != TOKENS for own in choices):
            raise RuntimeError("A request ended early.")
        return (totals.decoded_tokens - tokens) / (totals.decode_seconds - seconds)

    tokens_per_second(KINDS["both"])  # To warm up.
    orders = (list(KINDS)[:: -1 if number % 2 else 1] for number in range(ROUNDS))
    return [{kind: tokens_per_second(KINDS[kind]) for kind in order} for order in orders]


def report(records: Records) -> str:
    rows = [
        [kind, spread({at: own[kind] / own["greedy"] for at, own in enumerate(records)}, 2)]
        for kind in list(KINDS)[1:]
    ]
    return table(["Requests", "Decode speed, against greedy"], rows)


if __name__ == "__main__":
    main("sampling", measure, report)
