"""Two tokens through the model show its layers' shapes, and whether the seam is exact for it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.codec import encoded
from kvsift.cache.rope import Rotary
from kvsift.errors import KvsiftError, first_line
from kvsift.models.runner import MaskRequest, ModelRunner, PassThrough, inspector
from kvsift.models.support import Context, unsupported

_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}
_PLAIN_TOKEN, _FAR = 1000, 500
_ROTATION_TOLERANCE = 0.05  # Well over 16-bit rounding, and well under a wrong pairing.


@dataclass(frozen=True)
class LayerSpec:
    bytes_per_token: int
    bytes_in_8_bits: int
    window: int | None
    rotary: Rotary | None
    """None where the layer's positions are not a rotation that kvsift knows."""

    def reachable(self, tokens: int) -> int:
        """How many of the last `tokens` the next query can see."""
        return tokens if self.window is None else min(tokens, max(1, self.window - 1))


def token_bytes(shapes: list[LayerSpec], bits: int | None) -> int:
    """What one token takes in all the layers."""
    return sum(shape.bytes_in_8_bits if bits else shape.bytes_per_token for shape in shapes)


class _Probe(PassThrough):
    def __init__(self, config: Any, rotaries: list[Rotary], distance: int) -> None:
        super().__init__()
        self.shapes: list[LayerSpec] = []
        self._config, self._rotaries, self._distance = config, rotaries, distance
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

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        cached = self.unattended.pop() if self.unattended else (None, None)
        if cached[0] is not key or cached[1] is not value:
            raise unsupported(self._config, "its attention does not see the keys that it caches")
        vectors = key[0, :, 0], value[0, :, 0]
        sizes = sum(v.nbytes for v in vectors), sum(encoded(v).nbytes for v in vectors)
        self.shapes.append(LayerSpec(*sizes, rule.window, self._rotary_of(key[0].float())))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1])

    def _rotary_of(self, keys: Tensor) -> Rotary | None:
        """keys is [heads, 2, dim]. Attention gave both zero, so only position parts them."""
        steps, (near, far) = keys.new_full((), self._distance), keys.unbind(1)
        errors = [
            (float((rotary.turned(near, steps) - far).norm() / far.norm()), rotary)
            for rotary in self._rotaries
            if 2 * len(rotary.frequencies) <= keys.shape[-1]
        ]
        error, best = min(errors, key=lambda pair: pair[0], default=(1.0, None))
        return best if error < _ROTATION_TOLERANCE else None


def _possible_rotaries(model: Any) -> list[Rotary]:
    """By the model's own frequencies, paired either way. Some of its layers may have none."""
    context = Context.of(model.config)
    if context.rope_switch is not None or context.rope_stretch is not None:
        return []  # The frequencies change with the length.
    buffers = [b for name, b in model.named_buffers() if name.endswith("inv_freq") and b.ndim == 1]
    known = dict.fromkeys(tuple(b.tolist()) for b in buffers if not b.is_meta)
    turning = [Rotary(each, interleaved) for each in known for interleaved in (False, True)]
    return turning and [*turning, Rotary((), False)]


def _is_causal(mask: MaskRequest) -> bool:
    reach = mask.window or 2**20
    at = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach])
    wanted = mask.pattern(at[:1], at[:1], at[:, None], at[None, :])
    return bool(
        (wanted == AttentionParams(1.0, mask.window).visible(at[:, None], at[None, :])).all()
    )


def probe(seam: ModelRunner, model: Any, device: torch.device) -> list[LayerSpec]:
    config, rotaries = model.config, _possible_rotaries(model)
    reach = Context.of(config).length or _FAR
    distance = min(_FAR, reach - 1) if rotaries else 1
    recorder = _Probe(config, rotaries, distance)
    # Not one of the first tokens, whose embeddings may be zero.
    twice = torch.full((1, 2), min(_PLAIN_TOKEN, config.get_text_config().vocab_size - 1))
    positions = torch.tensor([[0, distance]], device=device)
    token = inspector.set(recorder.inspect)
    try:
        seam.run(recorder, twice.to(device), positions, cache=recorder)
    except (KvsiftError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise unsupported(config, f"a trial run failed ({first_line(error)})") from error
    finally:
        inspector.reset(token)
    if recorder.unattended or not recorder.shapes:
        raise unsupported(config, "its attention bypasses transformers' attention interface")
    return recorder.shapes
