"""Finds what a policy keeps of one prompt, how GraphKV changes that, and what PartRep repeats."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.engine.prompt import Prompt
from kvsift.engine.request import Request
from kvsift.engine.scheduler import Scheduler
from kvsift.errors import KvsiftError
from kvsift.evaluate.shared_prefill import SharedPrefill
from kvsift.eviction.graphkv import GraphKV
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.reader.answering import Answer, Pipeline, PrefilledText, TurnBuilder
from kvsift.reader.marking import AskOptions
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import PartRep
from kvsift.repeat.picker import Piece, Splitter
from kvsift.repeat.repeater import Repeater

ROUNDS = 4  # GraphKV is shown with 0 to 3 rounds, as in the paper's figure.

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
    """What GraphKV keeps after 0, 1, 2 and 3 rounds. It is empty for another policy."""
    refined: Kept | None
    """The same after the policy's own rounds. Unlike `kept`, it owes nothing to a late cut."""
    protected: Tensor
    """[tokens], bool: the window and the sinks."""
    repeated: list[int]
    keys: Tensor
    """[visible tokens, dim]: the uncut keys of the head that is plotted."""
    key_positions: Tensor


def explain(
    pipeline: Pipeline,
    turn: TurnBuilder,
    document: PrefilledText | None,
    options: AskOptions,
    method: PartRep,
    plotted_head: tuple[int, int],
) -> Explanation:
    """Answers a turn with and without eviction. `plotted_head` is (layer, KV head), from 0."""
    model, engine, prompts = pipeline.model, pipeline.engine, pipeline.prompts
    scorer, (layer, head) = engine.policy.scorer, plotted_head
    assert scorer is not None

    def positions_in(snapshot: Snapshot) -> Kept:
        return [kv.dense().positions.long().cpu() for kv in snapshot.layers]

    (answer,), (sequence,), _ = (
        document.answer([turn], options) if document else pipeline.answer([turn], [], options)
    )
    engine.cut([sequence], answers_ended=True)
    held = positions_in(engine.export(sequence))
    kept = [positions.where(positions < answer.read_tokens, -1) for positions in held]
    if layer >= len(kept) or head >= len(kept[layer]):
        raise KvsiftError(f"The cache has no layer {layer + 1} with a KV head {head + 1}.")
    uncut = Pipeline(model, Plan.of("full", None, None))
    (full_answer,) = uncut.answer([uncut.turn(turn.layout.turn)], [], options).answers
    repeater = Repeater(method, model)
    layout = repeater.planner.lay_out(turn.layout.turn)
    ids, policies, refined_row = layout.plain, [KEEP_ALL], None
    if isinstance(scorer, GraphKV):
        counts = sorted({*range(ROUNDS), scorer.rounds})
        refined_row = counts.index(scorer.rounds)
        scorers = (dataclasses.replace(scorer, rounds=count) for count in counts)
        policies += [Policy(refined, engine.policy.budget) for refined in scorers]
    # A new engine probes the model, which resets the dynamic RoPE that the answers stretched.
    shared = SharedPrefill(scheduler := Scheduler(model.engine()), [scorer], [repeater])
    if engine.context.can_resume(len(layout.stem), len(ids)):
        shared.add_prefix(layout.stem)
    activations = shared.add_prefix(preview.ids) if (preview := repeater.preview(layout)) else None
    requests = [Request(Prompt(ids), policy=policy) for policy in policies]
    for request in requests:
        request.answer_tokens = 0  # With no answer to wait for, a late cut is made at once.
    shared.prefill(requests)
    full, *rows = (scheduler.engine.export(request.sequence) for request in requests)
    by_round, plotted = list(map(positions_in, rows)), full.layers[layer].dense()
    positions = torch.arange(len(ids))
    return Explanation(
        answer=answer,
        full_answer=full_answer,
        pieces=Splitter(prompts.tokenizer, set()).split(ids, range(len(ids))),
        tokens=len(ids),
        kept=kept,
        by_round=by_round[:ROUNDS],
        refined=None if refined_row is None else by_round[refined_row],
        protected=(positions >= len(ids) - scorer.window) | (positions < scorer.sinks),
        repeated=list(repeater.rewrite(layout, activations).positions),
        keys=plotted.keys[head].float().cpu(),
        key_positions=plotted.positions[head].long().cpu(),
    )
