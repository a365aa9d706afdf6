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


def _measure(runner: ModelRunner) -> list[Tensor]:
    config, found = runner.model.config, dict[int, Tensor]()
    context, vocabulary = Context.of(config), config.get_text_config().vocab_size
    reach = context.rope_switch or context.length or 2 * _TOKENS + 1
    count = max(_OPENING_TOKENS, min(_TOKENS, (reach - 1) // 2))
    bounds = min(_PLAIN_IDS[0], vocabulary // 4), min(_PLAIN_IDS[1], vocabulary)
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(*bounds, (count,), generator=generator, device="cpu").tolist()
    ids = to_device([[1, *text, *text]], runner.device)
    positions = torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        kv = DenseKV.of_new_tokens(key, value, positions.to(key.device), query.dtype)
        weights = attention_weights(query[0].unflatten(0, (key.shape[1], -1)), kv, params)
        looks_back = weights[:, :, count + 2 :, _OPENING_TOKENS : count + 1]
        own = looks_back.amax(dim=(1, 2)).mean(dim=1).nan_to_num()
        found[layer] = own.maximum(found.get(layer, own).to(own.device))  # Layers may share keys.
        values = kv.with_values.values
        return (weights.to(query.dtype) @ values[:, None]).flatten(0, 1).transpose(0, 1)[None]

    runner.forward(attend, ids, positions.long()[None], queries=0)
    return list(found.values())
