"""Runs a transformers model with kvsift's attention. Each call leaves the model unchanged."""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvsift.cache.snapshot import RecurrentState
from kvsift.cache.transfer import to_device
from kvsift.models import tuning
from kvsift.models.attention_hook import (
    CACHE_ARGUMENT,
    NAME,
    AttentionHandler,
    attention_setting,
    handled_by,
)
from kvsift.models.capture import in_this_thread
from kvsift.models.fused import fused_norms, fused_ropes
from kvsift.models.pass_through import LatentPassThrough, PassThrough
from kvsift.models.running import Patches, aside, input_device, running
from kvsift.models.state import ModelState
from kvsift.models.wiring import Wiring, absorbing

_runners: "weakref.WeakKeyDictionary[nn.Module, ModelRunner]" = weakref.WeakKeyDictionary()


class Output(NamedTuple):
    logits: Tensor  # [rows, tokens, vocabulary]
    hidden_states: tuple[Tensor, ...] | None = None

    @classmethod
    def of_rows(cls, rows: list["Output"]) -> "Output":
        """Returns the last token of each of `rows`, as one batch."""
        layers = zip(*(row.hidden_states or () for row in rows), strict=True)
        states = tuple(torch.cat([state[:, -1:] for state in layer]) for layer in layers)
        return cls(torch.cat([row.logits[:, -1:] for row in rows]), states or None)


class Prepared:
    """The patches and cached results for one model. They are valid until the model changes."""

    def __init__(self, model: nn.Module) -> None:
        self.state = ModelState(model)
        self.attention = attention_setting(model, NAME)
        on_cpu = input_device(model).type == "cpu"
        fused = [*fused_norms(model), *fused_ropes(model)]
        self.prefill = Patches([*tuning.for_prefill(model), *([] if on_cpu else fused)])
        self.decode = Patches([*tuning.for_decode(model), *fused])
        self.derived: dict[object, Any] = {}
        """Caches what all engines on the model share, such as layer specs and graphs."""


class ModelRunner:
    """Runs one model's forward passes. Callers must hold the model's lock, through `running`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.selects_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        self._prepared: Prepared | None = None
        self._applied: list[Patches] = []
        self._cache = PassThrough()
        self.wiring = Wiring()
        """The probe sets this to how the model's layers use their caches."""

    @staticmethod
    def of(model: nn.Module) -> "ModelRunner":
        return _runners.get(model) or _runners.setdefault(model, ModelRunner(model))

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def device(self) -> torch.device:
        # This is not cached, since `pipeline` moves a model.
        return input_device(self.model)

    @property
    def autocast(self) -> torch.dtype | None:
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    @property
    def prepared(self) -> Prepared:
        """The latest result of `refresh`."""
        assert self._prepared is not None
        return self._prepared

    def refresh(self) -> Prepared:
        """Returns the model's `Prepared`, rebuilt if the model has changed. `forward` needs it."""
        # Applied patches would look like changes.
        if self._prepared is None or (not self._applied and self._prepared.state.changed()):
            self._prepared = None  # This frees the old graphs first.
            self._prepared = Prepared(self.model)
        return self._prepared

    def new_cache(self, states: Sequence[RecurrentState] = (), length: int = 0) -> PassThrough:
        """Returns a stand-in cache for rows that continue from `states`, after `length` tokens."""
        wiring = self.wiring
        if wiring.why_eager is None:
            return self._cache
        kind = LatentPassThrough if wiring.expansions else PassThrough
        cache = kind(self.model.config if wiring.state_bytes else None, length)
        cache.load(states)
        return cache

    def forward(
        self,
        handler: AttentionHandler,
        ids: Tensor,
        positions: Tensor,
        logits: int | Tensor = 1,
        hidden_states: bool = False,
        cache: PassThrough | None = None,
        queries: int | None = None,
    ) -> Output:
        """Runs the model on [rows, new] `ids` and `positions`, with `handler` as its attention.

        `logits` says which tokens get logits: a count of the last ones, or their indices. Layers
        that share keys may skip every token but those and the last `queries` (0 means all).
        """
        cache, wiring = self.new_cache() if cache is None else cache, self.wiring
        arguments: dict[str, Any] = {CACHE_ARGUMENT: cache}
        if self.selects_logits:
            arguments["logits_to_keep"] = logits
        if hidden_states:
            arguments["output_hidden_states"] = True
        if isinstance(cache, LatentPassThrough):
            handler = absorbing(handler, cache, wiring.expansions)
        forward = self.model.forward
        while uncompiled := getattr(forward, "_torchdynamo_orig_callable", None):
            forward = uncompiled
        with ExitStack() as stack:
            stack.enter_context(handled_by(handler, wiring.owners))
            stack.enter_context(self.applying(self.prepared.attention))
            if wiring.owners and queries is not None and isinstance(logits, int) and logits:
                arguments["logits_to_keep"] = queries and max(queries, logits)
                head = self.model.get_output_embeddings()
                last = in_this_thread(lambda _, inputs: (inputs[0][:, -logits:],))
                stack.enter_context(head.register_forward_pre_hook(last))
            output = forward(
                input_ids=ids, position_ids=positions, use_cache=True, return_dict=True, **arguments
            )
        return Output(output.logits, output.hidden_states)

    def continue_row(
        self,
        handler: AttentionHandler,
        tokens: list[int],
        first: int,
        state: RecurrentState,
        logits: int = 1,
        queries: int = 1,
        hidden_states: bool = False,
    ) -> tuple[Output, RecurrentState]:
        """Runs one row from position id `first` on. Also returns the recurrent state after it."""
        ids, cache = to_device([tokens], self.device), self.new_cache([state], first)
        positions = torch.arange(first, first + len(tokens), device=ids.device)[None]
        output = self.forward(handler, ids, positions, logits, hidden_states, cache, queries)
        return output, cache.state_of(0) if self.wiring.state_bytes else state

    @contextmanager
    def prefilling(self) -> Iterator[None]:
        with running(self.model), self.applying(self.refresh().prefill):
            yield

    @contextmanager
    def applying(self, patches: Patches) -> Iterator[None]:
        if patches in self._applied:
            yield
            return
        self._applied.append(patches)
        try:
            patches.apply()
            yield
        finally:
            patches.revert()
            self._applied.remove(patches)
            if self._prepared and not self._applied:
                self._prepared.state.accept_stored_tensors()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets other sequences use the model between two layers of a prefill."""
        token, applied = aside.set(True), self._applied
        self.restore()
        try:
            yield
        finally:
            self._applied = applied
            for patches in applied:
                patches.apply()
            aside.reset(token)

    def restore(self) -> None:
        """Reverts every applied patch, including any that Ctrl-C left behind during clean-up."""
        for patches in reversed(self._applied):
            patches.revert()
        self._applied = []
