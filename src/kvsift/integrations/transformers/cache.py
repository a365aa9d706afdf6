"""The cache that users hand to transformers."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import transformers
from torch import Tensor

from kvsift.engine.sequence import Stats
from kvsift.errors import KvsiftError
from kvsift.eviction.options import UNMARKED, Marks
from kvsift.paged.engine import PagedEngine
from kvsift.paged.sequence import PagedSequence


@dataclass
class CacheState:
    """The state of a `Cache`, held apart so that the cache has no public attributes."""

    engine: PagedEngine
    sequences: list[PagedSequence] = field(default_factory=list)
    first_logits: Tensor | None = None
    """The [rows, vocabulary] logits after prompts that were prefilled before `generate`."""
    marks: Marks = UNMARKED

    def select(self, rows: list[int]) -> None:
        """Keeps these rows, in this order. A repeated row is forked, which copies no blocks."""
        chosen = [self.sequences[row] for row in rows]
        self.sequences = [row.fork() if row in chosen[:i] else row for i, row in enumerate(chosen)]

    def parents_of(self, batch: int) -> list[list[PagedSequence]]:
        """Returns the parents of each row. `generate` repeats rows for beams and samples."""
        rows = len(self.sequences)
        if rows and batch % rows:
            raise KvsiftError(f"The cache holds {rows} sequences, and cannot continue {batch}.")
        return [[self.sequences[row * rows // batch]] if rows else [] for row in range(batch)]


class Cache(transformers.Cache):
    """The KV cache that `sift` yields. It holds the tokens that were kept, and their positions."""

    def __init__(self, state: CacheState) -> None:
        # With no layers this is falsy, so Phi-3's `generate` does not swap it for a full cache.
        super().__init__(layers=[])
        self._state = state

    def stats(self) -> Stats:
        return self._state.engine.stats(self._state.sequences)

    def kept_positions(self, layer: int, row: int = 0) -> Tensor:
        """Returns the [KV heads, tokens] positions that a layer holds, in ascending order.

        Padding has no position. A head that holds fewer tokens than the others begins with -1s.
        """
        sequences, layers = self._state.sequences, len(self._state.engine.specs)
        if not (0 <= row < len(sequences) and 0 <= layer < layers):
            raise KvsiftError(
                f"There is no layer {layer}, row {row}: the cache has {layers} layers "
                f"and {len(sequences)} rows."
            )
        return sequences[row].kv.gather(layer).dense().positions.long()

    def fork(self) -> "Cache":
        """Returns an independent copy, which shares blocks until either cache writes to them."""
        forks = [sequence.fork() for sequence in self._state.sequences]
        return Cache(CacheState(self._state.engine, forks, marks=self._state.marks))

    def reset(self) -> None:
        """Empties the cache, and frees its memory."""
        self._state.sequences = []

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()  # The default would copy the model too.

    def __reduce__(self) -> NoReturn:
        raise KvsiftError(
            "A kvsift cache refers to its model, so it cannot be pickled or given to torch.save. "
            "To keep one in a file, use Reader.read and Document.save."
        )

    def __repr__(self) -> str:
        return f"kvsift.Cache({self.stats()})"

    # The methods below implement transformers' cache interface.

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return max((row.length for row in self._state.sequences), default=0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._state.select(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self._state.select(indices.tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        rows = len(self._state.sequences)
        self._state.select([row // repeats for row in range(rows * repeats)])

    is_croppable = False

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


def state_of(cache: Cache) -> CacheState:
    return cache._state  # noqa: SLF001
