"""What a policy keeps of one prompt, what GraphKV changes in that, and what PartRep repeats."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate.shared_prefill import SharedPrefill
from kvsift.eviction.graphkv import GraphKV
from kvsift.eviction.mode import PLAIN
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.reader.answering import Answer, Pipeline, TurnBuilder
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import PartRep
from kvsift.repeat.picker import Piece, Splitter
from kvsift.repeat.repeater import Repeater

ROUNDS = 4  # From 0, as in the paper's figure.

Kept = list[Tensor]
"""For each layer, [heads, kept] positions. A head that keeps fewer begins with -1."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
    answer: Answer
    full_answer: Answer
    pieces: list[Piece]
    """The whole prompt, its template included."""
    tokens: int
    kept: Kept
    by_round: list[Kept]
    """What each number of GraphKV's rounds keeps, from none. Empty for another policy."""
    protected: Tensor
    """[tokens], bool: the window and the sinks."""
    repeated: list[int]
    keys: Tensor
    """[tokens that it can still see, dim]: one head's, to be plotted."""
    key_positions: Tensor


def explain(
    pipeline: Pipeline,
    turn: TurnBuilder,
    parents: list[Any],
    options: AskOptions,
    method: PartRep,
    at: tuple[int, int],
) -> Explanation:
    """`at` is the layer and the head whose keys are wanted, from 0."""
    model, engine, prompts = pipeline.model, pipeline.engine, pipeline.prompts
    policy, scorer = dataclasses.replace(engine.policy, mode=PLAIN), engine.policy.scorer
    assert scorer is not None

    def positions_in(snapshot: Snapshot) -> Kept:
        return [layer.dense().positions.long().cpu() for layer in snapshot.layers]

    (answer,), (sequence,), _ = pipeline.answer([turn], parents, options)
    engine.cut([sequence], answers_ended=True)
    kept = [
        held.where(held < answer.read_tokens, -1) for held in positions_in(engine.export(sequence))
    ]
    if at[0] >= len(kept) or at[1] >= len(kept[at[0]]):
        raise KvsiftError(f"The cache has no layer {at[0] + 1} with a KV head {at[1] + 1}.")
    whole = Pipeline(model, Plan.of("full", None, None))
    (full_answer,) = whole.answer([whole.turn(turn.layout.turn)], [], options).answers
    repeater = Repeater(method, model)
    layout = repeater.planner.lay_out(turn.layout.turn)
    ids, policies = layout.plain, [KEEP_ALL]
    if isinstance(scorer, GraphKV):
        rounds = (dataclasses.replace(scorer, rounds=count) for count in range(ROUNDS))
        policies += [Policy(refined, policy.budget) for refined in rounds]
    shared = SharedPrefill(scheduler := Scheduler(whole.engine), [scorer], [repeater])
    shared.keep(layout.stem)
    repeated = repeater.rewrite(layout, shared.activations(repeater.preview(layout))).positions
    requests = [Request(Prompt(ids), policy=policy, start=shared.fork(ids)) for policy in policies]
    scheduler.prefill(requests)
    full, *rows = (whole.engine.export(request.sequence) for request in requests)
    by_round, plotted = list(map(positions_in, rows)), full.layers[at[0]].dense()
    positions, head = torch.arange(len(ids)), at[1]
    return Explanation(
        answer=answer,
        full_answer=full_answer,
        pieces=Splitter(prompts.tokenizer, set()).split(ids, range(len(ids))),
        tokens=len(ids),
        kept=kept,
        by_round=by_round,
        protected=(positions >= len(ids) - scorer.window) | (positions < scorer.sinks),
        repeated=list(repeated),
        keys=plotted.keys[head].float().cpu(),
        key_positions=plotted.positions[head].long().cpu(),
    )
