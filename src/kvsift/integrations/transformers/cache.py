"""The cache that users hand to transformers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import transformers
from torch import Tensor

from kvsift.cache.manager import Store
from kvsift.engine.decode import Compiler
from kvsift.engine.prompt import Prompt
from kvsift.engine.validate import document_policy
from kvsift.errors import KvsiftError
from kvsift.eviction.policy import Policy
from kvsift.models.probe import LayerSpec, token_bytes
from kvsift.models.prompts import Prompts
from kvsift.models.support import Context


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What a cache holds now. The tuples have an entry for each row of the batch."""

    seen_tokens: tuple[int, ...]
    kept_tokens: tuple[float, ...]
    """Per KV head, averaged over the layers."""
    cache_bytes: int
    """The storage behind keys and values, free slots included."""
    position_bytes: int
    full_cache_bytes: int
    """What keys and values would take with nothing evicted and no padding."""
    compiled: bool
    """Whether decoding is compiled: asked for, and not found impossible."""
    warmup_s: float
    """Time spent compiling so far."""


class Cache(transformers.Cache):
    """Made by `sift`. Holds what the policy kept, and each token's position."""

    def __init__(
        self, model: Any, shapes: list[LayerSpec], policy: Policy, compiler: Compiler | None
    ) -> None:
        # With no layers this is falsy, so Phi-3's `generate` does not swap it for a full cache.
        super().__init__(layers=[])
        self._token_bytes = token_bytes(shapes, policy.mode.cache_bits)
        self._context = Context.of(model.config).under(policy.mode)
        self._prompts: Prompts | None = None  # For a replay. Only a reader has a tokenizer.
        self._model = model
        self._shapes = shapes
        self._policy = policy
        self._compiler = compiler
        self._store = Store([])
        self._row_policies: list[Policy] | None = None  # Where rows were read under their own.
        self._pause: Callable[[], None] | None = None  # Called after each layer of a reading.
        # [rows, vocabulary]. Set when the reader has read the prompts that `generate` is given.
        self._first_logits: Tensor | None = None

    def stats(self) -> Stats:
        store, compiler = self._store, self._compiler
        return Stats(
            seen_tokens=tuple(store.seen),
            kept_tokens=tuple(store.held(row) for row in range(len(store.seen))),
            cache_bytes=store.kv_bytes,
            position_bytes=store.position_bytes,
            full_cache_bytes=sum(self._full_bytes(seen) for seen in store.seen),
            compiled=compiler is not None and compiler.working,
            warmup_s=compiler.warmup_s if compiler else 0.0,
        )

    def kept_positions(self, layer: int, row: int = 0) -> Tensor:
        """[KV heads, tokens]: the positions that a layer holds, rising. Padding has none.

        Where heads are unequal, one that holds fewer begins with -1.
        """
        if not (0 <= row < len(self._store.seen) and 0 <= layer < len(self._shapes)):
            raise KvsiftError(
                f"There is no layer {layer}, row {row}: the cache has {len(self._shapes)} layers "
                f"and {len(self._store.seen)} rows."
            )
        return self._store.lanes(row, layer).entries().positions.long()

    def fork(self) -> "Cache":
        """An independent copy."""
        twin = copy.copy(self)
        twin._store = self._store.selected(range(len(self._store.seen)))
        return twin

    def reset(self) -> None:
        """Forget everything, and free the storage."""
        self._store = Store([])

    def _policies(self) -> list[Policy]:
        return self._row_policies or [self._policy] * len(self._store.seen)

    def _policy_for(self, prompt: Prompt) -> Policy:
        policy = prompt.policy or self._policy
        if not prompt.awaits_questions or self._prompts is None:
            return policy
        tokens, config = len(prompt.ids), self._model.config
        return document_policy(policy, tokens, self._prompts, config, self._token_bytes)

    def _full_bytes(self, seen: int) -> int:
        return sum(shape.bytes_per_token * shape.reachable(seen) for shape in self._shapes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()  # The default would copy the model too.

    def __repr__(self) -> str:
        return f"kvsift.Cache({self.stats()})"

    # The rest is what transformers asks of a cache.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return max(self._store.seen, default=0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._store = self._store.reordered(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._store = self._store.selected(indices.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = len(self._store.seen)
        self._store = self._store.selected([row // repeats for row in range(rows * repeats)])

    @property
    def is_croppable(self) -> bool:
        return False

    def crop(self, *_: Any, **__: Any) -> NoReturn:
        raise KvsiftError(
            "Assisted decoding and prompt lookup crop the cache, which eviction cannot undo. "
            "Use greedy decoding, sampling or beam search."
        )

    activate_past_recording = crop

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise KvsiftError(
            "A kvsift cache works only inside a sift block, passed by keyword to the model that "
            "the block was opened on. To go on with it, use `with kvsift.sift(model, cache):`."
        )

    get_mask_sizes = update
