"""The cache that a model is given. It stores no keys, but carries recurrent layers' state."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from kvsift.cache.snapshot import RecurrentState
from kvsift.models.capture import text_layers
from kvsift.models.running import input_device

STATE_KINDS = ("conv", "recurrent")


class PassThrough(transformers.Cache):
    """With no `config` it has no layers, so a model that keeps other state fails the probe."""

    def __init__(self, config: Any = None, length: int = 0) -> None:
        """`length` counts the tokens before this forward pass."""
        layers = [] if config is None else transformers.DynamicCache(config=config).layers
        super().__init__(layers=layers)
        self._length = length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def state_of(self, row: int) -> RecurrentState:
        """Views, which the next forward pass with this cache writes over."""
        return {name: own[row : row + 1] for name, own in self._tensors()}

    def load(self, states: Sequence[RecurrentState]) -> None:
        """Begin from a copy of these, a row each."""
        for name in states[0] if states else ():
            layer, kind, index = name.split(".")
            batch = torch.cat([own[name] for own in states])
            getattr(self, f"update_{kind}_state")(batch, int(layer), state_idx=int(index))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for at, layer in enumerate(self.layers):
            for kind in STATE_KINDS:
                for index, own in getattr(layer, f"{kind}_states", {}).items():
                    if own is not None:
                        yield f"{at}.{kind}.{index}", own


class LatentPassThrough(PassThrough):
    """Notes what each layer would have cached."""

    latest: tuple[Tensor, Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.latest = key_states, value_states
        return self.latest


def placed(state: RecurrentState, model: Any) -> RecurrentState:
    """With each tensor on the device of its layer."""

    def device(name: str) -> torch.device:
        own = next(text_layers(model)[int(name.partition(".")[0])].parameters()).device
        return input_device(model) if own.type == "meta" else own

    return {name: own.to(device(name)) for name, own in state.items()}
