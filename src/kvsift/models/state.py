"""Noticing when a model changes under a compiled layer or a CUDA graph, which would not see it."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

# Ours watch only prefill, and transformers' record only the outputs that a call asks for.
_HARMLESS_HOOKS = ("kvsift.", "transformers.")
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


class ModelState:
    """A model's modules, weights' addresses and switches. Cheap enough to compare at each step."""

    def __init__(self, model: nn.Module) -> None:
        # The model itself is not held, so that it can be freed, and its own `forward` is not
        # compared, since `sift` replaces that.
        root, *self._modules = map(vars, model.modules())
        kinds = ("_modules", "_parameters", "_buffers")
        self._members = [own[kind] for own in (root, *self._modules) for kind in kinds if own[kind]]
        tensors = chain(model.parameters(), model.buffers())
        self._held = list(tensors)  # So that no new tensor can take the id of one of these.
        self._tensors = [own for own in self._held if type(own) in (Tensor, nn.Parameter)]
        self._adapters = [own for own in self._modules if "_disable_adapters" in own]
        everywhere = vars(torch_module)
        self._hooks = [
            *(
                own[kind]
                for own in self._modules
                for kind in ("_forward_hooks", "_forward_pre_hooks")
            ),
            *(everywhere[kind] for kind in ("_global_forward_hooks", "_global_forward_pre_hooks")),
        ]
        self._signature = self._current()

    def changed(self) -> bool:
        return self._current() != self._signature

    def has_user_hooks(self) -> bool:
        hooks = chain.from_iterable(own.values() for own in filter(None, self._hooks))
        return any(not _origin(hook).startswith(_HARMLESS_HOOKS) for hook in hooks)

    def _current(self) -> tuple[list[Any], ...]:
        return (
            list(map(id, chain.from_iterable(map(dict.values, self._members)))),
            list(map(Tensor.data_ptr, self._tensors)),
            [own.get("forward", own["training"]) for own in self._modules],
            [repr(own.get(name)) for own in self._adapters for name in _ADAPTER_SWITCHES],
        )


def _origin(hook: Callable[..., Any]) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
