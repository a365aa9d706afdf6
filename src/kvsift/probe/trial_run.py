"""A token or two through a model, noting what each call of attention is given."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.errors import KvsiftError, first_line
from kvsift.models.attention_hook import MaskRequest, inspector
from kvsift.models.pass_through import PassThrough
from kvsift.models.runner import ModelRunner
from kvsift.models.support import unsupported

_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}
_PLAIN_TOKEN = 1000  # Not one of the first, whose embeddings may be zero.


class Call(NamedTuple):
    query: Tensor  # [rows, query heads, new, dim]
    key: Tensor
    value: Tensor
    params: AttentionParams
    cached: tuple[Tensor, Tensor] | None
    """What the layer gave the cache just before, if anything."""

    @property
    def is_latent(self) -> bool:
        cached = self.cached
        return cached is not None and (cached[0] is not self.key or cached[1] is not self.value)


class TrialRun(PassThrough):
    logits: Tensor

    def __init__(self, runner: ModelRunner, length: int = 0, gives_a_basis: bool = False) -> None:
        """With `gives_a_basis`, each layer gets back the unit vectors of what it caches."""
        super().__init__(runner.model.config, length)
        self._runner, self._config = runner, runner.model.config
        self._gives_a_basis = gives_a_basis
        self._calls: list[Call] = []
        self._unattended: list[tuple[Tensor, Tensor]] = []

    def run(self, positions: list[list[int]]) -> list[Call]:
        at = torch.tensor(positions, device=self._runner.device)
        vocabulary = self._config.get_text_config().vocab_size
        ids = torch.full_like(at, min(_PLAIN_TOKEN, vocabulary - 1))
        token = inspector.set(self._inspect)
        try:
            self.logits = self._runner.forward(self._attend, ids, at, cache=self).logits
        except (KvsiftError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if type(error).__module__.startswith("torch._dynamo"):
                raise KvsiftError(
                    "A part of this model is under torch.compile, which cannot trace kvsift's "
                    f"cache. Leave it uncompiled, and give kvsift compile=True. "
                    f"({first_line(error)})"
                ) from error
            raise unsupported(self._config, f"a trial run failed ({first_line(error)})") from error
        finally:
            inspector.reset(token)
        if self._unattended or not self._calls:
            raise unsupported(
                self._config, "its attention bypasses transformers' attention interface"
            )
        return self._calls

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._unattended.append((key_states, value_states))
        if not self._gives_a_basis:
            return key_states, value_states
        first, second = key_states.shape[-1], value_states.shape[-1]
        basis = torch.eye(first + second).to(key_states)[None, None]
        # In the order of `latent_of`.
        parts = basis.split(sorted((first, second)), dim=-1)
        return tuple(own.contiguous() for own in (parts if first < second else parts[::-1]))

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        cached = self._unattended.pop() if self._unattended else None
        self._calls.append(Call(query, key, value, params, cached))
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1])

    def _inspect(self, mask: object, options: dict[str, Any]) -> None:
        if not isinstance(mask, MaskRequest) or not _is_causal(mask, self._runner.device):
            raise unsupported(self._config, "its mask is not causal, sliding or chunked")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _UNDERSTOOD_TENSORS:
                raise unsupported(self._config, f"its attention takes a {name}")


def _is_causal(mask: MaskRequest, device: torch.device) -> bool:
    reach = mask.window or 2**20
    at = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach], device=device)
    wanted = mask.pattern(at[:1], at[:1], at[:, None], at[None, :])
    params = AttentionParams(1.0, mask.window, chunked=mask.chunked)
    return bool((wanted == params.visible(at[:, None], at[None, :])).all())
