"""Wraps each call on a model: its lock, temporary patches, and a clear out-of-memory error."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import PreTrainedModel

from kvsift.cache.block_pool import OutOfMemoryError
from kvsift.errors import KvsiftError, first_line

Patch = tuple[object, str, object]
"""A patch is an object, the name of its attribute, and the replacement."""

_ABSENT = object()
_CPU_IS_FULL = "can't allocate memory"


class Patches:
    """Applies and reverts patches. It writes straight to `__dict__`, so hundreds cost little."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._patches = [(vars(target), name, replacement) for target, name, replacement in patches]
        self._originals: list[object] = [_ABSENT] * len(self._patches)

    def apply(self) -> None:
        for index, (attributes, name, replacement) in enumerate(self._patches):
            if (original := attributes.get(name, _ABSENT)) is not replacement:
                self._originals[index], attributes[name] = original, replacement
            elif isinstance(replacement, str):  # Strings are interned, so this may be the original.
                self._originals[index] = original

    def revert(self) -> None:
        """Restores the originals. It is safe to repeat, and after an interrupted `apply`."""
        for (attributes, name, replacement), original in zip(
            self._patches, self._originals, strict=True
        ):
            if attributes.get(name) is not replacement:
                continue
            if original is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = original

    def __enter__(self) -> None:
        try:
            self.apply()
        except BaseException:
            self.revert()
            raise

    def __exit__(self, *_: Any) -> None:
        self.revert()


def unwrap(model: Any) -> Any:
    """Returns the transformers model inside a PEFT or torch.compile wrapper."""
    model = getattr(model, "_orig_mod", model)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise KvsiftError(
                f"{model.active_peft_config.peft_type.value} adapters add virtual tokens, which "
                "kvsift does not support. LoRA and other weight adapters work."
            )
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        raise KvsiftError(
            f"kvsift needs a transformers model that can generate, not a {type(model).__name__}. "
            "Load it with AutoModelForCausalLM."
        )
    return model


_locks: WeakKeyDictionary[nn.Module, threading.RLock] = WeakKeyDictionary()

aside = ContextVar("kvsift aside", default=False)
"""True during decode steps that run between two layers of a prefill, on the same thread."""


def caller() -> tuple[int, bool]:
    return threading.get_ident(), aside.get()


def lock_of(model: nn.Module) -> threading.RLock:
    """Returns the model's lock. Calls take turns, since they share its attention setting."""
    return _locks.setdefault(model, threading.RLock())


def input_device(model: Any) -> torch.device:
    """Returns the device that the model takes its token ids on."""
    device: torch.device = model.get_input_embeddings().weight.device
    # An offloaded model's own hooks move its inputs.
    return torch.device("cpu") if device.type == "meta" else device


@contextmanager
def running(model: nn.Module) -> Iterator[None]:
    # Inference mode is off, because tensors made in it cannot be written to outside it.
    with lock_of(model), torch.inference_mode(False), torch.no_grad():
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            is_full = isinstance(error, torch.OutOfMemoryError | MemoryError)
            if isinstance(error, OutOfMemoryError) or not (is_full or _CPU_IS_FULL in str(error)):
                raise
            raise OutOfMemoryError(
                "Out of memory; the model and the cache are as they were. Use a shorter prompt, "
                f"a smaller budget or quantised weights. ({first_line(error)})"
            ) from error
