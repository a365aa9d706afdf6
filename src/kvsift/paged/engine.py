"""The engine that prefills, decodes and cuts sequences over a pool of KV blocks."""

import dataclasses
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from kvsift.cache.manager import KVCacheManager
from kvsift.cache.paged import allocated_bytes
from kvsift.cache.snapshot import RecurrentState, Snapshot
from kvsift.cache.spec import full_bytes, layer_bytes
from kvsift.cache.transfer import Tokens
from kvsift.engine.capabilities import Capabilities
from kvsift.engine.engine import DEFAULT_DECODING, DecodeOptions, Engine, Extended, Extension, Pause
from kvsift.engine.memory import SAFE_SHARE
from kvsift.engine.prompt import Prompt
from kvsift.engine.sequence import Sequence, Stats, Usage
from kvsift.engine.verifier import StoreUse
from kvsift.eviction.evictor import Evictor, finish_all
from kvsift.eviction.options import Budget
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.eviction.scorer import traits
from kvsift.models.free_memory import trim_heap
from kvsift.models.pass_through import state_on_devices
from kvsift.models.runner import ModelRunner, Output
from kvsift.models.running import running, unwrap
from kvsift.models.support import Context, require_supported
from kvsift.models.tuning import mlp_tokens
from kvsift.paged.cut import cut_all
from kvsift.paged.decode import Decoder
from kvsift.paged.memory_plan import Sizes
from kvsift.paged.packed_prefill import can_be_packed, prefill_packed
from kvsift.paged.prefill import Prefill, PrefillSetup
from kvsift.paged.recall import STORE_PASS, Recall, scope_of, uncut_kv
from kvsift.paged.sequence import FIRST_ROOM, LiveState, PagedSequence, unchanged_batch
from kvsift.paged.uncut_prefill import pass_tokens_for, prefill_in_place, prefills_in_place
from kvsift.probe.layers import layer_specs
from kvsift.store.segments import whole_segments
from kvsift.text.prompts import Prompts

_WARM_UP_SPARE_TOKENS = 8


class PagedEngine(Engine[PagedSequence]):
    model: Any

    def __init__(
        self,
        model: Any,
        policy: Policy,
        prompts: Prompts | None = None,
        options: DecodeOptions = DEFAULT_DECODING,
    ) -> None:
        """Probes the model's layers. Only a policy that replays the text needs `prompts`."""
        self.model = model = unwrap(model)
        require_supported(model.config, type(model))
        super().__init__(policy, Context.of(model.config), prompts)
        self.runner, self.manager = ModelRunner.of(model), KVCacheManager()
        self.specs = specs = layer_specs(self.runner)
        self.capabilities = Capabilities(
            name=f"this {model.config.model_type} model",
            rotary=all(spec.rope is not None for spec in specs),
            cache_bits=(8,) if any(s.key_dim % 2 or s.value_dim % 2 for s in specs) else (8, 4),
            shared_prefill=not self.context.has_varying_rope,
        )
        self.require(policy)
        self._setup = PrefillSetup(self.runner, specs, self.context, prompts)
        self.decoder = Decoder(self.runner, options, self.warmup)
        self.overlaps_steps = self.runner.device.type == "cuda" and not self.context.rope_switch
        self.pack_tokens = mlp_tokens(self.runner.device) if self._setup.is_plain else 0

    def extend(self, jobs: list[Extension], pause: Pause = None) -> list[Extended]:
        prefills = [
            Prefill(self._setup, job, self.schedule(job.policy, job.prompt), pause) for job in jobs
        ]
        recall = Recall(self._setup, prefills, self.sizes)
        # By row, each job gives either a finished sequence or an evictor whose tokens need storing.
        sequences: dict[int, Sequence] = {}
        evictors: dict[int, Evictor] = {}
        short: dict[int, Prefill] = {}
        forks: dict[Sequence, dict[int, Prefill]] = defaultdict(dict)
        with self.runner.prefilling():
            for row, prefill in enumerate(prefills):
                job = prefill.job
                recall.open(prefill)
                if job.prompt.is_partial:
                    sequences[row] = prefill.run_partial()
                elif job.start and job.start.origin and job.start.ids == job.prompt.ids:
                    forks[job.start.origin][row] = prefill  # Only its cut is left to do.
                elif len(jobs) > 1 and can_be_packed(prefill, self.pack_tokens):
                    short[row] = prefill
                elif prefills_in_place(prefill):
                    sequences[row] = prefill_in_place(prefill, self.manager)
                else:
                    evictors[row] = prefill.run()
            evictors |= prefill_packed(self._setup, short, self.pack_tokens, pause)
            for rows in forks.values():
                evictors.update(zip(rows, Prefill.cut_forks([*rows.values()]), strict=True))
            if evictors:
                snapshots = finish_all([*evictors.values()])
                policies = [jobs[row].policy or self.policy for row in evictors]
                answer_tokens = [jobs[row].answer_tokens for row in evictors]
                in_blocks = self._to_blocks(snapshots, policies, answer_tokens)
                sequences.update(zip(evictors, in_blocks, strict=True))
        return [recall.result(p, sequences[row], self._to_blocks) for row, p in enumerate(prefills)]

    def decode(
        self, sequences: list[PagedSequence], tokens: Tokens, hidden_states: bool = False
    ) -> Output:
        lengths = [sequence.length for sequence in sequences]
        self.context.require_one_rotation(lengths, 1)
        if self.context.crosses_rope_switch(lengths[0], lengths[0] + 1):
            return self._prefill_again(sequences, tokens.tolist(), hidden_states)
        self.cut(sequences)
        with running(self.model):
            for sequence in sequences:
                sequence.make_room()
            output = self._step(sequences, tokens.tensor, hidden_states)
            for row, sequence in enumerate(sequences):
                sequence.append(tokens, row)
        return output

    def cut(self, sequences: list[PagedSequence], answers_ended: bool = False) -> None:
        due = [s for s in sequences if (s.is_wide if answers_ended else s.length >= s.next_cut)]
        if not due:
            return
        trims_heap = all(sequence.trims_heap for sequence in due)
        with self.runner.prefilling():
            for rows, snapshots in cut_all(self._setup, due):
                for row in rows:
                    if any(table.pool.limit < sys.maxsize for table in row.kv.tables):
                        row.kv.free()  # A fixed pool may lack room for both old and new blocks.
                steps = [0 if answers_ended else row.steps_expected for row in rows]
                stored = self._to_blocks(snapshots, [row.schedule.policy for row in rows], steps)
                for row, sequence in zip(rows, stored, strict=True):
                    row.become(sequence)
        if trims_heap:
            trim_heap()  # The blocks from before the cut are free now.

    def logits_after(self, sequence: PagedSequence, tokens: list[int]) -> Tensor:
        ids, past, logits = sequence.ids + tokens, sequence.past(), []
        with self.runner.prefilling():
            if sequence.is_wide and (due := sequence.next_cut) < len(ids):
                job = Extension(Prompt(ids[:due], question=0), logits=due - sequence.length)
                earlier, kept = sequence.past(sequence.kv.prefilled), sequence.kept_by_a_cut(due)
                prefill = Prefill(self._setup, job, sequence.schedule, None, earlier, kept)
                past, logits = finish_all([prefill.run()])[0], [prefill.output.logits[0]]
            job = Extension(Prompt(ids), logits=len(ids) - len(past.ids))
            (prefill := Prefill(self._setup, job, self.schedule(KEEP_ALL), past=past)).run()
        return torch.cat([*logits, prefill.output.logits[0]])[-len(tokens) :]

    def export(self, sequence: PagedSequence) -> Snapshot:
        past = sequence.past()
        layers = [layer.compact() for layer in past.drain()]
        return dataclasses.replace(past, layers=layers, lazy_layers=(), pinned=())

    def restore(self, snapshot: Snapshot) -> PagedSequence:
        with running(self.model):
            pairs = zip(snapshot.layers, self.specs, strict=True)
            layers = [layer.to(spec.device) for layer, spec in pairs]
            state = state_on_devices(snapshot.state, self.model)
            snapshot = dataclasses.replace(snapshot, layers=layers, state=state)
            return self._to_blocks([snapshot], [self.policy], [0])[0]

    def store_snapshot(self, snapshot: Snapshot, use: StoreUse) -> None:
        layers, length = [layer.dense() for layer in snapshot.layers], len(snapshot.ids)
        # Recurrent state was saved only at the text's end, and a sliding layer lacks its start.
        if not snapshot.state and all(layer.tokens == length for layer in layers):
            uncut = uncut_kv(self._setup, snapshot.ids, use, scope_of(self._setup, use.store))
            uncut.look_up()
            uncut.record_all(lambda index: (layers[index].keys, layers[index].values), length)

    def require(self, policy: Policy) -> None:
        super().require(policy)
        if policy.scorer is not None and traits(policy.scorer).asks_gate:
            self.specs[0].gate(self.specs[0].device)  # It raises if the model has no gate.

    def usage(self, sequence: PagedSequence) -> Usage:
        kv = sequence.kv
        held, held_bytes = kv.kept_tokens, kv.token_bytes
        kept = min(held, sequence.kept_by_a_cut()) if sequence.is_wide else held
        sizes = round(held_bytes * kept / held), full_bytes(self.specs, kv.length), held_bytes
        return Usage(kv.length, round(kept), *sizes, self.runner.wiring.state_bytes)

    def stats(self, sequences: list[PagedSequence]) -> Stats:
        caches = [sequence.kv for sequence in sequences]
        cache_bytes, position_bytes = allocated_bytes(caches)
        scores = {id(layer): layer.nbytes for sequence in sequences for layer in sequence.replayed}
        return Stats(
            seen_tokens=tuple(kv.length for kv in caches),
            kept_tokens=tuple(kv.kept_tokens for kv in caches),
            cache_bytes=cache_bytes,
            position_bytes=position_bytes + sum(scores.values()),
            full_cache_bytes=sum(full_bytes(self.specs, kv.length) for kv in caches),
            state_bytes=sum(sequence.state_bytes for sequence in sequences),
            compiled=self.compiled,
            warmup_s=self.warmup.seconds,
        )

    @property
    def devices(self) -> list[torch.device]:
        return list(dict.fromkeys([self.runner.device, *(spec.device for spec in self.specs)]))

    @cached_property
    def layer_bytes(self) -> tuple[int, ...]:
        return layer_bytes(self.specs, self.policy.mode.cache_bits)

    @property
    def state_bytes(self) -> int:
        return 3 * self.runner.wiring.state_bytes  # A new batch is built beside the old one.

    def full_bytes(self, tokens: int) -> int:
        return full_bytes(self.specs, tokens, self.policy.mode.cache_bits)

    def used_bytes(self, running: list[PagedSequence]) -> int:
        return self.manager.used_bytes

    @cached_property
    def sizes(self) -> Sizes | None:
        """The model's shapes, for predicting memory, or None if its configuration lacks them."""
        dtype = self.model.get_input_embeddings().weight.dtype
        sizes = Sizes.of(self.model.config, dtype, self.runner.device)
        if sizes is None or len(sizes.layers) != len(self.specs):
            return sizes
        pairs = zip(sizes.layers, self.specs, strict=True)
        layers = [layer._replace(quantisable=spec.quantisable) for layer, spec in pairs]
        return dataclasses.replace(sizes, layers=layers)

    def predicted_bytes(self, policy: Policy, lengths: list[int], cached: int = 0) -> int | None:
        if self.sizes is None:
            return None
        # Only a prompt that is written in place shares its parent's blocks.
        shared = cached if pass_tokens_for(self._setup, policy, max(lengths)) else 0
        return self.sizes.resident_bytes(policy, lengths) - shared * self.token_bytes

    def stored_bytes(self, length: int) -> int:
        return whole_segments(length) * sum(layer_bytes(self.specs, None))

    def predicted_bytes_with_store(self, policy: Policy, length: int) -> int | None:
        if self.sizes is None:
            return None
        return int(self.sizes.peak_with_store(policy, length, STORE_PASS) / SAFE_SHARE)

    def pass_tokens(self, length: int) -> int | None:
        return pass_tokens_for(self._setup, self.policy, length)

    def preallocate(self, total_bytes: int, reclaim: Callable[[], bool]) -> None:
        heads = {table.pool: len(table.kept) for table in self._dummy_sequence().kv.tables}
        one_block_each = sum(count * pool.block_bytes for pool, count in heads.items())
        with running(self.model):
            for pool, count in heads.items():
                pool.preallocate(share := total_bytes * count // one_block_each)
                if len(heads) == 1:  # With several pools, one may need to outgrow its share.
                    pool.limit, pool.reclaim = share, reclaim

    @property
    def compiled(self) -> bool:
        return self.decoder.compiled

    @property
    def needs_warm_up(self) -> bool:
        return self.decoder.needs_warm_up

    def warm_up(self, rows: int = 1) -> float:
        before, policy = self.warmup.seconds, self.policy
        if policy.scorer and traits(policy.scorer).asks_copying:
            self.specs[0].copying()
        if self.needs_warm_up:
            with running(self.model):
                self.decoder.warm_up(self._dummy_sequence(), rows)
            if policy.late_cut or policy.mode.hold:
                self._warm_up_cuts()
        return self.warmup.seconds - before

    def running(self) -> AbstractContextManager[None]:
        return running(self.model)

    def paused(self) -> AbstractContextManager[None]:
        return self.runner.paused()

    def _to_blocks(
        self, snapshots: list[Snapshot], policies: list[Policy], answer_tokens: list[int]
    ) -> list[PagedSequence]:
        """Moves the snapshots into the block pool, with room for the start of their answers."""
        sequences = list(map(PagedSequence, snapshots, map(self.schedule, policies), answer_tokens))
        room = [
            max(0, min(FIRST_ROOM, steps, sequence.next_cut - len(snapshot.ids)))
            for sequence, snapshot, steps in zip(sequences, snapshots, answer_tokens, strict=True)
        ]
        for sequence, kv in zip(sequences, self.manager.store(snapshots, room), strict=True):
            sequence.kv = kv
        return sequences

    def _step(self, sequences: list[PagedSequence], tokens: Tensor, hidden_states: bool) -> Output:
        wiring, positions = self.runner.wiring, {s.length - s.shift for s in sequences}
        if wiring.reads_length and len(positions) > 1:
            rows = zip(sequences, tokens.split(1), strict=True)
            return Output.of_rows([self._step([row], token, hidden_states) for row, token in rows])
        if not wiring.state_bytes:
            cache = self.runner.new_cache(length=sequences[0].length - sequences[0].shift)
            return self.decoder.step(sequences, tokens, hidden_states, cache=cache)
        batch = unchanged_batch([sequence.current_state for sequence in sequences])
        if batch is None:
            batch = self.runner.new_cache(list(map(self._state_of, sequences)))
        for sequence in sequences:
            sequence.live = None  # A step that fails leaves the state half written.
        output = self.decoder.step(sequences, tokens, hidden_states, cache=batch)
        for row, sequence in enumerate(sequences):
            read, place = partial(batch.state_of, row), (row, len(sequences))
            sequence.live = LiveState(read, sequence.length + 1, batch, place)
        return output

    def _state_of(self, sequence: PagedSequence) -> RecurrentState:
        """Returns the recurrent state at the sequence's end, prefilling again if it was lost."""
        past = sequence.past()
        if len(past.ids) == sequence.length:
            return past.state
        with self.runner.prefilling():
            job, schedule = Extension(Prompt(sequence.ids)), self.schedule(KEEP_ALL)
            return Prefill(self._setup, job, schedule, past=past).run().rows[0].state

    def _dummy_sequence(self, length: int = 2, policy: Policy | None = None) -> PagedSequence:
        """Returns a short sequence that is ready to decode."""
        job = Extension(Prompt([0] * length), policy=policy, answer_tokens=1)
        sequence: PagedSequence = self.extend([job])[0].sequence
        with running(self.model):
            sequence.make_room()
        return sequence

    def _warm_up_cuts(self) -> None:
        """Decodes a dummy answer through a cut and prefills after it, to build their kernels."""
        budget, started = self.policy.least + _WARM_UP_SPARE_TOKENS, time.perf_counter()
        if 2 * budget > (self.context.length or sys.maxsize):
            return
        policy = dataclasses.replace(self.policy, budget=Budget.parse(budget))
        sequence = self._dummy_sequence(budget + _WARM_UP_SPARE_TOKENS, policy)
        before = self.warmup.seconds
        for _ in range(sequence.next_cut - sequence.length + 1):
            self.feed([sequence], [0])
        self.logits_after(sequence, [0, 0])
        self.warmup.seconds = before + time.perf_counter() - started

    def _prefill_again(
        self, sequences: list[PagedSequence], tokens: list[int], hidden_states: bool
    ) -> Output:
        """Decodes a token by prefilling from scratch, since LongRoPE now rotates all keys anew."""
        job = partial(Extension, hidden_states=hidden_states)
        rows = zip(sequences, tokens, strict=True)
        jobs = [job(Prompt([*s.ids, token]), policy=s.schedule.policy) for s, token in rows]
        results = self.extend(jobs)
        for sequence, result in zip(sequences, results, strict=True):
            sequence.become(result.sequence)
        return Output.of_rows([result.output for result in results])
