"""The engine that prefills, decodes and cuts sequences on llama.cpp."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor

from kvsift.cache.block_pool import OutOfMemoryError
from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.cache.transfer import Tokens
from kvsift.engine.capabilities import Capabilities
from kvsift.engine.engine import Engine, Extended, Extension, Pause
from kvsift.engine.prompt import Prompt
from kvsift.engine.recall import most_recalled, state_stops, uses_store
from kvsift.engine.sequence import Stats, Usage, longest_parent
from kvsift.engine.verifier import StoreUse
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import KEEP_ALL, Policy
from kvsift.eviction.schedule import CutSchedule
from kvsift.llama_cpp import VERSION, snapshots, stored
from kvsift.llama_cpp.context import BATCH_TOKENS, MOST_SLOTS
from kvsift.llama_cpp.decoder import Decoder
from kvsift.llama_cpp.layouts import Packing
from kvsift.llama_cpp.memory import CPU
from kvsift.llama_cpp.observing import copying_of
from kvsift.llama_cpp.prefill import Prefill, PrefillSetup
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.llama_cpp.verifier import LlamaVerifier, Turns
from kvsift.llama_cpp.workspace import TILE
from kvsift.models.free_memory import free_bytes
from kvsift.models.runner import Output
from kvsift.models.support import CannotEvictError, Context
from kvsift.store.segments import whole_segments
from kvsift.store.uncut import UncutKV
from kvsift.text.prompts import Prompts

CAPABILITIES = Capabilities(
    name="llama.cpp",
    unequal_heads=False,
    gates=False,
    renumbers=False,
    attends_to_store=False,
    prefills_unquantised=False,
)
_SHORTEST_CLASS = 6  # A stream of class n holds under 4**n cells.
_TOKENS_BETWEEN_PAUSES = 128  # On a CPU, a longer pass would stall a server's other answers.


class LlamaEngine(Engine[LlamaSequence]):
    model: Runner

    def __init__(self, runner: Runner, policy: Policy, context: Context, prompts: Prompts) -> None:
        super().__init__(policy, context, prompts)
        self.model, self._geometry = runner, (geometry := runner.geometry(policy.mode.cache_bits))
        self.capabilities = replace(
            CAPABILITIES,
            name="this model in llama.cpp" if geometry.obstacle else CAPABILITIES.name,
            cuts=geometry.obstacle is None,
            rotary=all(layer.rope is not None for layer in geometry.layers),
        )
        self.require(policy)
        blank = partial(
            LlamaSequence, runner.geometry(), runner.weights.lock, CutSchedule(KEEP_ALL)
        )
        specs = [
            LayerSpec(
                device=CPU,
                heads=layer.heads,
                key_dim=layer.key_dim,
                value_dim=layer.value_dim,
                bytes_per_token=geometry.layer_bytes[index],
                window=None,
                rope=layer.rope,
                copying=partial(copying_of, runner, blank, index),
                gate=refuse_hunch,
            )
            for index, layer in enumerate(geometry.layers)
        ]
        self._setup = PrefillSetup(runner, specs, context, prompts)
        self._decoders: dict[tuple[int, bool], Decoder] = {}
        self._reclaim: Callable[[], bool] | None = None
        self._turns = Turns()

    def require(self, policy: Policy) -> None:
        if policy.scorer is not None:
            self.require_cuts()
        self.capabilities.require(policy)
        if policy.scorer is not None:
            self.schedule(policy).require_possible()

    def require_cuts(self) -> None:
        if obstacle := self._geometry.obstacle:
            raise CannotEvictError(
                f"kvsift cannot evict from {self.model.weights.file.architecture} models in "
                f"llama.cpp: {obstacle}. The policy full, and repetition, work on any model."
            )

    def extend(self, jobs: list[Extension], pause: Pause = None) -> list[Extended]:
        with self.running():
            return [self._extend(job, pause) for job in jobs]

    def _extend(self, job: Extension, pause: Pause) -> Extended:
        prompt, start, schedule = job.prompt, job.start, self.schedule(job.policy, job.prompt)
        self.context.require_fits(len(prompt.ids))
        uncut, recalled = None, 0
        if job.store and self.capabilities.cuts and uses_store(job, schedule.policy, self.context):
            (uncut := self._uncut(prompt.ids, job.store)).look_up(pause)
        is_prefix = start is not None and prompt.ids[: start.length] == start.ids
        if is_prefix and not (prompt.marks.pinned and start.turn_start and start.prefilled):
            prefill = Prefill(
                self._setup, job, schedule, start, pause, is_resumed=True, uncut=uncut
            )
        else:
            ids = prompt.ids[: prompt.max_cached_tokens + 1] if prompt.capture else prompt.ids
            parent, shared = longest_parent(job.parents, ids)
            if parent is not None and prompt.may_lack_marks(parent.prefilled, parent.pinned):
                parent, shared = None, 0
            needs_watching = prompt.is_partial or prompt.capture or prompt.forget or job.logits != 1
            is_in_place = schedule.policy.scorer is None and not needs_watching
            if uncut and (prefix := self._recall(uncut, job, schedule, shared, is_in_place)):
                parent, shared, recalled = prefix, prefix.length, prefix.length
                del prefix  # No name may hold the host's copy once a context has it.
            if is_in_place:
                extended = self._prefill_in_place(job, parent, shared, pause, uncut)
                return self._with_verifier(extended, job, uncut, recalled)
            past, parent = self._blank(schedule) if parent is None else parent.on_host(shared), None
            prefill = Prefill(self._setup, job, schedule, past, pause, uncut=uncut)
        extended = prefill.run()
        extended.sequence.schedule = self.schedule(job.policy)  # A prompt's policy cuts it alone.
        if not prompt.is_partial:
            extended.sequence.end_prefill(job.answer_tokens)
        return self._with_verifier(extended, job, uncut, recalled)

    def _uncut(self, ids: list[int], use: StoreUse) -> UncutKV:
        weights, geometry = self.model.weights, self._geometry
        settings = [VERSION, geometry.type, weights.flash_attention, bool(weights.gpu_layers)]
        # A private store meets no other model.
        scope = [use.store.is_lasting and weights.file.checksum, settings, use.salt]
        return UncutKV(use.store, scope, stored.layout_of(geometry), ids, use.wants_verifier)

    def _recall(
        self, uncut: UncutKV, job: Extension, schedule: CutSchedule, shared: int, is_in_place: bool
    ) -> LlamaSequence | None:
        """Returns the prompt's start from the store, unless a parent's `shared` tokens are more."""
        ids, geometry = job.prompt.ids, self._geometry
        length, state = uncut.recall(most_recalled(job, schedule.policy), geometry.fixed_bytes > 0)
        if length <= shared:
            return None
        has_few_queries = not is_in_place and len(ids) - length < TILE
        packing = Packing(1, self.model.flash_attention(geometry, has_few_queries) is False)
        checkpoint = stored.checkpoint_from(state, geometry)
        self.model.report(length * len(geometry.calls))
        return stored.fill(self._blank(schedule), uncut, ids[:length], checkpoint, packing)

    def _with_verifier(
        self, extended: Extended, job: Extension, uncut: UncutKV | None, recalled: int
    ) -> Extended:
        verifier, prompt = None, job.prompt
        if uncut is not None and uncut.holds_all and not prompt.is_partial:
            verifier = LlamaVerifier(
                self._setup, uncut, extended.sequence, self._blank, self._turns
            )
        return extended._replace(recalled_tokens=recalled, verifier=verifier)

    def _prefill_in_place(
        self,
        job: Extension,
        parent: LlamaSequence | None,
        shared: int,
        pause: Pause,
        uncut: UncutKV | None,
    ) -> Extended:
        """Prefills a prompt that stays whole, in the context that it will decode in."""
        ids, schedule = job.prompt.ids, self.schedule(job.policy)
        if parent is None:
            sequence = self._blank(schedule)
        else:
            if parent.place and len(ids) + job.answer_tokens > parent.place[0].context.spec.cells:
                parent.park()  # The context must grow, and then the two share one copy on the host.
            (sequence := parent.fork()).truncate(shared)
        sequence.schedule, sequence.is_wide, sequence.can_be_continued = schedule, False, True
        sequence.pinned = job.prompt.pinned_after(sequence.pinned, schedule)
        sequence.next_cut = sys.maxsize
        sequence.prefilled, sequence.final_length = len(ids), len(ids) + job.answer_tokens
        is_shared_cpu = pause is not None and not self.model.weights.gpu_layers
        size = _TOKENS_BETWEEN_PAUSES if is_shared_cpu else BATCH_TOKENS
        saves = (
            state_stops(uncut, job, schedule, sequence.length) if self._geometry.fixed_bytes else []
        )
        while sequence.length < len(ids):
            stop = min(n for n in (*saves, sequence.length + size) if n > sequence.length)
            row = ids[sequence.length : stop]
            is_last = sequence.length + len(row) == len(ids)
            logits = self._decoder(sequence).run([sequence], [row], has_logits=is_last)
            if (is_last or stop in saves) and sequence.place:
                sequence.checkpoint = sequence.place[0].context.state(sequence.place[1], True)
                if uncut is not None and not is_last:
                    uncut.save_state(stop, stored.as_saved(sequence.checkpoint))
            self.model.report(len(row) * max(1, len(self._geometry.calls)))
            if pause is not None:
                pause()
        sequence.end_prefill(job.answer_tokens)
        # This context shows its cache only as a whole copy, which is not worth running out for.
        has_room = 2 * sequence.nbytes <= (free_bytes(CPU) or sys.maxsize)
        if uncut is not None and uncut.lacks(len(ids)) and (has_room or uncut.holds_all):
            state = sequence.on_host().state
            assert state is not None
            stored.record(uncut, stored.rows_in(state), len(ids))
        return Extended(sequence, Output(logits[None]))

    def decode(self, sequences: list[LlamaSequence], tokens: Tokens) -> Output:
        self.context.require_fits(max(sequence.length for sequence in sequences) + 1)
        self.cut(sequences)
        lengths = [sequence.length for sequence in sequences]
        with self.running():
            try:
                return Output(self._step(sequences, tokens.tolist())[:, None])
            except Exception:
                for sequence, length in zip(sequences, lengths, strict=True):
                    sequence.undo_step(length)
                raise

    def _step(self, sequences: list[LlamaSequence], ids: list[int]) -> Tensor:
        groups = defaultdict[Decoder, list[int]](list)
        for row, sequence in enumerate(sequences):
            groups[self._decoder(sequence)].append(row)
        if len(groups) == 1 and len(sequences) <= MOST_SLOTS:
            return next(iter(groups)).run(sequences, [[id] for id in ids])
        logits = torch.empty(len(sequences), self.model.weights.vocabulary)
        for decoder, group in groups.items():
            for first in range(0, len(group), MOST_SLOTS):
                rows = group[first : first + MOST_SLOTS]
                logits[rows] = decoder.run([sequences[n] for n in rows], [[ids[n]] for n in rows])
        return logits

    def cut(self, sequences: list[LlamaSequence], answers_ended: bool = False) -> None:
        for sequence in sequences:
            if sequence.is_lost:
                raise OutOfMemoryError("A decode step failed, and this answer's cache was lost.")
            if sequence.is_wide if answers_ended else sequence.length >= sequence.next_cut:
                with self.running():
                    sequence.become(self._cut_again(sequence, sequence.ids, 0).sequence)

    def _cut_again(self, sequence: LlamaSequence, ids: list[int], logits: int) -> Extended:
        """Returns a cut copy that holds `ids`, scored by the queries of its latest tokens."""
        schedule, kept = sequence.schedule, sequence.kept_by_a_cut(len(ids))
        start = max(sequence.prefilled, len(ids) - max(schedule.policy.least, schedule.stride))
        if len(ids) == sequence.length and (stats := sequence.answer_stats(start)):
            past = sequence.on_host()
            past.stats, past.turn_start = stats, start
        else:  # They are prefilled again. If there are none, the prompt's last query scores.
            past = sequence.on_host(sequence.resumable(min(start, sequence.length)))
        job, is_resumed = Extension(Prompt(ids, question=0), logits=logits), past.length == len(ids)
        extended = Prefill(self._setup, job, schedule, past, None, kept, is_resumed).run()
        extended.sequence.end_prefill(0)
        return extended

    def logits_after(self, sequence: LlamaSequence, tokens: list[int]) -> Tensor:
        ids, logits = sequence.ids + tokens, []
        self.context.require_fits(len(ids))
        with self.running():
            if sequence.is_wide and (due := sequence.next_cut) < len(ids):
                past, output, *_ = self._cut_again(sequence, ids[:due], due - sequence.length)
                logits += [output.logits[0]] if due > sequence.length else []
            else:
                past = sequence.on_host()
            job = Extension(Prompt(ids), logits=len(ids) - past.length)
            rest = Prefill(self._setup, job, self.schedule(KEEP_ALL), past).run()
        return torch.cat([*logits, rest.output.logits[0]])

    def export(self, sequence: LlamaSequence) -> Snapshot:
        return snapshots.export(sequence.on_host())

    def restore(self, snapshot: Snapshot) -> LlamaSequence:
        return snapshots.restore(snapshot, self._blank(self.schedule()))

    def store_snapshot(self, snapshot: Snapshot, use: StoreUse) -> None:
        if not self._geometry.fixed_bytes and not self._geometry.is_quantised:
            state = self.restore(snapshot).state
            assert state is not None
            (uncut := self._uncut(snapshot.ids, use)).look_up()
            stored.record(uncut, stored.rows_in(state), len(snapshot.ids))

    def stored_bytes(self, length: int) -> int:
        return whole_segments(length) * self.token_bytes

    def usage(self, sequence: LlamaSequence) -> Usage:
        held, fixed = sequence.held, self._geometry.fixed_bytes
        kept = min(held, sequence.kept_by_a_cut()) if sequence.is_wide else held
        full = sequence.length * sum(self.model.geometry().layer_bytes)
        return Usage(
            sequence.length, kept, kept * self.token_bytes, full, sequence.cache_bytes, fixed
        )

    def stats(self, sequences: list[LlamaSequence]) -> Stats:
        rows = list(map(self.usage, sequences))
        tensors = (part for s in sequences for part in (*s.kept.positions, *s.kept.replayed))
        return Stats(
            seen_tokens=tuple(row.tokens for row in rows),
            kept_tokens=tuple(sequence.held for sequence in sequences),
            cache_bytes=sum(row.held_bytes for row in rows),
            position_bytes=sum(tensor.nbytes for tensor in tensors),
            full_cache_bytes=sum(row.full_cache_bytes for row in rows),
            state_bytes=sum(row.state_bytes for row in rows),
        )

    @property
    def devices(self) -> list[torch.device]:
        return [CPU]

    @property
    def layer_bytes(self) -> tuple[int, ...]:
        return self._geometry.layer_bytes

    @property
    def state_bytes(self) -> int:
        return 2 * self._geometry.fixed_bytes  # A sequence also keeps its checkpoint.

    def predicted_bytes(self, policy: Policy, lengths: list[int], cached: int = 0) -> int | None:
        if self.model.weights.gpu_layers:  # llama.cpp itself says if a GPU's cache does not fit.
            return None
        return self.model.memory.resident_bytes(policy, lengths) - cached * self.token_bytes

    def preallocate(self, total_bytes: int, reclaim: Callable[[], bool]) -> None:
        """Allocates nothing, since llama.cpp would make the whole of a pool resident at once."""
        self._reclaim = reclaim

    def warm_up(self, rows: int = 1) -> float:
        if self.policy.late_cut is not None:
            with self.running():
                self._setup.specs[0].copying()
        return 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.model.weights.lock, torch.no_grad():
            yield

    def _blank(self, schedule: CutSchedule) -> LlamaSequence:
        return LlamaSequence(self._geometry, self.model.weights.lock, schedule)

    def _decoder(self, sequence: LlamaSequence) -> Decoder:
        """Returns the decoder of a sequence. Streams are all as long, so lengths go in classes."""
        geometry, policy, size_class = self._geometry, sequence.schedule.policy, 0
        may_have_streams = self.model.flash_attention(geometry, has_few_queries=True) is False
        if policy.scorer is not None and may_have_streams and geometry.layers:
            size_class = max(_SHORTEST_CLASS, (sequence.held.bit_length() + 1) // 2)
        # Watching the steps before a late cut spares it a forward pass, which is slow on a CPU.
        # A signal can stop a watched step halfway, and only global layers can undo that.
        is_watched = size_class > 0 and sequence.is_wide and not policy.needs
        is_watched = is_watched and not geometry.fixed_bytes
        if (key := (size_class, is_watched)) not in self._decoders:
            # Opening a context takes as long as several steps, and a server's batch keeps changing.
            stays_open = self._reclaim is not None and size_class == _SHORTEST_CLASS
            self._decoders[key] = Decoder(
                self.model, geometry, not size_class, self._reclaim or bool, stays_open, is_watched
            )
        return self._decoders[key]


def refuse_hunch(*_: object) -> NoReturn:
    raise KvsiftError("kvsift has no gate for hunch in llama.cpp. Use even:recital.")
