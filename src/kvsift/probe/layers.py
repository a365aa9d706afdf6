"""Finds each layer's spec with trial runs, and refuses a model that kvsift cannot run exactly."""

from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from kvsift.cache.rope import PROBE_DISTANCE, Rope, candidate_ropes, differs, infer_rope
from kvsift.cache.snapshot import state_bytes
from kvsift.cache.spec import LayerSpec
from kvsift.models.capture import in_this_thread
from kvsift.models.pass_through import STATE_KINDS
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running
from kvsift.models.support import Context, unsupported
from kvsift.models.wiring import Expansion, Wiring, latent_of
from kvsift.probe.copying import copying_of
from kvsift.probe.eviction_gate import layer_gate
from kvsift.probe.trial_run import Call, TrialRun

_LONG_CONTEXT = 2**20
_LARGE_BIAS = 3  # A bias is large if its norm is this many times that of the rest of the key.


def layer_specs(runner: ModelRunner) -> list[LayerSpec]:
    """Returns each caching layer's spec and sets `runner.wiring`, probing once for each dtype."""
    cache_key = "specs", runner.autocast
    with running(runner.model):
        derived = runner.refresh().derived
        if cache_key not in derived:
            wiring, runner.wiring = runner.wiring, Wiring()
            try:
                derived[cache_key], wiring = _probe(runner)
            finally:
                runner.wiring = wiring
    return derived[cache_key]


def _probe(runner: ModelRunner) -> tuple[list[LayerSpec], Wiring]:
    config, ropes = runner.model.config, _possible_ropes(runner.model)
    context = Context.of(config).length or PROBE_DISTANCE
    distance = min(PROBE_DISTANCE, context - 1) if ropes else 1
    # Two rows hold the same token, so their keys differ only by position.
    positions = [[0], [distance]]
    trial = TrialRun(runner)
    calls = trial.run(positions)
    owners, cached = _owners(config, calls), [call for call in calls if call.cached]
    readers, expansions = Counter(owners), _expansions(runner, cached)
    in_long_context = zip(calls, TrialRun(runner, _LONG_CONTEXT).run(positions), strict=True)
    wiring = Wiring(
        owners=tuple(owners) if len(cached) < len(calls) else (),
        expansions=expansions,
        state_bytes=state_bytes(trial.state_of(0)),
        reads_length=any(differs(short.query, long.query) for short, long in in_long_context),
        is_chunked=any(call.params.chunked for call in calls),
    )
    _require_state_is_carried(runner, trial)
    biased = _layers_with_large_key_bias(runner)

    def spec(layer: int, call: Call) -> LayerSpec:
        key, value = call.key, call.value
        if call.cached and layer in expansions:
            key = latent_of(*call.cached)
            value = key[..., :0]
        return LayerSpec(
            device=key.device,
            heads=key.shape[1],
            key_dim=key.shape[-1],
            value_dim=value.shape[-1],
            bytes_per_token=key[0].nbytes + value[0].nbytes,
            dtype=call.query.dtype,
            window=call.params.window,
            rope=infer_rope(key[:, :, 0].float(), ropes, distance),
            readers=readers[layer] - 1,
            quantisable=layer not in biased,
            copying=partial(copying_of, runner, layer),
            gate=partial(layer_gate, runner, layer),
        )

    return [spec(layer, call) for layer, call in enumerate(cached)], wiring


def _layers_with_large_key_bias(runner: ModelRunner) -> set[int]:
    """Returns the layers in which some head's keys are mostly a bias, as in a few of Qwen2.5's.

    Quantisation's error grows with a key's norm, so there it swamps what tells the keys apart.
    Subtracting a constant would not do, since RoPE rotates the bias with the position.
    """
    linears = [m for m in runner.model.modules() if isinstance(m, nn.Linear | Conv1D)]
    if all(linear.bias is None for linear in linears):
        return set()

    def keys() -> list[Tensor]:
        # The first token becomes an attention sink, whose keys are unlike any other's.
        calls = TrialRun(runner, attends=True).run([[0, 1, 2, 3]])
        return [call.key[0, :, 1:].flatten(1).float() for call in calls if call.cached]

    with ExitStack() as hooks:
        zero_input = in_this_thread(lambda _, inputs: (torch.zeros_like(inputs[0]), *inputs[1:]))
        for linear in linears:
            hooks.enter_context(linear.register_forward_pre_hook(zero_input))
        biases = keys()
    return {
        layer
        for layer, (key, bias) in enumerate(zip(keys(), biases, strict=True))
        if (bias.norm(dim=1) > _LARGE_BIAS * (key - bias).norm(dim=1)).any()
    }


def _owners(config: Any, calls: list[Call]) -> list[int]:
    """Returns, for each attention call, the index of the caching layer whose KV it reads."""
    cached: list[Call] = []
    owners = []
    for call in calls:
        cached += [call] if call.cached else []
        same = [i for i, owner in enumerate(cached) if owner is call or _shares(call, owner)]
        if not same:
            raise unsupported(config, "its attention does not see the keys that it caches")
        owners.append(same[-1])
    return owners


def _shares(reader: Call, owner: Call) -> bool:
    return (
        not owner.is_latent
        and reader.params.sinks is owner.params.sinks is None
        and reader.params == owner.params
        and torch.equal(reader.key.cpu(), owner.key.cpu())
        and torch.equal(reader.value.cpu(), owner.value.cpu())
    )


def _expansions(runner: ModelRunner, cached: list[Call]) -> dict[int, Expansion]:
    """Recovers the matrices that expand latents to keys and values (MLA), by feeding in a basis."""
    layers = [layer for layer, call in enumerate(cached) if call.is_latent]
    if not layers:
        return {}
    refusal = unsupported(runner.model.config, "its attention does not see the keys that it caches")
    has_several_heads = any(call.cached and call.cached[0].shape[1] > 1 for call in cached)
    if has_several_heads or len(layers) < len(cached):
        raise refusal
    calls, expansions = TrialRun(runner, gives_basis=True).run([[0]]), {}
    for layer, call in zip(layers, cached, strict=True):
        expansions[layer] = Expansion(calls[layer].key[0].clone(), calls[layer].value[0].clone())
        assert call.cached is not None
        latent = latent_of(*call.cached).float()
        for matrix, expanded in zip(expansions[layer], (call.key, call.value), strict=True):
            if matrix.shape[1] != latent.shape[-1] or differs(latent @ matrix.float(), expanded):
                raise refusal
    return expansions


def _require_state_is_carried(runner: ModelRunner, first: TrialRun) -> None:
    """Refuses recurrent layers that ignore their cached state when given several tokens."""
    model, state = runner.model, first.state_of(0)
    if getattr(model, "_is_stateful", False) and not state:
        raise unsupported(model.config, "it keeps a recurrent state outside its cache")

    def logits(changed: str | None) -> Tensor:
        trial = TrialRun(runner)
        trial.load([{name: part + (f".{changed}." in name) for name, part in state.items()}])
        trial.run([[1, 2]])
        return trial.logits

    kinds = [kind for kind in STATE_KINDS if any(f".{kind}." in name for name in state)]
    if kinds and any(map(logits(None).equal, map(logits, kinds))):
        raise unsupported(model.config, "its recurrent layers cannot continue a prompt")


def _possible_ropes(model: Any) -> list[Rope]:
    context = Context.of(model.config)
    if context.has_varying_rope:
        return []  # The frequencies change with the length.
    buffers = [b for name, b in model.named_buffers() if name.endswith("inv_freq") and b.ndim == 1]
    return candidate_ropes(b for b in buffers if not b.is_meta)
