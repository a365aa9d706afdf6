"""Trial runs that show each layer's spec, and whether kvsift is exact for the model."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.rope import Rope
from kvsift.cache.snapshot import state_bytes
from kvsift.cache.spec import LayerSpec
from kvsift.models.pass_through import STATE_KINDS
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running
from kvsift.models.support import Context, unsupported
from kvsift.models.wiring import Expansion, Wiring, latent_of
from kvsift.probe.copying import copying_of
from kvsift.probe.eviction_gate import layer_gate
from kvsift.probe.rope_search import FAR, TOLERANCE, relative_error, rope_of, ropes_with
from kvsift.probe.trial_run import Call, TrialRun

_LONG = 2**20


def layer_specs(runner: ModelRunner) -> list[LayerSpec]:
    """Found once for each model and dtype, as is the runner's wiring."""
    kind = "specs", runner.autocast
    with running(runner.model):
        derived = runner.refresh().derived
        if kind not in derived:
            known, runner.wiring = runner.wiring, Wiring()
            try:
                derived[kind], known = _probe(runner)
            finally:
                runner.wiring = known
    return derived[kind]


def _probe(runner: ModelRunner) -> tuple[list[LayerSpec], Wiring]:
    config, ropes = runner.model.config, _possible_ropes(runner.model)
    distance = min(FAR, (Context.of(config).length or FAR) - 1) if ropes else 1
    # One token in each of two rows, whose keys then differ only by position.
    positions = [[0], [distance]]
    trial = TrialRun(runner)
    calls = trial.run(positions)
    owners, cached = _owners(config, calls), [call for call in calls if call.cached]
    readers, expansions = Counter(owners), _expansions(runner, cached)
    later = TrialRun(runner, length=_LONG).run(positions)
    wiring = Wiring(
        owners=tuple(owners) if len(cached) < len(calls) else (),
        expansions=expansions,
        state_bytes=state_bytes(trial.state_of(0)),
        reads_length=any(
            relative_error(one.query, other.query) > TOLERANCE
            for one, other in zip(calls, later, strict=True)
        ),
        is_chunked=any(call.params.chunked for call in calls),
    )
    _require_state_is_carried(runner, trial)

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
            window=call.params.window,
            rope=rope_of(key[:, :, 0].float(), ropes, distance),
            readers=readers[layer] - 1,
            copying=partial(copying_of, runner, layer),
            gate=partial(layer_gate, runner, layer),
        )

    return [spec(*each) for each in enumerate(cached)], wiring


def _owners(config: Any, calls: list[Call]) -> list[int]:
    cached: list[Call] = []
    owners = []
    for call in calls:
        cached += [call] if call.cached else []
        same = [at for at, own in enumerate(cached) if own is call or _shares(call, own)]
        if not same:
            raise unsupported(config, "its attention does not see the keys that it caches")
        owners.append(same[-1])
    return owners


def _shares(reader: Call, owner: Call) -> bool:
    def alike(params: AttentionParams) -> object:
        return params._replace(sinks=None)

    return (
        not owner.is_latent
        and reader.params.sinks is owner.params.sinks is None
        and alike(reader.params) == alike(owner.params)
        and torch.equal(reader.key.cpu(), owner.key.cpu())
        and torch.equal(reader.value.cpu(), owner.value.cpu())
    )


def _expansions(runner: ModelRunner, cached: list[Call]) -> dict[int, Expansion]:
    """Given a basis in place of its latents, a layer expands it to its own matrices."""
    layers = [layer for layer, call in enumerate(cached) if call.is_latent]
    if not layers:
        return {}
    refusal = unsupported(runner.model.config, "its attention does not see the keys that it caches")
    if any(call.cached and call.cached[0].shape[1] > 1 for call in cached) or len(layers) < len(
        cached
    ):
        raise refusal
    calls, found = TrialRun(runner, gives_a_basis=True).run([[0]]), {}
    for layer, call in zip(layers, cached, strict=True):
        own = found[layer] = Expansion(calls[layer].key[0].clone(), calls[layer].value[0].clone())
        assert call.cached is not None
        latent = latent_of(*call.cached).float()
        for matrix, expanded in zip(own, (call.key, call.value), strict=True):
            fits = matrix.shape[1] == latent.shape[-1]
            if not fits or relative_error(latent @ matrix.float(), expanded) > TOLERANCE:
                raise refusal
    return found


def _require_state_is_carried(runner: ModelRunner, first: TrialRun) -> None:
    """Some recurrent layers go on from their state only for a single token."""
    model, state = runner.model, first.state_of(0)
    if getattr(model, "_is_stateful", False) and not state:
        raise unsupported(model.config, "it keeps a recurrent state outside its cache")

    def logits(changed: str | None) -> Tensor:
        trial = TrialRun(runner)
        trial.load([{name: own + (f".{changed}." in name) for name, own in state.items()}])
        trial.run([[1, 2]])
        return trial.logits

    kinds = [kind for kind in STATE_KINDS if any(f".{kind}." in name for name in state)]
    if kinds and any(map(logits(None).equal, map(logits, kinds))):
        raise unsupported(model.config, "its recurrent layers cannot continue a prompt")


def _possible_ropes(model: Any) -> list[Rope]:
    context = Context.of(model.config)
    if context.rope_switch is not None or context.rope_stretch is not None:
        return []  # The frequencies change with the length.
    buffers = [b for name, b in model.named_buffers() if name.endswith("inv_freq") and b.ndim == 1]
    return ropes_with(b for b in buffers if not b.is_meta)
