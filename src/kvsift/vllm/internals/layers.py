"""A loaded model's attention layers, as kvsift's scorers need them described."""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from kvsift.attention.params import AttentionParams
from kvsift.cache.rope import Rope
from kvsift.cache.spec import LayerSpec
from kvsift.models.attention_hook import AttentionHandler
from kvsift.models.patches import Patches
from kvsift.probe.copying import CopyingTest
from kvsift.probe.rope_search import FAR, rope_of, ropes_with
from kvsift.vllm.internals.refusals import refusal, require_plain_attention
from kvsift.vllm.tracked import PagedLayer


def attention_layers(config: Any) -> list[Any]:
    layers = list(get_layers_from_vllm_config(config, AttentionLayerBase).values())
    for layer in layers:
        require_plain_attention(layer)
    if len({(own.num_heads, own.num_kv_heads, own.head_size) for own in layers}) != 1:
        raise refusal("layers of different sizes")
    return layers


def described(runner: Any, layers: list[Any]) -> list[PagedLayer]:
    """Every rank must call this together, since it runs the model."""
    config = runner.model_config
    test, ropes = CopyingTest(config.get_vocab_size(), config.max_model_len), _ropes(runner, layers)
    _run(runner, layers, test, test.ids, list(range(len(test.ids))))

    def paged(index: int, layer: Any) -> PagedLayer:
        spec = LayerSpec(
            device=runner.device,
            heads=layer.num_kv_heads,
            key_dim=layer.head_size,
            value_dim=layer.head_size_v,
            bytes_per_token=layer.kv_cache[0, :, 0].nbytes,
            window=None,
            rope=ropes[index],
            copying=lambda: test.found[index],
            gate=_no_gate,
        )
        own = PagedLayer(spec, _params(layer), lambda: layer.kv_cache)
        _require_known_layout(layer, own, runner.cache_config.block_size)
        return own

    return [paged(*each) for each in enumerate(layers)]


def _params(layer: Any) -> AttentionParams:
    softcap, sinks = (getattr(layer.impl, name, None) for name in ("logits_soft_cap", "sinks"))
    return AttentionParams(layer.impl.scale, None, softcap or None, sinks)


def _ropes(runner: Any, layers: list[Any]) -> list[Rope | None]:
    frequencies = [own for name, own in runner.model.named_buffers() if name.endswith("inv_freq")]
    for module in runner.model.modules():
        if hasattr(module, "_compute_inv_freq") and hasattr(module, "cos_sin_cache"):
            # Made again, since the table that the model holds is rounded to its dtype.
            cos, sin = module._compute_cos_sin_cache()[1].chunk(2)
            frequencies.append(sin.atan2(cos))
    candidates, found = ropes_with(frequencies) or [Rope((), False)], list[Rope | None]()
    distance = min(FAR, runner.model_config.max_model_len - 1)

    def note(layer: int, query: Tensor, key: Tensor, value: Tensor, params: Any) -> Tensor:
        found.append(rope_of(key[0].transpose(0, 1).float(), candidates, distance))
        return query.new_zeros(1, 2, query.shape[1], value.shape[-1])

    _run(runner, layers, note, [runner.model_config.get_vocab_size() // 4] * 2, [0, distance])
    return found


def _run(
    runner: Any, layers: list[Any], handler: AttentionHandler, ids: list[int], at: list[int]
) -> None:
    """One uncompiled forward pass, with `handler` for attention and nothing cached."""

    def attend(index: int, layer: Any, *tensors: Tensor, output: Tensor, **_: Any) -> Tensor:
        query, key, value = (own.transpose(0, 1)[None] for own in tensors[:3])
        return output.copy_(handler(index, query, key, value, _params(layer))[0])

    tokens, positions = (torch.tensor(own, device=runner.device) for own in (ids, at))
    with (
        Patches((own.impl, "forward", partial(attend, n)) for n, own in enumerate(layers)),
        set_forward_context(None, runner.vllm_config, num_tokens=len(ids), skip_compiled=True),
    ):
        runner.model(input_ids=tokens, positions=positions)


def _require_known_layout(layer: Any, paged: PagedLayer, block: int) -> None:
    """The backend writes to block 0, which no request holds, and kvsift must read the same back."""
    spec, cache = paged.spec, layer.kv_cache
    unknown = refusal(f"the cache layout of the {layer.attn_backend.get_name()} backend")
    shape = spec.heads, block, spec.key_dim + spec.value_dim
    if cache.shape[1:] != shape or not hasattr(layer.impl, "do_kv_cache_update"):
        raise unknown
    numbers = torch.arange(cache[0].numel(), device=cache.device) % 251
    written = numbers.view(block, spec.heads, -1).to(cache.dtype)
    keys, values = (own.contiguous() for own in written.split(spec.key_dim, dim=-1))
    before, slots = cache[0].clone(), torch.arange(block, device=cache.device)
    layer.impl.do_kv_cache_update(layer, keys, values, cache, slots)
    is_known = cache[0].transpose(0, 1).equal(written)
    cache[0] = before
    if not is_known:
        raise unknown


def _no_gate(_: torch.device) -> NoReturn:
    raise refusal("a gate")
