"""Runs a few tokens through a model, and records the inputs of each attention call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.attention.backend import TORCH
from kvsift.attention.params import AttentionParams
from kvsift.cache.layer import DenseKV
from kvsift.errors import KvsiftError, first_line
from kvsift.models.attention_hook import MaskRequest, inspector
from kvsift.models.pass_through import PassThrough
from kvsift.models.runner import ModelRunner
from kvsift.models.support import unsupported

_UNDERSTOOD_TENSORS = {"s_aux", "position_ids", "cache_position"}
_PLAIN_TOKEN = 1000  # The lowest ids may have zero embeddings.


class Call(NamedTuple):
    query: Tensor  # [rows, query heads, new, dim]
    key: Tensor
    value: Tensor
    params: AttentionParams
    cached: tuple[Tensor, Tensor] | None
    """The tensors that the layer passed to the cache's `update` just before, if it did."""

    @property
    def is_latent(self) -> bool:
        cached = self.cached
        return cached is not None and (cached[0] is not self.key or cached[1] is not self.value)


class TrialRun(PassThrough):
    logits: Tensor

    def __init__(
        self, runner: ModelRunner, length: int = 0, gives_basis: bool = False, attends: bool = False
    ) -> None:
        """With `gives_basis`, `update` returns unit vectors in place of the cached latents.

        Unless `attends` is set, every attention output is zero.
        """
        super().__init__(runner.model.config, length)
        self._runner, self._config = runner, runner.model.config
        self._gives_basis, self._attends = gives_basis, attends
        self._calls: list[Call] = []
        self._pending_updates: list[tuple[Tensor, Tensor]] = []

    def run(self, positions: list[list[int]]) -> list[Call]:
        position_ids = torch.tensor(positions, device=self._runner.device)
        vocab_size = self._config.get_text_config().vocab_size
        ids = torch.full_like(position_ids, min(_PLAIN_TOKEN, vocab_size - 1))
        ids -= torch.arange(ids.shape[1], device=ids.device)  # The tokens of a row all differ.
        token = inspector.set(self._inspect)
        try:
            self.logits = self._runner.forward(self._attend, ids, position_ids, cache=self).logits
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
        if self._pending_updates or not self._calls:
            raise unsupported(
                self._config, "its attention bypasses transformers' attention interface"
            )
        return self._calls

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self._pending_updates.append((key_states, value_states))
        if not self._gives_basis:
            return key_states, value_states
        first, second = key_states.shape[-1], value_states.shape[-1]
        basis = torch.eye(first + second).to(key_states)[None, None]
        # The smaller part comes first, as in `latent_of`.
        parts = basis.split(sorted((first, second)), dim=-1)
        return tuple(part.contiguous() for part in (parts if first < second else parts[::-1]))

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        cached = self._pending_updates.pop() if self._pending_updates else None
        self._calls.append(Call(query, key, value, params, cached))
        if self._attends:
            kv = DenseKV.of_new_tokens(key, value, 0, query.dtype)
            queries = query[0].unflatten(0, (key.shape[1], -1))
            return TORCH.prefill(queries, kv, params).flatten(1, 2)[None]
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1])

    def _inspect(self, mask: object, options: dict[str, Any]) -> None:
        if not isinstance(mask, MaskRequest) or not _is_causal(mask, self._runner.device):
            raise unsupported(self._config, "its mask is not causal, sliding or chunked")
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _UNDERSTOOD_TENSORS:
                raise unsupported(self._config, f"its attention takes a {name}")


def _is_causal(mask: MaskRequest, device: torch.device) -> bool:
    reach = mask.window or 2**20
    points = torch.tensor([0, 1, reach - 1, reach, reach + 1, 2 * reach], device=device)
    allowed = mask.pattern(points[:1], points[:1], points[:, None], points[None, :])
    params = AttentionParams(1.0, mask.window, chunked=mask.chunked)
    return bool((allowed == params.visible(points[:, None], points[None, :])).all())
