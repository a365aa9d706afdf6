"""Prefills short prompts end to end in one forward pass, with no padding."""

from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV, PackedKV
from kvsift.cache.ranges import ranges
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import Pause
from kvsift.engine.sequence import longest_parent
from kvsift.eviction.evictor import Evictor, PrefilledLayer
from kvsift.eviction.query_stats import Observer
from kvsift.models.runner import Output
from kvsift.paged.prefill import Prefill, PrefillSetup, pausing
from kvsift.paged.prefill_pass import PrefillPass
from kvsift.store.uncut import UncutKV


def can_be_packed(prefill: Prefill, pack_tokens: int) -> bool:
    """Returns whether the job is one short pass with no prefix, for its last token's logits."""
    job, schedule, prompt = prefill.job, prefill.schedule, prefill.job.prompt
    return not (
        2 * len(prompt.ids) > pack_tokens
        or job.start
        or (prefill.uncut is not None and prefill.uncut.segments)
        or longest_parent(job.parents, prompt.ids)[1]
        or (job.logits, job.hidden_states, job.pass_tokens) != (1, False, None)
        or prompt.capture
        or prompt.forget
        or prompt.marks.pinned
        or {"received", "replayed"}.intersection(schedule.policy.needs)
        or schedule.chunk_ends(0, len(prompt.ids), prompt.question)
    )


def prefill_packed(
    setup: PrefillSetup, prefills: dict[int, Prefill], pack_tokens: int, pause: Pause
) -> dict[int, Evictor]:
    """Sets each prefill's output. Returns each row's evictor, which has seen every layer."""
    for prefill in prefills.values():
        setup.context.require_fits(len(prefill.job.prompt.ids))
    empty = PrefillPass(None, Observer(), setup.specs)
    evictors = {row: prefill.evictor(empty) for row, prefill in prefills.items()}
    packs: list[dict[int, Evictor]] = []
    for scores in (False, True):
        room = 0
        for row in (row for row, evictor in evictors.items() if evictor.scores == scores):
            if (length := len(evictors[row].rows[0].ids)) > room:
                packs.append({})
                room = pack_tokens
            packs[-1][row], room = evictors[row], room - length
    for pack in packs:
        outputs = _run_pack(setup, [*pack.values()], [prefills[row].uncut for row in pack], pause)
        for row, output in zip(pack, outputs, strict=True):
            prefills[row].output = output
    return {row: evictor for pack in packs for row, evictor in pack.items()}


def _run_pack(
    setup: PrefillSetup, evictors: list[Evictor], uncut: list[UncutKV | None], pause: Pause
) -> list[Output]:
    """Makes one forward pass. Either all of its prompts are evicted from, or none is."""
    runner, lengths = setup.runner, np.array([len(evictor.rows[0].ids) for evictor in evictors])
    bounds = list(accumulate(lengths.tolist(), initial=0))
    positions = to_device(ranges(0 * lengths, lengths), runner.device, torch.int32)
    spans = dict(zip(evictors, pairwise(bounds), strict=True))

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        kv = DenseKV.of_new_tokens(key, value, positions.to(key.device), query.dtype)
        queries, spec = query[0].unflatten(0, (key.shape[1], -1)), setup.specs[layer]
        output = backend_for(query.device).prefill_packed(queries, kv, params, bounds)
        for target, (start, stop) in zip(uncut, spans.values(), strict=True):
            if target is not None:
                target.record(layer, *kv.span(start, stop)[:2], stop - start)
        if evictors[0].scores:
            for evictor, (start, stop) in spans.items():
                assert evictor.policy.scorer is not None
                observer, tokens = Observer.of([evictor.policy.scorer]), stop - start
                stats = observer.observe({}, queries[:, :, start:stop], tokens, 0, spec.rope)
                counts = (tokens,) * len(queries)
                evictor.add(layer, PrefilledLayer(kv.span(start, stop), counts, params, stats))
        else:  # Each row views the same tensors, so device work does not grow with the rows.
            whole = PackedKV.of(kv).quantised(spec.stored_bits(evictors[0].policy.mode.cache_bits))
            for evictor, (start, stop) in spans.items():
                reach = spec.reachable(stop - start)
                starts = tuple(head + stop - reach for head in whole.starts)
                evictor.keep(PackedKV(whole.slots, starts, (reach,) * spec.heads))
        return output.flatten(1, 2)[None]

    packed = [token for evictor in evictors for token in evictor.rows[0].ids]
    ids, lasts = to_device([packed], runner.device), to_device(bounds[1:], runner.device) - 1
    output = runner.forward(pausing(attend, pause), ids, positions.long()[None], lasts)
    return [Output(logits) for logits in output.logits.split(1, dim=1)]
