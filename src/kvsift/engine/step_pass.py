"""One new token of each row on its way through the layers."""

from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_decode import attend_step
from kvsift.cache.block_pool import Pages
from kvsift.cache.manager import Runway


class StepPass:
    """Hands each layer its storage in turn."""

    def __init__(self, runway: Runway) -> None:
        self.runway = runway
        self._layers = iter(runway.layers)
        self._now = runway.now

    def next_layer(self) -> tuple[Tensor, Pages]:
        pages = next(self._layers)
        self._now = self._now.to(pages.keys.device)
        return self._now, pages

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        return attend_step(query, key, value, *self.next_layer(), rule)
