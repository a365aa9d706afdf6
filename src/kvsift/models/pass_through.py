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
    """A cache that stores no keys. With no `config` it holds no recurrent state either."""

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
        """Returns views of one row's state, which the next forward pass overwrites."""
        return {name: tensor[row : row + 1] for name, tensor in self._tensors()}

    def load(self, states: Sequence[RecurrentState]) -> None:
        """Sets the recurrent state to a copy of `states`, which has one entry for each row."""
        for name in states[0] if states else ():
            layer, kind, index = name.split(".")
            batch = torch.cat([state[name] for state in states])
            getattr(self, f"update_{kind}_state")(batch, int(layer), state_idx=int(index))

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for layer_index, layer in enumerate(self.layers):
            for kind in STATE_KINDS:
                for index, tensor in getattr(layer, f"{kind}_states", {}).items():
                    if tensor is not None:
                        yield f"{layer_index}.{kind}.{index}", tensor


class LatentPassThrough(PassThrough):
    """Also remembers the latents that the latest layer would have cached."""

    latest: tuple[Tensor, Tensor]

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.latest = key_states, value_states
        return self.latest


def state_on_devices(state: RecurrentState, model: Any) -> RecurrentState:
    """Returns the state with each tensor moved to the device of its layer."""

    def device(name: str) -> torch.device:
        weight = next(text_layers(model)[int(name.partition(".")[0])].parameters())
        return input_device(model) if weight.is_meta else weight.device

    return {name: tensor.to(device(name)) for name, tensor in state.items()}
