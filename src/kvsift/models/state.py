"""Detects changes to a model that a captured step or a compiled layer would not see."""

import weakref
from collections.abc import Callable, Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

# kvsift's hooks act only in prefill, and transformers' hooks only record requested outputs.
_HARMLESS_HOOKS = ("kvsift.", "transformers.")
_MEMBERS = ("_modules", "_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# `generate` sets a multimodal model's `rope_deltas` in each call, but kvsift passes positions.
_UNWATCHED = (vars(nn.Module()).keys() - {"training"}) | {"rope_deltas", "_is_hf_initialized"}
_UNREAD_BY_LINEAR = {"training", "in_features", "out_features"}
_SCALARS = (int, float, str, type(None))


class ModelState:
    """A snapshot of a model's modules, tensor layouts, attributes and configs.

    Every decode step compares it with the model, so each comparison is one loop that runs in C.
    """

    def __init__(self, model: nn.Module) -> None:
        # The model and its `__dict__` are not held, so that the model can be freed.
        self._model = weakref.ref(model)
        _, *submodules = model.modules()
        root, modules = vars(model), list(map(vars, submodules))
        self._classes = list(set(map(type, model.modules())))
        members = (module[kind] for module in (root, *modules) for kind in _MEMBERS)
        self._members = [member.values() for member in members if member]
        tensors = chain(model.parameters(), model.buffers())
        self._tensors = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        self._hooks = [module[kind] for module in modules for kind in _HOOKS]
        self._hooks += [vars(torch_module)[f"_global{kind}"] for kind in _HOOKS]

        # An attribute is watched as its owner's `__dict__` and its name.
        watched = [(vars(m), name) for m in submodules for name in _watched_names(m)]
        values = chain(root.values(), (owner[name] for owner, name in watched))
        configs = {id(v): vars(v) for v in values if isinstance(v, PreTrainedConfig)}.values()
        # A config's private settings only choose implementations, and `generate` switches some.
        watched += [(config, name) for config in configs for name in config if name[0] != "_"]
        self._namespaces = [*modules, *configs]
        self._owners, self._names = zip(*watched, strict=True)
        # PEFT, for one, changes its adapters' scales and switches inside lists and dicts.
        containers = (d[name] for d, name in watched if isinstance(d[name], list | dict | set))
        self._contents = [c.values() if isinstance(c, dict) else c for c in containers]

        # The objects themselves are held, so that no new object can take the id of one.
        self._last_members, self._last_attributes = self._current_members(), self._attributes()
        self._last_layout = self._layout()

    def changed(self) -> bool:
        return not (
            _identical(self._current_members(), self._last_members)
            and _identical(self._attributes(), self._last_attributes)
            and self._layout() == self._last_layout
        )

    def accept_stored_tensors(self) -> None:
        """Ignores tensors that a forward pass has just stored on modules, such as an aux loss.

        They are outputs. If they counted as changes, every step would be captured again.
        """
        attributes = self._attributes()
        if not _identical(attributes, self._last_attributes) and _identical(
            _without_tensors(attributes), _without_tensors(self._last_attributes)
        ):
            self._last_attributes = attributes

    def has_user_hooks(self) -> bool:
        hooks = chain.from_iterable(map(dict.values, filter(None, self._hooks)))
        return any(not _origin(hook).startswith(_HARMLESS_HOOKS) for hook in hooks)

    def _current_members(self) -> list[object]:
        forwards = (vars(kind).get("forward") for kind in self._classes)
        return [*chain.from_iterable(self._members), *forwards]

    def _attributes(self) -> list[object]:
        # `sift` and PEFT replace methods of the model itself, so only its scalars are compared.
        root = (value for value in vars(self._model()).values() if isinstance(value, _SCALARS))
        named = map(dict.get, self._owners, self._names)
        return [*root, *named, *chain.from_iterable(self._contents)]

    def _layout(self) -> list[list[Any]]:
        """Returns each namespace's size, which shows a new attribute, and each tensor's layout."""
        readers: tuple[Callable[..., Any], ...] = Tensor.data_ptr, Tensor.numel, Tensor.stride
        layouts = (list(map(read, self._tensors)) for read in readers)
        return [list(map(len, self._namespaces)), *layouts]


def _watched_names(module: nn.Module) -> set[str]:
    names = vars(module).keys() - _UNWATCHED
    # Most modules are plain linear layers, so skipping those makes a comparison cheaper.
    return set() if type(module) is nn.Linear and names == _UNREAD_BY_LINEAR else names


def _identical(first: list[object], second: list[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def _without_tensors(values: Iterable[object]) -> list[object]:
    return [value for value in values if not isinstance(value, Tensor)]


def _origin(hook: Callable[..., Any]) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""
