"""What a policy keeps of one prompt, what GraphKV changes in that, and what PartRep repeats."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.prompt import Prompt
from kvsift.errors import KvsiftError
from kvsift.eviction.graphkv import GraphKV
from kvsift.eviction.mode import PLAIN
from kvsift.eviction.policy import Policy
from kvsift.models.capture import CaptureSpec
from kvsift.paged.decode import DEFAULT_DECODING
from kvsift.paged.engine import PagedEngine
from kvsift.paged.prefill import PrefillSetup
from kvsift.paged.shared_prefill import SharedPrefill, Sharing
from kvsift.reader.answer import Answer
from kvsift.reader.answering import Pipeline, TurnBuilder
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import PartRep
from kvsift.repeat.pieces import Piece, Splitter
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
    engine, prompts = pipeline.engine, pipeline.prompts
    assert isinstance(engine, PagedEngine)
    model, policy = engine.model, dataclasses.replace(engine.policy, mode=PLAIN)
    if at[0] >= len(engine.setup.specs) or at[1] >= engine.setup.specs[at[0]].heads:
        raise KvsiftError(f"The cache has no layer {at[0] + 1} with a KV head {at[1] + 1}.")
    (answer,), (sequence,), _ = pipeline.answer([turn], parents, options)
    engine.settle(sequence)
    held = (sequence.kv.gather(n).dense().positions for n in range(sequence.kv.layer_count))
    kept = [own.where(own < answer.read_tokens, -1).long().cpu() for own in held]
    whole = Pipeline(model, prompts, Plan.of("full", None, None), DEFAULT_DECODING)
    (full_answer,) = whole.answer([whole.turn(turn.layout.turn)], [], options).answers
    scorer, repeater = policy.scorer, Repeater(method, model, prompts)
    layout = repeater.planner.lay_out(turn.layout.turn)
    ids, policies = layout.plain, [Policy.of("full", 1)]
    if isinstance(scorer, GraphKV):
        rounds = (dataclasses.replace(scorer, rounds=count) for count in range(ROUNDS))
        policies += [Policy(each, policy.budget) for each in rounds]
    assert scorer is not None
    assert repeater.selector is not None
    setup = PrefillSetup(model, policy, repeater.planner.prompts)
    prefill = SharedPrefill(setup, Sharing([scorer], repeater.selector.wanted))
    with setup.runner.prefilling():
        if setup.context.can_resume(len(layout.stem), len(ids)):
            prefill.start(layout.stem, CaptureSpec())
        repeated = repeater.rewrite(layout, prefill.start).positions
        (full, *rows), _ = prefill.evict([Prompt(ids, each) for each in policies])
    by_round = [[own.dense().positions.long().cpu() for own in row.layers] for row in rows]
    plotted = full.layers[at[0]].dense()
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
