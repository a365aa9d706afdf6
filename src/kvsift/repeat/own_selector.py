"""Runs a selector that the user wrote: a function from `Tokens` to a score for each."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from kvsift.errors import KvsiftError, require_choice, require_count
from kvsift.gate.recipe import require_layer
from kvsift.io import own_code
from kvsift.models.capture import CaptureSpec

_SPELLING = re.compile(r"(?P<name>[^()]*?)\s*(?:\((?P<options>.*)\))?", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Tokens:
    """A run of a prompt's tokens for a selector to score. Every tensor is on the CPU."""

    ids: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]: each token's position in the prompt."""
    _tokenizer: Any = field(repr=False)
    _needed: Mapping[str, Any] = field(repr=False)

    @cached_property
    def texts(self) -> list[str]:
        """Each token, decoded alone."""
        return [self._tokenizer.decode([token]) for token in self.ids.tolist()]

    @property
    def losses(self) -> Tensor:
        """[tokens], float32: -log p of each token. The prompt's first token has 0."""
        return self._declared("losses", 'needs = ("losses",)')

    @property
    def attention(self) -> Tensor:
        """[tokens], float32: the attention that each token receives, summed over the layers."""
        return self._declared("attention", 'needs = ("attention",)')

    @property
    def states(self) -> dict[int, Tensor]:
        """[tokens, width] float32 hidden states for each of `layers`, which count from 1."""
        return self._declared("states", "layers, as in layers = (12,)")

    def _declared(self, name: str, declaration: str) -> Any:
        if name not in self._needed:
            raise KvsiftError(f"A selector that reads tokens.{name} must set {declaration}.")
        return self._needed[name]


class OwnSelector:
    def __init__(self, selector: Any, layers: int) -> None:
        """Takes a function or the text that names one, for a model of so many `layers`."""
        if isinstance(selector, str):
            if (match := _SPELLING.fullmatch(selector.strip())) is None:
                raise KvsiftError(f"Cannot read the selector {selector!r}.")
            source = own_code.imported("selector", match["name"])
            selector = own_code.with_options(match["name"], source, match["options"], arguments=1)
        own_code.require_function("selector", selector, "tokens")
        self._function = selector
        needs, wanted = (own_code.declared(selector, name) for name in ("needs", "layers"))
        for need in needs:
            require_choice("selector's need", need, ("losses", "attention"))
        for layer in wanted:
            require_count("A selector's layer", layer, 1)
            require_layer(layer, layers)
        spec = CaptureSpec(
            layers=tuple(sorted(set(wanted))),
            losses="losses" in needs,
            attention="attention" in needs,
        )
        self.capture = spec if needs or wanted else None
        self.label = _label(selector)

    def scores(self, ids: list[int], first: int, tokenizer: Any, needed: dict[str, Any]) -> Tensor:
        """Returns [tokens] float32 scores of `ids[first:]`, whose activations are in `needed`."""
        tokens = Tokens(
            ids=torch.tensor(ids[first:]),
            positions=torch.arange(first, len(ids)),
            _tokenizer=tokenizer,
            _needed=needed,
        )
        returned, name = self._function(tokens), own_code.name_of(self._function)
        expected = f"The selector {name} must return {len(ids) - first} numbers, one for each token"
        try:
            scores = torch.as_tensor(returned, dtype=torch.float32).detach().cpu()
        except (RuntimeError, TypeError, ValueError):
            raise KvsiftError(f"{expected}, not {type(returned).__name__}.") from None
        if scores.shape != tokens.ids.shape:
            raise KvsiftError(f"{expected}, not a shape of {list(scores.shape)}.")
        if scores.isnan().any():
            raise KvsiftError(f"{expected}, and none of them NaN.")
        return scores


def _label(selector: Any) -> str:
    """Returns a selector's name and options, by which a saved document knows its scores."""
    function = own_code.unbound(selector)
    enclosed = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    options = {**enclosed, **getattr(function, "__dict__", {}), **getattr(selector, "keywords", {})}
    plain = sorted((name, value) for name, value in options.items() if _is_plain(value))
    return f"{function.__module__}:{own_code.name_of(selector)}{plain}"


def _is_plain(value: object) -> bool:
    """Returns whether the value has the same text in every process. An address does not."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
