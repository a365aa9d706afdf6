"""Which heads copy from the text, found by showing the model some random tokens twice."""

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.dense import DenseKV
from kvsift.cache.transfer import to_device
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running
from kvsift.models.support import Context

_TOKENS = 96
_PLAIN_IDS = 1000, 20_000  # In most vocabularies, neither markers nor rare.
_OPENING_TOKENS = 4  # Most heads park their attention there.


def copying_of(runner: ModelRunner, layer: int) -> Tensor:
    """[heads]: the most attention that a token of the first copy gets from the second, on average.

    It is measured on first use, which may be in the middle of a prefill.
    """
    with running(runner.model):
        derived = runner.refresh().derived
        if "copying" not in derived:
            with runner.paused():
                derived["copying"] = _measure(runner)
    return derived["copying"][layer]


class CopyingTest:
    """An attention handler for one forward pass of `ids`."""

    def __init__(self, vocabulary: int, context: int | None) -> None:
        self._count = max(_OPENING_TOKENS, min(_TOKENS, ((context or 2 * _TOKENS + 1) - 1) // 2))
        bounds = min(_PLAIN_IDS[0], vocabulary // 4), min(_PLAIN_IDS[1], vocabulary)
        generator = torch.Generator().manual_seed(0)
        text = torch.randint(*bounds, (self._count,), generator=generator, device="cpu").tolist()
        self.ids: list[int] = [1, *text, *text]
        self.found: dict[int, Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        positions = torch.arange(len(self.ids), dtype=torch.int32, device=key.device)
        kv, count = DenseKV.of_new_tokens(key, value, positions, query.dtype), self._count
        weights = attention_weights(query[0].unflatten(0, (key.shape[1], -1)), kv, params)
        looks_back = weights[:, :, count + 2 :, _OPENING_TOKENS : count + 1]
        own = looks_back.amax(dim=(1, 2)).mean(dim=1).nan_to_num()
        # Layers may share keys.
        self.found[layer] = own.maximum(self.found.get(layer, own).to(own.device))
        values = kv.with_values.values
        return (weights.to(query.dtype) @ values[:, None]).flatten(0, 1).transpose(0, 1)[None]


def _measure(runner: ModelRunner) -> dict[int, Tensor]:
    context, text = Context.of(runner.model.config), runner.model.config.get_text_config()
    test = CopyingTest(text.vocab_size, context.rope_switch or context.length)
    ids = to_device([test.ids], runner.device)
    runner.forward(test, ids, torch.arange(ids.shape[1], device=ids.device)[None], queries=0)
    return test.found
