"""Reading prompts and decoding on one model. `sift` and the reader both drive this."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from kvsift.cache.manager import RUNWAY_STEPS, Store
from kvsift.cache.sequence import Row
from kvsift.engine.compiled_layers import compiled_modules
from kvsift.engine.decode import Compiler
from kvsift.engine.prefill import Reading
from kvsift.engine.prompt import Prompt, PromptBuilder
from kvsift.engine.shared_prefill import SharedReading, Sharing
from kvsift.engine.step_pass import StepPass
from kvsift.engine.validate import validate_policy, validate_scorer
from kvsift.eviction.policy import Policy
from kvsift.integrations.transformers.cache import Cache
from kvsift.models import tuning
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.patches import Patches
from kvsift.models.probe import LayerSpec, probe
from kvsift.models.runner import ModelRunner
from kvsift.models.running import aside, input_device, lock_of, running
from kvsift.models.support import Context, require_supported

# What the probe found, for each dtype. It outlasts a sift block.
_shapes: WeakKeyDictionary[nn.Module, dict[object, list[LayerSpec]]] = WeakKeyDictionary()


class Engine:
    def __init__(self, model: Any) -> None:
        require_supported(model.config, type(model))
        self.model = model
        self.lock = lock_of(model)
        self.context = Context.of(model.config)
        self.reads = 0
        self._seam = ModelRunner(model)
        linears = list(tuning.threaded_linears(model))
        self._reading = Patches(tuning.for_reading(model))
        self._linears = Patches(linears)
        self._stepping = self._linears if tuning.blas_is_serial() else Patches([])
        self._blocked = Patches(tuning.blocked_linears(model))
        self._compiling = Patches(compiled_modules(model, linears))

    @property
    def device(self) -> torch.device:
        """Looked up each time, since `pipeline` moves a model."""
        return input_device(self.model)

    def restore_model(self) -> None:
        """Each call cleans up after itself, unless Ctrl-C strikes while it does."""
        for patches in (
            self._seam.patches,
            self._reading,
            self._linears,
            self._blocked,
            self._compiling,
        ):
            patches.revert()

    def new_cache(self, policy: Policy, compile: bool) -> Cache:
        known = _shapes.setdefault(self.model, {})
        kind = self.model.dtype, torch.is_autocast_enabled(self.device.type)
        with running(self.model):
            if kind not in known:
                known[kind] = probe(self._seam, self.model, self.device)
        validate_policy(policy, self.model.config, known[kind])
        compiler = Compiler(self.model, self.device) if compile else None
        return Cache(self.model, known[kind], policy, compiler)

    def read(
        self,
        cache: Cache,
        sequences: Sequence[list[int]],
        *,
        pasts: Sequence[Row | None] | None = None,
        logits: Sequence[int] | None = None,
        hidden_states: bool = False,
        chunk: int | None = None,
    ) -> list[Any]:
        """Make `cache` hold these whole sequences, cut to the budget. Returns each row's output.

        Rows are read one at a time: no padding is computed, and the peak is that of one prompt.
        Each continues from its past, by default the longest usable one in the cache.
        """
        self.reads += 1
        for ids in sequences:
            cache._context.require_fits(len(ids))
        done: dict[object, tuple[Row, Any]] = {}
        results = []
        with self.reading():
            for index, ids in enumerate(sequences):
                wanted = logits[index] if logits else 1
                job = (index,) if pasts else (tuple(ids), wanted)  # Beams repeat their prompt.
                if job not in done:
                    past_of = _always(pasts[index]) if pasts else cache._store.longest_prefix
                    reading = self._reading_on(cache, past_of)
                    done[job] = reading.finish(Prompt(ids), wanted, hidden_states, chunk)
                results.append(done[job])
            cache._store = Store([row for row, _ in results])
        return [output for _, output in results]

    def read_drafts(self, cache: Cache, drafts: Sequence[PromptBuilder]) -> list[Any]:
        """`read`, for prompts whose ends may depend on what the model makes of their starts."""
        results = []
        with self.reading():
            for draft in drafts:
                reading = self._reading_on(cache, cache._store.longest_prefix)
                results.append(reading.finish(draft(reading.prefill_start)))
            cache._store = Store([row for row, _ in results])
        return [output for _, output in results]

    def prefill_start(self, cache: Cache, ids: list[int], wanted: CaptureSpec) -> Activations:
        """Watch `ids` pass through the model, and keep nothing."""
        with self.reading():
            return self._reading_on(cache, _always(None)).prefill_start(ids, wanted)

    def go_on(self, cache: Cache, past: Row, prompt: Prompt, logits: int = 1) -> tuple[Row, Any]:
        """Read a prompt from `past`, and leave both that and `cache` as they are."""
        with self.reading():
            return self._reading_on(cache, _always(past)).finish(prompt, logits)

    def shared_reading(self, cache: Cache, sharing: Sharing) -> SharedReading:
        """It works within `reading`."""
        for scorer in sharing.scorers:
            validate_scorer(scorer, self.model.config, cache._shapes)
        return SharedReading(self._seam, self.device, cache, sharing)

    @contextmanager
    def reading(self) -> Iterator[None]:
        with running(self.model), self._reading:
            yield

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within a pause of a reading, let other caches step. The reading then goes on."""
        token = aside.set(True)
        self._reading.revert()
        try:
            yield
        finally:
            self._reading.apply()
            self._seam.patches.apply()
            aside.reset(token)

    def _reading_on(self, cache: Cache, past_of: Callable[[list[int]], Row | None]) -> Reading:
        return Reading(self._seam, self.device, cache, past_of)

    def step(self, cache: Cache, tokens: Tensor, hidden_states: bool = False) -> Any:
        """Decode [rows, 1] tokens. Returns the model's output."""
        compiler, device = cache._compiler, self.device
        steps = self._make_room(cache, compiler.runway_steps if compiler else RUNWAY_STEPS)
        store = cache._store
        tokens = tokens.to(device)

        def run(tokens: Tensor) -> Any:
            positions = (runway.now - runway.shifts).to(device, torch.int64)[:, None]
            return self._seam.run(StepPass(runway), tokens, positions, 1, hidden_states)

        with running(self.model):
            runway = store.runway(steps)
            output = None
            if compiler is not None and compiler.working and not hidden_states:
                with self._compiling:
                    output = compiler.step(run, runway, tokens)
            if output is None:
                blocked = self._blocked if len(tokens) in tuning.BLOCKED_ROWS else nullcontext()
                with self._stepping, blocked:
                    output = run(tokens)
            store.advance(runway, tokens)
        return output

    def _make_room(self, cache: Cache, wanted: int) -> int:
        """Cut the rows that are full. Returns the steps until one is again, or `wanted` if fewer.

        A row's latest tokens are read again as a prompt, which shows a scorer their queries. So the
        decode step itself records nothing, and stays as it was compiled.
        """
        policies = cache._policies()
        if not any(policy.mode.hold or policy.mode.renumber for policy in policies):
            return wanted
        if min(left := self._steps_left(cache)) <= 0:
            rows = [cache._store.row(index) for index in range(len(left))]
            for at, (row, policy) in enumerate(zip(rows, policies, strict=True)):
                if left[at] <= 0:
                    again = max(policy.least, policy.stride(cache._token_bytes))
                    past = row.rewound(max(row.settled, len(row.ids) - again))
                    rows[at] = self.go_on(cache, past, Prompt(row.ids, policy, question=0))[0]
            with running(self.model):
                cache._store = Store(rows)
            left = self._steps_left(cache)
        return min(wanted, *left)

    def _steps_left(self, cache: Cache) -> list[int]:
        """Until each row fills its budget under `hold`, or else the context under `renumber`."""
        store, context = cache._store, self.context.length or sys.maxsize
        rows = zip(cache._policies(), store.seen, store.settled, store.shifts, strict=True)
        return [
            (policy.next_cut(settled, cache._token_bytes) or context + shift) - seen
            for policy, seen, settled, shift in rows
        ]

    def append(
        self,
        cache: Cache,
        tokens: Sequence[list[int]],
        logits: Sequence[int] | None = None,
        hidden_states: bool = False,
        chunk: int | None = None,
    ) -> list[Any]:
        """`read`, for tokens that follow what each row has seen."""
        pasts = cache._store.rows_for(len(tokens))
        whole = [(past.ids if past else []) + new for past, new in zip(pasts, tokens, strict=True)]
        return self.read(
            cache, whole, pasts=pasts, logits=logits, hidden_states=hidden_states, chunk=chunk
        )

    def can_step(self, cache: Cache) -> bool:
        """False where the next token changes the rotation of all before it, which are reread."""
        seen = cache._store.seen
        self.context.require_one_rotation(seen, 1)
        return not self.context.switches(seen[0], seen[0] + 1)


def _always(past: Row | None) -> Callable[[list[int]], Row | None]:
    return lambda _: past
