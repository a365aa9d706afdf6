"""Runs one prompt's prefill in a watched context: in chunks, with guides and replays, and cut."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from kvsift.cache.snapshot import Snapshot
from kvsift.cache.spec import LayerSpec
from kvsift.engine.engine import Extended, Extension, Pause
from kvsift.engine.prompt import Chunk, early_chunks, focus_guide, replay_cue_tokens, replay_size
from kvsift.engine.recall import state_stops
from kvsift.engine.replay import replays
from kvsift.eviction.evictor import Evictor
from kvsift.eviction.query_stats import Observer
from kvsift.eviction.schedule import CutSchedule
from kvsift.llama_cpp import stored
from kvsift.llama_cpp.cut import cut, forget
from kvsift.llama_cpp.observing import Capture, Statistics, score_replay
from kvsift.llama_cpp.runner import Runner
from kvsift.llama_cpp.sequence import LlamaSequence
from kvsift.llama_cpp.workspace import TILE, Listeners, Workspace
from kvsift.models.runner import Output
from kvsift.models.support import Context
from kvsift.store.uncut import UncutKV
from kvsift.text.prompts import Prompts


@dataclass(frozen=True)
class PrefillSetup:
    """What all the prefills of one engine have in common."""

    runner: Runner
    specs: list[LayerSpec]
    context: Context
    prompts: Prompts


@dataclass
class Prefill:
    setup: PrefillSetup
    job: Extension
    schedule: CutSchedule
    sequence: LlamaSequence
    """A copy in host memory of what the prompt continues. The prefill changes it."""
    pause: Pause = None
    kept: int | None = None  # If set, the last cut keeps this many, whatever the schedule says.
    is_resumed: bool = False  # The sequence is a partial prompt's, whose statistics go on.
    uncut: UncutKV | None = None  # If set, the prefill adds to the store.

    def __post_init__(self) -> None:
        prompt, schedule, sequence = self.job.prompt, self.schedule, self.sequence
        self._ids, is_answered = prompt.ids, self.job.answer_tokens > 0
        length = len(self._ids)
        self._kept = schedule.kept(length, wide=is_answered) if self.kept is None else self.kept
        self._chunk_kept = schedule.kept(length, wide=True)
        self._is_wide = is_answered and schedule.cuts_late(length) and not prompt.is_partial
        self._chunks: list[Chunk] = []
        guide: list[int] = []
        if prompt.is_partial:
            self._kept = length
        elif not self.is_resumed and schedule.policy.scorer is not None:
            self._chunks += early_chunks(prompt, sequence.length, schedule, self._chunk_kept)
        if sequence.length < length and self._kept < length:
            guide = focus_guide(prompt, schedule.policy)
        has_room = self.setup.context.has_room_for_a_guide(length, len(guide))
        self._chunks.append(Chunk(length, guide if has_room else []))
        self._replays = "replayed" in schedule.policy.needs and self._kept < length
        if self._replays:
            replay_size(length, self.setup.prompts, self.setup.context.length)  # Refuses early.
        self._logits: list[Tensor] = []
        self._capture, layers = None, self.setup.runner.weights.file.layers
        if prompt.capture is not None:
            first = self._chunks[-2].stop if self._chunks[1:] else sequence.length
            self._capture = Capture(prompt.capture, self._ids, first, layers)

    def run(self) -> Extended:
        sequence, prompt = self.sequence, self.job.prompt
        sequence.pinned = prompt.pinned_after(sequence.pinned, self.schedule)
        for chunk in self._chunks[:-1]:
            self._read(chunk, self._chunk_kept)
            self._workspace.reload()
        is_read = sequence.length == len(self._ids)
        self._read(self._chunks[-1], self._kept)
        output = Output(torch.cat(self._logits)[None]) if self._logits else sequence.output
        if prompt.is_partial:
            sequence.output = output
        else:
            self._finish()
        activations = self._capture.result() if self._capture and not is_read else None
        return Extended(sequence, output, activations)

    def _finish(self) -> None:
        sequence = self.sequence
        # An answer that ends at its first token has no queries of its own for the late cut.
        sequence.stats = [
            {name: q[:, :, -1:].clone() for name, q in stats.items() if name.startswith("window")}
            for stats in (sequence.stats if self._is_wide else ())
        ]
        sequence.schedule, sequence.is_wide = self.schedule, self._is_wide
        sequence.can_be_continued, sequence.output = True, Output(torch.empty(1, 0, 0))

    def _read(self, chunk: Chunk, kept: int) -> None:
        """Prefills up to the chunk's end, and cuts to `kept`."""
        sequence, prompt, is_last = self.sequence, self.job.prompt, chunk is self._chunks[-1]
        if not self.is_resumed:
            sequence.stats, sequence.turn_start = [{} for _ in self.setup.specs], sequence.length
        sequence.stats = list(sequence.stats)  # Forks of a partial sequence share the old list.
        row = Snapshot(self._ids[: chunk.stop], chunk.stop, [], pinned=sequence.pinned)
        # A prefix from the store is no earlier turn, since nothing was cut at its end.
        is_later_turn = is_last and sequence.turn_start and (sequence.prefilled or self._chunks[1:])
        turn = chunk.stop - sequence.turn_start if is_later_turn else 0
        evictor = Evictor(
            self.schedule, self.setup.specs, [row], [kept], turn_tokens=turn, guide=len(chunk.guide)
        )
        if sequence.length < chunk.stop:
            is_observed = evictor.scores or prompt.is_partial or (is_last and self._is_wide)
            self._feed(chunk, is_observed)
        if self.uncut is not None and not prompt.is_partial:
            stored.record(self.uncut, self._rows, chunk.stop)
        if evictor.scores and "replayed" in self.schedule.policy.needs:
            self._replay()
        if evictor.scores:
            cut(sequence, self._rows, evictor)
        elif is_last and prompt.forget:
            forget(sequence, self._rows, prompt.forget)
        elif not prompt.is_partial:
            sequence.kept = sequence.kept._replace(replayed=())
        if is_last and sequence.state is None:
            sequence.state = self._workspace.context.state()

    def _feed(self, chunk: Chunk, is_observed: bool) -> None:
        sequence, prompt, (stop, guide) = self.sequence, self.job.prompt, chunk
        workspace, start = self._workspace, sequence.length
        text, sequence.tokens = self._ids[start:stop], self._ids[:stop]
        scorer = self.schedule.policy.scorer
        scorers = prompt.observers or ([] if scorer is None else [scorer])
        observer = Observer.of(scorers if is_observed else ())
        capture = self._capture if chunk is self._chunks[-1] else None
        tally = capture.tally if capture else None
        needs_every_query = observer.needs or tally is not None
        listeners = Listeners(
            attention=Statistics(workspace, sequence, observer, tally),
            first_query=0 if needs_every_query else stop + len(guide) - observer.window,
            logits=lambda _, logits: self._logits.append(logits),
            first_logits=len(self._ids) - self.job.logits,
            last_logits=stop,
        )
        listeners = capture.listening(listeners) if capture else listeners
        if not sequence.geometry.fixed_bytes:
            workspace.run(text + guide, start, listeners, unreported=len(guide))
            sequence.checkpoint = workspace.checkpoint()
            return
        for saved_at in state_stops(self.uncut, self.job, self.schedule, start):
            workspace.run(self._ids[start:saved_at], start, listeners)
            assert self.uncut is not None
            self.uncut.save_state(start := saved_at, stored.as_saved(workspace.checkpoint()))
        workspace.run(self._ids[start:stop], start, listeners)
        sequence.checkpoint = workspace.checkpoint()  # No sliding or recurrent layer keeps a guide.
        workspace.run(guide, stop, listeners, unreported=len(guide))

    def _replay(self) -> None:
        sequence, runner = self.sequence, self.setup.runner
        scored = sequence.kept.length if sequence.kept.replayed else 0
        done = sequence.turn_start
        for replay in replays(sequence.ids, scored, self.setup.prompts, self.setup.context.length):
            workspace = self._workspace
            listeners = Listeners(partial(score_replay, workspace, sequence, replay))
            cue = len(replay.tokens) - len(replay.text)
            workspace.run(replay.tokens, sequence.length, listeners, unreported=cue)
            workspace.context.rewind(0, sequence.length, sequence.checkpoint)
            # What no pass replays, such as the template's opening, counts as done too.
            runner.report(max(0, replay.text.start - done) * len(sequence.geometry.calls))
            done = replay.text.stop

    def _rows(self, layer: int, cells: int) -> tuple[Tensor, Tensor]:
        if (state := self.sequence.state) is None:
            return self._workspace.rows(layer, cells)
        return stored.rows_in(state)(layer, cells)

    @cached_property
    def _workspace(self) -> Workspace:
        """The context, which a prompt that needs only its cut never opens."""
        sequence, cells, most_new = self.sequence, 0, 1
        start, held = sequence.length, sequence.held
        for stop, guide in self._chunks:
            extra = len(guide)
            if self._replays:
                size = replay_size(stop, self.setup.prompts, self.setup.context.length)
                extra = min(size, stop) + replay_cue_tokens(self.setup.prompts)
            cells = max(cells, sequence.geometry.cells_for(held, start) + stop - start + extra)
            most_new = max(most_new, stop - start + extra)
            start, held = stop, min(held + stop - start, self._chunk_kept)
        outputs = most_new if self._capture and self._capture.needs_every_logit else self.job.logits
        runner = self.setup.runner
        flash_attention = runner.flash_attention(sequence.geometry, most_new < TILE)
        return Workspace(runner, sequence, cells, most_new, outputs, flash_attention, self.pause)
