"""Prefilling a batch. Short prompts lie end to end in one forward pass, with no padding."""

from collections import defaultdict
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from kvsift.attention.checked import backend_for
from kvsift.attention.params import AttentionParams
from kvsift.cache.dense import DenseKV
from kvsift.cache.manager import KVCacheManager
from kvsift.cache.packed import PackedKV
from kvsift.cache.ranges import ranges
from kvsift.cache.transfer import to_device
from kvsift.engine.engine import Pause, PrefillJob
from kvsift.engine.prompt import Prompt
from kvsift.engine.sequence import PagedSequence, longest_past
from kvsift.eviction.evictor import Evictor, PrefilledLayer
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observer
from kvsift.models.runner import Output
from kvsift.models.tuning import mlp_tokens
from kvsift.paged.chunks import chunk_stops
from kvsift.paged.prefill import Prefill, PrefillSetup, pausing
from kvsift.paged.uncut_prefill import prefill_in_place, prefills_in_place

_Row = tuple[Evictor, Policy]


def pack_tokens(setup: PrefillSetup) -> int:
    return mlp_tokens(setup.runner.device) if setup.is_plain else 0


def prefill_all(
    setup: PrefillSetup,
    manager: KVCacheManager,
    jobs: list[PrefillJob],
    most_tokens: int,
    pause: Pause,
) -> tuple[list[Evictor | PagedSequence], list[Output]]:
    """Returns the model's output for each job, and the evictor that has seen all its layers.

    A job that was written straight into blocks has its sequence in place of an evictor.
    """
    done: dict[int, tuple[Evictor | PagedSequence, Output]] = {}
    short: dict[bool, dict[int, _Row]] = defaultdict(dict)  # By whether they evict.
    for at, job in enumerate(jobs):
        prefill = Prefill(setup, job.policy, partial(longest_past, job.parents), pause)
        prompt = job.prompt if isinstance(job.prompt, Prompt) else job.prompt(prefill.start)
        policy = setup.policy_for(prompt, job.policy)
        is_short = len(jobs) > 1 and 2 * len(prompt.ids) <= most_tokens
        if is_short and not prefill.started and _is_plain(job, prompt, policy):
            setup.context.require_fits(len(prompt.ids))
            evictor = Evictor(prompt.ids, policy, setup.specs, context=setup.model_context.length)
            short[evictor.scores][at] = evictor, policy
        elif not prefill.started and prefills_in_place(setup, job, prompt):
            done[at] = prefill_in_place(setup, manager, job, prompt, pause)
        else:
            done[at] = prefill.finish(prompt, job.logits, job.hidden_states, job.call_tokens)
    for rows in short.values():
        for pack in _packs(rows, most_tokens):
            outputs = PackedPass(setup, [rows[at] for at in pack]).run(pause)
            done |= {at: (rows[at][0], own) for at, own in zip(pack, outputs, strict=True)}
    return [done[at][0] for at in range(len(jobs))], [done[at][1] for at in range(len(jobs))]


def _is_plain(job: PrefillJob, prompt: Prompt, policy: Policy) -> bool:
    """Whether it is one forward pass from nothing, for the last token's logits."""
    return not (
        any(parent.shared_with(prompt.ids[:-1]) for parent in job.parents)
        or (job.logits, job.hidden_states, job.call_tokens) != (1, False, None)
        or prompt.forget
        or prompt.marks.pinned
        or {"received", "replayed"}.intersection(policy.needs)
        or chunk_stops(0, len(prompt.ids), prompt.question, policy)
    )


def _packs(rows: dict[int, _Row], most_tokens: int) -> list[list[int]]:
    packs: list[list[int]] = []
    room = 0
    for at, (evictor, _) in rows.items():
        if len(evictor.ids) > room:
            packs.append([])
            room = most_tokens
        packs[-1].append(at)
        room -= len(evictor.ids)
    return packs


class PackedPass:
    """Either all of its rows evict, or none does."""

    def __init__(self, setup: PrefillSetup, rows: list[_Row]) -> None:
        self._setup, self._rows = setup, rows
        lengths = np.array([len(evictor.ids) for evictor, _ in rows])
        self._bounds = list(accumulate(lengths.tolist(), initial=0))
        self._positions = to_device(ranges(0 * lengths, lengths), setup.runner.device, torch.int32)

    def run(self, pause: Pause) -> list[Output]:
        runner = self._setup.runner
        ids = to_device([[token for own, _ in self._rows for token in own.ids]], runner.device)
        lasts = to_device(self._bounds[1:], ids.device) - 1
        output = runner.forward(pausing(self, pause), ids, self._positions.long()[None], lasts)
        return [Output(logits) for logits in output.logits.split(1, dim=1)]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        kv = DenseKV.of_new_tokens(key, value, self._positions.to(key.device), query.dtype)
        queries = query[0].unflatten(0, (key.shape[1], -1))  # [heads, group, new, dim]
        output = backend_for(query.device).prefill_packed(queries, kv, params, self._bounds)
        if self._rows[0][0].scores:
            self._evict(layer, queries, kv, params)
        else:
            self._keep(layer, kv)
        return output.flatten(1, 2)[None]

    def _evict(self, layer: int, queries: Tensor, kv: DenseKV, params: AttentionParams) -> None:
        rope = self._setup.specs[layer].rope
        for (evictor, policy), (start, stop) in zip(
            self._rows, pairwise(self._bounds), strict=True
        ):
            tokens = stop - start
            stats = Observer.of(policy).observe({}, queries[:, :, start:stop], tokens, 0, rope)
            counts = (tokens,) * len(queries)
            evictor.add(layer, PrefilledLayer(kv.span(start, stop), counts, params, stats))

    def _keep(self, layer: int, kv: DenseKV) -> None:
        """Every row is a view of the same tensors, so device work does not grow with the rows."""
        whole = PackedKV.of(kv).quantised(self._setup.policy.mode.cache_bits)
        spec = self._setup.specs[layer]
        for (evictor, _), stop in zip(self._rows, self._bounds[1:], strict=True):
            reach = spec.reachable(len(evictor.ids))
            starts = tuple(start + stop - reach for start in whole.starts)
            evictor.keep(PackedKV(whole.slots, starts, (reach,) * spec.heads))
