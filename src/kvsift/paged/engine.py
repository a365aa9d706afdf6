"""Prefill and decode over the paged KV cache."""

import dataclasses
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.manager import KVCacheManager
from kvsift.cache.paged import allocated_bytes
from kvsift.cache.snapshot import RecurrentState, Snapshot
from kvsift.cache.spec import full_bytes
from kvsift.cache.transfer import Tokens
from kvsift.engine.engine import Engine, Pause, PrefillJob
from kvsift.engine.prompt import Prompt
from kvsift.engine.sequence import FIRST_ROOM, MOST_GROWTH, PagedSequence, Usage
from kvsift.engine.stats import Stats
from kvsift.eviction.evictor import Evictor, finish_all
from kvsift.eviction.policy import Policy
from kvsift.eviction.scorer import traits
from kvsift.models.runner import Output
from kvsift.models.running import running, unwrap
from kvsift.paged.decode import DEFAULT_DECODING, DecodeOptions, Decoder
from kvsift.paged.live_state import LiveState, unchanged_batch
from kvsift.paged.memory_plan import Sizes
from kvsift.paged.packed_prefill import pack_tokens, prefill_all
from kvsift.paged.prefill import Prefill, PrefillSetup
from kvsift.text.prompts import Prompts

_KEEP_ALL = Policy.of("full", 1)


class PagedEngine(Engine[PagedSequence]):
    def __init__(
        self,
        model: Any,
        policy: Policy,
        prompts: Prompts | None = None,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> None:
        """A policy that replays the text needs `prompts`."""
        model = unwrap(model)
        self.setup = PrefillSetup(model, policy, prompts)
        super().__init__(model, self.setup.context)
        self.policy, self.runner, self.manager = policy, self.setup.runner, KVCacheManager()
        self.decoder = Decoder(self.runner, options, self.warmup)
        self.looks_ahead = self.runner.device.type == "cuda" and not self.context.rope_switch
        self.pack_tokens = pack_tokens(self.setup)

    @property
    def compiled(self) -> bool:  # type: ignore[override]
        return self.decoder.compiled

    @cached_property
    def sizes(self) -> Sizes | None:
        """The model's shapes, for predicting memory. None if its configuration does not tell."""
        dtype = self.model.get_input_embeddings().weight.dtype
        return Sizes.of(self.model.config, dtype, self.runner.device)

    def prefill(
        self, jobs: list[PrefillJob], pause: Pause = None
    ) -> list[tuple[PagedSequence, Output]]:
        with self.runner.prefilling():
            policies = [job.policy or self.policy for job in jobs]
            staged = [
                dataclasses.replace(job, policy=self.setup.first_stage(own))
                if job.answer_tokens
                else job
                for job, own in zip(jobs, policies, strict=True)
            ]
            rows, outputs = prefill_all(self.setup, self.manager, staged, self.pack_tokens, pause)
            sequences = {at: row for at, row in enumerate(rows) if isinstance(row, PagedSequence)}
            if evictors := {at: row for at, row in enumerate(rows) if isinstance(row, Evictor)}:
                adopted = self.adopt(
                    finish_all(list(evictors.values())),
                    [policies[at] for at in evictors],
                    [jobs[at].answer_tokens for at in evictors],
                )
                sequences.update(zip(evictors, adopted, strict=True))
        return [(sequences[at], output) for at, output in enumerate(outputs)]

    def adopt(
        self, snapshots: list[Snapshot], policies: list[Policy], answer_tokens: list[int]
    ) -> list[PagedSequence]:
        """Move these into the block pool."""
        policies = [policy.in_one_stage for policy in policies]
        room = [
            min(FIRST_ROOM, count, self._next_eviction(policy, own.prefilled, own) - len(own.ids))
            for own, policy, count in zip(snapshots, policies, answer_tokens, strict=True)
        ]
        with running(self.model):
            caches = self.manager.store(snapshots, [max(0, slots) for slots in room])
        sequences = list(map(PagedSequence, snapshots, caches, policies))
        for sequence, count in zip(sequences, answer_tokens, strict=True):
            sequence.expect(count)
        return sequences

    def make_room(self, sequence: PagedSequence) -> None:
        if sequence.kv.can_append and sequence.length < self._eviction_of(sequence):
            return
        with running(self.model):
            if sequence.length >= self._eviction_of(sequence):
                self._evict(sequence)
            growth = max(FIRST_ROOM, min(sequence.kv.decoded, MOST_GROWTH))
            sequence.kv.make_room(min(growth, self._steps_left(sequence)))

    def settle(self, sequence: PagedSequence) -> None:
        """Make its late cut now, if the answer has ended before that was due."""
        if sequence.is_wide:
            sequence.longest = sequence.length
            with running(self.model):
                self._evict(sequence)
            sequence.longest = None

    def decode(
        self, sequences: list[PagedSequence], tokens: Tokens, hidden_states: bool = False
    ) -> Output:
        lengths = [sequence.length for sequence in sequences]
        self.context.require_one_rotation(lengths, 1)
        if self.context.switches(lengths[0], lengths[0] + 1):
            return self._prefill_again(sequences, tokens.tolist(), hidden_states)
        with running(self.model):
            for sequence in sequences:
                self.make_room(sequence)
            output = self._step(sequences, tokens.tensor, hidden_states)
            for row, sequence in enumerate(sequences):
                sequence.append(tokens, row)
        return output

    def logits_after(self, sequence: PagedSequence, tokens: list[int]) -> Tensor:
        ids, past, logits = sequence.ids + tokens, sequence.past(), []
        with self.runner.prefilling():
            if sequence.is_wide and (due := self._eviction_of(sequence)) < len(ids):
                earlier = sequence.past(sequence.kv.prefilled)
                prefill = Prefill(self.setup, self._evicting(sequence, due), lambda _: earlier)
                evictor, output = prefill.finish(
                    Prompt(ids[:due], question=0), due - sequence.length
                )
                past, logits = finish_all([evictor])[0].drain(), [output.logits[0]]
            prefill = Prefill(self.setup, _KEEP_ALL, lambda _: past)
            logits.append(prefill.finish(Prompt(ids), len(ids) - len(past.ids))[1].logits[0])
        return torch.cat(logits)[-len(tokens) :]

    def usage(self, sequence: PagedSequence) -> Usage:
        kv, per_token = sequence.kv, self.setup.token_bytes
        kept, held = kv.kept_tokens, kv.token_bytes
        if sequence.is_wide:
            kept = min(kept, self._evicting(sequence, kv.length).tokens(kv.length, per_token))
        whole = full_bytes(self.setup.specs, kv.length)
        left, state = round(held * kept / kv.kept_tokens), self.runner.wiring.state_bytes
        return Usage(kv.length, round(kept), left, whole, held, state)

    def stats(self, sequences: list[PagedSequence]) -> Stats:
        caches = [sequence.kv for sequence in sequences]
        cache_bytes, position_bytes = allocated_bytes(caches)
        scores = {id(layer): layer.nbytes for own in sequences for layer in own.replayed}
        return Stats(
            seen_tokens=tuple(kv.length for kv in caches),
            kept_tokens=tuple(kv.kept_tokens for kv in caches),
            cache_bytes=cache_bytes,
            position_bytes=position_bytes + sum(scores.values()),
            full_cache_bytes=sum(full_bytes(self.setup.specs, kv.length) for kv in caches),
            state_bytes=sum(own.state_bytes for own in sequences),
            compiled=self.compiled,
            warmup_s=self.warmup.seconds,
        )

    def warm_up(self, rows: int = 1) -> float:
        before = self.warmup.seconds
        if self.policy.scorer and traits(self.policy.scorer).asks_copying:
            self.setup.specs[0].copying()
        if self.decoder.needs_warm_up:
            with running(self.model):
                self.decoder.warm_up(self._sample_sequence(), rows)
        return self.warmup.seconds - before

    @property
    def token_bytes(self) -> int:
        return self.setup.token_bytes

    @property
    def state_bytes(self) -> int:
        return 3 * self.runner.wiring.state_bytes  # A changed batch is built beside the last.

    def paused(self) -> AbstractContextManager[None]:
        return self.runner.paused()

    def preallocate(self, total_bytes: int, reclaim: Callable[[], bool]) -> None:
        tables = self._sample_sequence().kv.tables
        heads = {table.pool: len(table.kept) for table in tables}
        del tables
        one_block_each = sum(count * pool.block_bytes for pool, count in heads.items())
        with running(self.model):
            for pool, count in heads.items():
                pool.preallocate(share := total_bytes * count // one_block_each)
                if len(heads) == 1:  # Layers compete, so one of several may outgrow its share.
                    pool.limit, pool.reclaim = share, reclaim

    def _step(self, sequences: list[PagedSequence], tokens: Tensor, hidden_states: bool) -> Output:
        wiring = self.runner.wiring
        if wiring.reads_length and len({own.length - own.shift for own in sequences}) > 1:
            rows = zip(sequences, tokens.split(1), strict=True)
            return Output.of_rows([self._step([own], token, hidden_states) for own, token in rows])
        if not wiring.state_bytes:
            cache = self.runner.new_cache(length=sequences[0].length - sequences[0].shift)
            return self.decoder.step(sequences, tokens, hidden_states, cache=cache)
        batch = unchanged_batch([own.current_state for own in sequences])
        if batch is None:
            batch = self.runner.new_cache(list(map(self._state_of, sequences)))
        for sequence in sequences:
            sequence.live = None  # A step that fails leaves it half written.
        output = self.decoder.step(sequences, tokens, hidden_states, cache=batch)
        lengths = [sequence.length + 1 for sequence in sequences]
        for sequence, live in zip(sequences, LiveState.of_rows(batch, lengths), strict=True):
            sequence.live = live
        return output

    def _state_of(self, sequence: PagedSequence) -> RecurrentState:
        past = sequence.past()
        if len(past.ids) == sequence.length:
            return past.state
        with self.runner.prefilling():
            prefill = Prefill(self.setup, _KEEP_ALL, lambda _: past)
            return prefill.finish(Prompt(sequence.ids))[0].state

    def _sample_sequence(self) -> PagedSequence:
        ((sequence, _),) = self.prefill([PrefillJob(Prompt([0, 0]), answer_tokens=1)])
        self.make_room(sequence)
        return sequence

    def _next_eviction(self, policy: Policy, prefilled: int, own: Snapshot | PagedSequence) -> int:
        """The length at which a late cut, `hold` or `renumber` evicts."""
        if own.is_wide and policy.late_cut:
            return prefilled + policy.late_cut.steps
        if due := policy.next_cut(prefilled, self.setup.token_bytes):
            return due
        context = self.setup.model_context.length
        return context + own.shift if context and policy.mode.renumber else sys.maxsize

    def _eviction_of(self, sequence: PagedSequence) -> int:
        return self._next_eviction(sequence.policy, sequence.kv.prefilled, sequence)

    def _steps_left(self, sequence: PagedSequence) -> int:
        expected = sequence.longest if (sequence.longest or 0) > sequence.length else None
        return max(1, min(self._eviction_of(sequence), expected or sys.maxsize) - sequence.length)

    def _evict(self, sequence: PagedSequence) -> None:
        """Its latest tokens are prefilled again, which shows the scorer their queries.

        So a decode step records nothing, and its graph stays valid. No other sequence is touched.
        """
        policy, kv = sequence.policy, sequence.kv
        again = max(policy.least, policy.stride(self.setup.token_bytes))
        past = sequence.past(max(kv.prefilled, kv.length - again))
        with self.runner.prefilling():
            prefill = Prefill(self.setup, self._evicting(sequence, kv.length), lambda _: past)
            if kv.decoded:
                evictor = prefill.finish(Prompt(sequence.ids, question=0), logits=0)[0]
            else:
                evictor = prefill.evict_again(sequence.ids)
            snapshots = finish_all([evictor])
        if any(table.pool.limit < sys.maxsize for table in kv.tables):
            kv.free()  # A fixed pool need not have room for the old blocks beside the new.
        room = FIRST_ROOM if sequence.longest is None else sequence.longest - sequence.length
        sequence.become(self.adopt(snapshots, [policy], [room])[0])

    def _evicting(self, sequence: PagedSequence, length: int) -> Policy:
        prompt, policy = sequence.kv.prefilled, sequence.policy
        per_token = self.setup.token_bytes
        return policy.last_stage(prompt, length - prompt, per_token) if sequence.is_wide else policy

    def _prefill_again(
        self, sequences: list[PagedSequence], tokens: list[int], hidden_states: bool
    ) -> Output:
        """For the token at which LongRoPE changes the rotation of all those before it."""
        jobs = [
            PrefillJob(Prompt([*own.ids, token]), policy=own.policy, hidden_states=hidden_states)
            for own, token in zip(sequences, tokens, strict=True)
        ]
        results = self.prefill(jobs)
        for sequence, (again, _) in zip(sequences, results, strict=True):
            sequence.become(again)
        return Output.of_rows([output for _, output in results])
