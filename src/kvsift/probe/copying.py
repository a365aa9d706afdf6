"""Measures which heads copy from the prompt (induction heads), with random tokens shown twice."""

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.attention.torch_prefill import attention_weights
from kvsift.cache.layer import DenseKV
from kvsift.cache.transfer import to_device
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running
from kvsift.models.support import Context

_TOKENS = 96
_ORDINARY_IDS = 1000, 20_000  # In most vocabularies these are neither special nor rare.
_SINK_TOKENS = 4


def copying_of(runner: ModelRunner, layer: int) -> Tensor:
    """Returns [heads]: the mean peak attention from the tokens' second copy to their first.

    It is measured on first use, which may be in the middle of a prefill.
    """
    with running(runner.model):
        derived = runner.refresh().derived
        if "copying" not in derived:
            with runner.paused():
                derived["copying"] = _measure(runner)
    return derived["copying"][layer]


class CopyingTest:
    """An attention handler for one forward pass of `ids`. It records each layer's copy scores."""

    def __init__(self, vocab_size: int, context: int | None) -> None:
        self._count = max(_SINK_TOKENS, min(_TOKENS, ((context or 2 * _TOKENS + 1) - 1) // 2))
        bounds = min(_ORDINARY_IDS[0], vocab_size // 4), min(_ORDINARY_IDS[1], vocab_size)
        generator = torch.Generator().manual_seed(0)
        text = torch.randint(*bounds, (self._count,), generator=generator, device="cpu").tolist()
        self.ids: list[int] = [1, *text, *text]
        self.found: dict[int, Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        kv, count = DenseKV.of_new_tokens(key, value, 0, query.dtype), self._count
        weights = attention_weights(query[0].unflatten(0, (key.shape[1], -1)), kv, params)
        to_first_copy = weights[:, :, count + 2 :, _SINK_TOKENS : count + 1]
        scores = to_first_copy.amax(dim=(1, 2)).mean(dim=1).nan_to_num()
        # Layers that share one KV cache have the same index, so keep the maximum.
        self.found[layer] = scores.maximum(self.found.get(layer, scores).to(scores.device))
        values = kv.with_values.values
        return (weights.to(query.dtype) @ values[:, None]).flatten(0, 1).transpose(0, 1)[None]


def _measure(runner: ModelRunner) -> dict[int, Tensor]:
    context, text_config = Context.of(runner.model.config), runner.model.config.get_text_config()
    test = CopyingTest(text_config.vocab_size, context.rope_switch or context.length)
    ids = to_device([test.ids], runner.device)
    runner.forward(test, ids, torch.arange(ids.shape[1], device=ids.device)[None], queries=0)
    return test.found
