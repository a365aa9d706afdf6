"""Stock transformers with no cache at all, and the evicted tokens masked."""

from contextlib import contextmanager
from unittest import mock

import torch
from transformers import AttentionInterface
from transformers.models.llama.modeling_llama import rotate_half

from kvsift.eviction.evictor import Evictor
from kvsift.integrations.transformers.cache import Cache, CacheState, state_of


def cache_of(document):
    own = document._prefilled
    return Cache(CacheState(own.pipeline.engine, [own.sequence.fork()]))


def first_sequence(cache):
    return state_of(cache).sequences[0]


def attention_modules(model):
    return [m for m in model.get_decoder().modules() if type(m).__name__.endswith("Attention")]


def cached_layers(model):
    """For each attention module, the layer of the cache that it reads."""
    layers, last_of_kind = [], {}
    for module in attention_modules(model):
        kind = getattr(module, "layer_type", None)
        if not getattr(module, "is_kv_shared_layer", False):
            last_of_kind[kind] = len(set(layers))
        layers.append(last_of_kind[kind])
    return layers


def snapshot(model, cache, seen, row=0):
    """A cut: how many tokens had been seen, and which of them each layer's heads kept."""
    layers = sorted(set(cached_layers(model)))
    kept = [cache.kept_positions(layer, row).tolist() for layer in layers]
    return seen, [[{at for at in head if 0 <= at < seen} for head in layer] for layer in kept]


@contextmanager
def every_cut():
    """Gives a list that grows by a snapshot at each cut, also within a prompt or an answer."""
    cuts, finish = [], Evictor.finish

    def noting(self, read):
        rows = finish(self, read)
        for row in rows:
            kept = [layer.dense().positions.tolist() for layer in row.layers]
            cuts.append((len(row.ids), [[set(h) - {-1} for h in layer] for layer in kept]))
        return rows

    with mock.patch.object(Evictor, "finish", noting):
        yield cuts


def renumbered_logits(model, ids, cuts):
    """For a Llama. Each query sees what was then held, rotated as if nothing lay between."""
    everywhere = torch.arange(ids.shape[1])[None]
    cos, sin = (part[0] for part in model.model.rotary_emb(torch.zeros(1), everywhere))

    def turned(vectors, at):
        return (vectors * cos[at] + rotate_half(vectors) * sin[at]) / cos[0]

    def attention(module, query, key, value, mask, scaling, **_):
        output, group = torch.zeros_like(query), query.shape[1] // key.shape[1]
        for now in range(ids.shape[1]):
            seen, kept = max(
                (c for c in cuts if c[0] <= now), key=lambda c: c[0], default=(0, None)
            )
            for head in range(key.shape[1]):
                held = sorted(kept[module.layer_idx][head] if kept else [])
                held += range(seen, now + 1)
                own = slice(head * group, (head + 1) * group)
                keys = turned(key[0, head, held], slice(len(held)))
                logits = turned(query[0, own, now], len(held) - 1) @ keys.T * scaling
                output[0, own, now] = logits.softmax(dim=-1) @ value[0, head, held]
        return output.transpose(1, 2), None

    AttentionInterface.register("renumbered", attention)
    with mock.patch.object(model.config, "_attn_implementation_internal", "renumbered"):
        return model(ids, position_ids=0 * everywhere, use_cache=False).logits


def masked_run(model, ids, cuts, **options):
    """Run [1, n] ids. Past each cut, what it evicted is hidden, on top of the model's own mask."""
    n, query_heads = ids.shape[1], model.config.get_text_config().num_attention_heads

    def hide(layer):
        hidden = torch.zeros(1, query_heads, n, n, dtype=torch.bool)
        for seen, kept in cuts:
            for head in range(query_heads):
                stays = kept[layer][head * len(kept[layer]) // query_heads]
                hidden[0, head, seen:, [at for at in range(seen) if at not in stays]] = True

        def hook(module, args, kwargs):
            own = kwargs["attention_mask"]
            kwargs["attention_mask"] = torch.where(
                hidden.to(own.device), torch.finfo(own.dtype).min, own
            )
            return args, kwargs

        return hook

    hooks = [
        module.register_forward_pre_hook(hide(layer), with_kwargs=True)
        for layer, module in zip(cached_layers(model), attention_modules(model), strict=True)
    ]
    try:
        with torch.no_grad():
            return model(ids, **options)
    finally:
        for hook in hooks:
            hook.remove()


def masked_logits(model, ids, cuts):
    return masked_run(model, ids, cuts, use_cache=False).logits
