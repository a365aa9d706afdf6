"""Finds the attention layers of a model in vLLM, and describes them for kvsift's scorers."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from kvsift.attention.params import AttentionParams
from kvsift.cache.rope import PROBE_DISTANCE, Rope, candidate_ropes, infer_rope
from kvsift.cache.spec import LayerSpec
from kvsift.models.attention_hook import AttentionHandler
from kvsift.models.running import Patches
from kvsift.probe.copying import CopyingTest
from kvsift.vllm.internals.refusals import refusal, require_plain_attention


def attention_layers(config: Any) -> list[Any]:
    layers = list(get_layers_from_vllm_config(config, AttentionLayerBase).values())
    for layer in layers:
        require_plain_attention(layer)
    if len({(layer.num_heads, layer.num_kv_heads, layer.head_size) for layer in layers}) != 1:
        raise refusal("layers of different sizes")
    return layers


def layer_specs(runner: Any, layers: list[Any]) -> list[LayerSpec]:
    """Describes each layer by running the model, so every rank must call this together."""
    config = runner.model_config
    test, ropes = CopyingTest(config.get_vocab_size(), config.max_model_len), _ropes(runner, layers)
    if None in ropes:
        raise refusal("positions that are not a rotation by fixed frequencies")
    _run(runner, layers, test, test.ids, list(range(len(test.ids))))
    for layer in layers:
        _require_known_layout(layer, runner.cache_config.block_size)
    return [
        LayerSpec(
            device=runner.device,
            heads=layer.num_kv_heads,
            key_dim=layer.head_size,
            value_dim=layer.head_size_v,
            bytes_per_token=layer.kv_cache[0, :, 0].nbytes,
            window=None,
            rope=ropes[index],
            copying=partial(test.found.__getitem__, index),
            gate=_no_gate,
        )
        for index, layer in enumerate(layers)
    ]


def attention_params(layer: Any) -> AttentionParams:
    softcap, sinks = (getattr(layer.impl, name, None) for name in ("logits_soft_cap", "sinks"))
    return AttentionParams(layer.impl.scale, None, softcap or None, sinks)


def _ropes(runner: Any, layers: list[Any]) -> list[Rope | None]:
    buffers = runner.model.named_buffers()
    frequencies = [buffer for name, buffer in buffers if name.endswith("inv_freq")]
    for module in runner.model.modules():
        if hasattr(module, "_compute_inv_freq") and hasattr(module, "cos_sin_cache"):
            # The table is computed again, since the model's copy is rounded to its dtype.
            cos, sin = module._compute_cos_sin_cache()[1].chunk(2)
            frequencies.append(sin.atan2(cos))
    candidates, ropes = candidate_ropes(frequencies) or [Rope((), False)], list[Rope | None]()
    distance = min(PROBE_DISTANCE, runner.model_config.max_model_len - 1)

    def find_rope(layer: int, query: Tensor, key: Tensor, value: Tensor, params: Any) -> Tensor:
        ropes.append(infer_rope(key[0].transpose(0, 1).float(), candidates, distance))
        return query.new_zeros(1, 2, query.shape[1], value.shape[-1])

    _run(runner, layers, find_rope, [runner.model_config.get_vocab_size() // 4] * 2, [0, distance])
    return ropes


def _run(
    runner: Any, layers: list[Any], handler: AttentionHandler, ids: list[int], positions: list[int]
) -> None:
    """Runs one uncompiled forward pass, with `handler` for attention and no KV cache."""

    def attend(index: int, layer: Any, *tensors: Tensor, output: Tensor, **_: Any) -> Tensor:
        query, key, value = (tensor.transpose(0, 1)[None] for tensor in tensors[:3])
        return output.copy_(handler(index, query, key, value, attention_params(layer))[0])

    inputs = torch.tensor([ids, positions], device=runner.device)
    with (
        Patches((layer.impl, "forward", partial(attend, n)) for n, layer in enumerate(layers)),
        set_forward_context(None, runner.vllm_config, num_tokens=len(ids), skip_compiled=True),
    ):
        runner.model(input_ids=inputs[0], positions=inputs[1])


def _require_known_layout(layer: Any, block_size: int) -> None:
    """Has the backend write to block 0, which no request holds, and checks where the data lands."""
    cache, heads = layer.kv_cache, layer.num_kv_heads
    unknown = refusal(f"the cache layout of the {layer.attn_backend.get_name()} backend")
    shape = heads, block_size, layer.head_size + layer.head_size_v
    if cache.shape[1:] != shape or not hasattr(layer.impl, "do_kv_cache_update"):
        raise unknown
    numbers = torch.arange(cache[0].numel(), device=cache.device) % 251
    written = numbers.view(block_size, heads, -1).to(cache.dtype)
    keys, values = (part.contiguous() for part in written.split(layer.head_size, dim=-1))
    before, slots = cache[0].clone(), torch.arange(block_size, device=cache.device)
    layer.impl.do_kv_cache_update(layer, keys, values, cache, slots)
    is_known = cache[0].transpose(0, 1).equal(written)
    cache[0] = before
    if not is_known:
        raise unknown


def _no_gate(_: torch.device) -> NoReturn:
    raise refusal("a gate")
