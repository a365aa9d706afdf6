"""Two tokens through the model show each layer's spec, and whether kvsift is exact for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.rope import Rope
from kvsift.cache.spec import LayerSpec
from kvsift.errors import KvsiftError, first_line
from kvsift.models.attention_hook import MaskRequest, PassThrough, inspector
from kvsift.models.copying import copying_of
from kvsift.models.runner import ModelRunner
from kvsift.models.running import running
from kvsift.models.support import Context, unsupported

_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}
_PLAIN_TOKEN, _FAR = 1000, 500
_ROTATION_TOLERANCE = 0.05  # Well over 16-bit rounding, and well under a wrong pairing.


class _Probe(PassThrough):
    def __init__(self, runner: ModelRunner, ropes: list[Rope], distance: int) -> None:
        super().__init__()
        self.specs: list[LayerSpec] = []
        self._runner, self._config = runner, runner.model.config
        self._ropes, self._distance = ropes, distance
        self.unattended: list[tuple[Tensor, Tensor]] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.unattended.append((key_states, value_states))
        return key_states, value_states

    def inspect(self, mask: object, options: dict[str, Any]) -> None:
        if not isinstance(mask, MaskRequest) or not _is_causal(mask):
            raise unsupported(self._config, "its mask is neither causal nor a sliding window")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _UNDERSTOOD_TENSORS:
                raise unsupported(self._config, f"its attention takes a {name}")

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        cached = self.unattended.pop() if self.unattended else (None, None)
        if cached[0] is not key or cached[1] is not value:
            raise unsupported(self._config, "its attention does not see the keys that it caches")
        spec = LayerSpec(
            device=key.device,
            heads=key.shape[1],
            key_dim=key.shape[-1],
            value_dim=value.shape[-1],
            bytes_per_token=key[0, :, 0].nbytes + value[0, :, 0].nbytes,
            window=params.window,
            rope=self._rope_of(key[0].float()),
            copying=partial(copying_of, self._runner, layer),
        )
        self.specs.append(spec)
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    def _rope_of(self, keys: Tensor) -> Rope | None:
        """keys is [heads, 2, dim]. Attention gave both zero, so they differ only by position."""
        steps, (near, far) = keys.new_full((), self._distance), keys.unbind(1)
        errors = [
            (float((rope.rotate(near, steps) - far).norm() / far.norm()), rope)
            for rope in self._ropes
            if 2 * len(rope.frequencies) <= keys.shape[-1]
        ]
        error, best = min(errors, key=lambda pair: pair[0], default=(1.0, None))
        return best if error < _ROTATION_TOLERANCE else None


def _possible_ropes(model: Any) -> list[Rope]:
    """By the model's own frequencies, paired either way. Some of its layers may have none."""
    context = Context.of(model.config)
    if context.rope_switch is not None or context.rope_stretch is not None:
        return []  # The frequencies change with the length.
    buffers = [b for name, b in model.named_buffers() if name.endswith("inv_freq") and b.ndim == 1]
    known = dict.fromkeys(tuple(b.tolist()) for b in buffers if not b.is_meta)
    turning = [Rope(each, interleaved) for each in known for interleaved in (False, True)]
    return turning and [*turning, Rope((), False)]


def _is_causal(mask: MaskRequest) -> bool:
    reach = mask.window or 2**20
    at = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach])
    wanted = mask.pattern(at[:1], at[:1], at[:, None], at[None, :])
    return bool(
        (wanted == AttentionParams(1.0, mask.window).visible(at[:, None], at[None, :])).all()
    )


def layer_specs(runner: ModelRunner) -> list[LayerSpec]:
    """Found once for each model and dtype."""
    kind = "specs", runner.autocast
    with running(runner.model):
        derived = runner.refresh().derived
        if kind not in derived:
            derived[kind] = _probe(runner)
    return derived[kind]


def _probe(runner: ModelRunner) -> list[LayerSpec]:
    config, ropes, device = runner.model.config, _possible_ropes(runner.model), runner.device
    reach = Context.of(config).length or _FAR
    distance = min(_FAR, reach - 1) if ropes else 1
    recorder = _Probe(runner, ropes, distance)
    # Not one of the first tokens, whose embeddings may be zero.
    twice = torch.full((1, 2), min(_PLAIN_TOKEN, config.get_text_config().vocab_size - 1))
    positions = torch.tensor([[0, distance]], device=device)
    token = inspector.set(recorder.inspect)
    try:
        runner.forward(recorder, twice.to(device), positions, cache=recorder)
    except (KvsiftError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if type(error).__module__.startswith("torch._dynamo"):
            raise KvsiftError(
                "A part of this model is under torch.compile, which cannot trace kvsift's cache. "
                f"Leave it uncompiled, and give kvsift compile=True. ({first_line(error)})"
            ) from error
        raise unsupported(config, f"a trial run failed ({first_line(error)})") from error
    finally:
        inspector.reset(token)
    if recorder.unattended or not recorder.specs:
        raise unsupported(config, "its attention bypasses transformers' attention interface")
    return recorder.specs
