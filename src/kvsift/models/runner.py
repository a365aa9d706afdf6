"""Runs a transformers model with kvsift's attention. Between calls the model is as it was."""

import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvsift.models import tuning
from kvsift.models.attention_hook import (
    CACHE_ARGUMENT,
    NAME,
    AttentionHandler,
    PassThrough,
    attention_setting,
    handled_by,
)
from kvsift.models.fused_norms import fused_norms
from kvsift.models.fused_rope import fused_ropes
from kvsift.models.patches import Patches
from kvsift.models.running import aside, input_device, running
from kvsift.models.state import ModelState

_runners: "weakref.WeakKeyDictionary[nn.Module, ModelRunner]" = weakref.WeakKeyDictionary()


class Output(NamedTuple):
    logits: Tensor  # [rows, tokens, vocabulary]
    hidden_states: tuple[Tensor, ...] | None = None


class Prepared:
    """What is worked out from a model, and holds until the model changes."""

    def __init__(self, model: nn.Module) -> None:
        self.state = ModelState(model)
        self.attention = attention_setting(model, NAME)
        on_cpu = input_device(model).type == "cpu"
        fused = [*fused_norms(model), *fused_ropes(model)]
        self.prefill = Patches([*tuning.for_prefill(model), *([] if on_cpu else fused)])
        threaded = list(tuning.threaded_linears(model)) if tuning.blas_is_serial() else []
        linears = list(tuning.native_linears(model)) or threaded
        self.decode = Patches([*linears, *fused])
        self.decode_few_rows = Patches([*(linears or tuning.blocked_linears(model)), *fused])
        self.derived: dict[object, Any] = {}
        """Layer specs, compiled layers and CUDA graphs, which every engine on the model shares."""


class ModelRunner:
    """Its methods need the model's lock, which `running` takes."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)
        self.selects_logits = "logits_to_keep" in inspect.signature(type(model).forward).parameters
        self._prepared: Prepared | None = None
        self._applied: list[Patches] = []
        self._cache = PassThrough()

    @staticmethod
    def of(model: nn.Module) -> "ModelRunner":
        return _runners.get(model) or _runners.setdefault(model, ModelRunner(model))

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def device(self) -> torch.device:
        """Looked up each time, since `pipeline` moves a model."""
        return input_device(self.model)

    @property
    def autocast(self) -> torch.dtype | None:
        kind = self.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def refresh(self) -> Prepared:
        """Call this before `forward`."""
        # While patches are applied, the changes are our own.
        if self._prepared is None or (not self._applied and self._prepared.state.changed()):
            self._prepared = None  # Frees its graphs first.
            self._prepared = Prepared(self.model)
        return self._prepared

    def forward(
        self,
        handler: AttentionHandler,
        ids: Tensor,
        positions: Tensor,
        logits: int | Tensor = 1,
        hidden_states: bool = False,
        cache: PassThrough | None = None,
    ) -> Output:
        """ids and positions are [rows, new]. `logits` is how many of the last, or which."""
        assert self._prepared is not None
        arguments: dict[str, Any] = {CACHE_ARGUMENT: self._cache if cache is None else cache}
        if self.selects_logits:
            arguments["logits_to_keep"] = logits
        if hidden_states:
            arguments["output_hidden_states"] = True
        forward = self.model.forward
        while uncompiled := getattr(forward, "_torchdynamo_orig_callable", None):
            forward = uncompiled
        with handled_by(handler), self.applying(self._prepared.attention):
            output = forward(
                input_ids=ids, position_ids=positions, use_cache=True, return_dict=True, **arguments
            )
        return Output(output.logits, output.hidden_states)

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

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two layers of a prefill, let other sequences use the model."""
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
        """Each call cleans up after itself, unless Ctrl-C strikes while it does."""
        for patches in reversed(self._applied):
            patches.revert()
        self._applied = []
