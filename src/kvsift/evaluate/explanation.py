"""What a policy keeps of one prompt, what GraphKV changes in that, and what PartRep repeats."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.engine.prefill import PrefillSetup
from kvsift.engine.prompt import Prompt
from kvsift.engine.shared_prefill import SharedPrefill, Sharing
from kvsift.eviction.graphkv import GraphKV
from kvsift.eviction.policy import Policy
from kvsift.models.capture import CaptureSpec
from kvsift.models.prompts import Message, Prompts
from kvsift.repeat.methods import PartRep
from kvsift.repeat.pieces import Piece, Splitter
from kvsift.repeat.repeater import Repeater

ROUNDS = 4  # From 0, as in the paper's figure.

Kept = list[Tensor]
"""For each layer, [heads, kept] positions. A head that keeps fewer begins with -1."""


@dataclass(frozen=True, kw_only=True)
class Explanation:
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
    model: Any,
    prompts: Prompts,
    message: Message,
    policy: Policy,
    method: PartRep,
    at: tuple[int, int],
) -> Explanation:
    """`at` is the layer and the head whose keys are wanted, from 0. The prompt is read once."""
    scorer, repeater = policy.scorer, Repeater(method, model, prompts)
    layout = repeater.planner.lay_out(repeater.planner.prompts.turn([message]))
    ids, policies = layout.plain, [Policy.of("full", 1), policy]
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
    kept, *by_round = ([own.dense().positions.long().cpu() for own in r.layers] for r in rows)
    plotted = full.layers[at[0]].dense()
    positions, head = torch.arange(len(ids)), at[1]
    return Explanation(
        pieces=Splitter(prompts.tokenizer, set()).split(ids, range(len(ids))),
        tokens=len(ids),
        kept=kept,
        by_round=by_round,
        protected=(positions >= len(ids) - scorer.window) | (positions < scorer.sinks),
        repeated=list(repeated),
        keys=plotted.keys[head].float().cpu(),
        key_positions=plotted.positions[head].long().cpu(),
    )
