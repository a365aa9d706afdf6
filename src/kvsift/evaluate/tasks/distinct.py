"""Taking each of the user's prompts once, since a repeated prompt is no new evidence."""

import math
import warnings
from collections.abc import Sequence
from functools import cache

from kvsift.evaluate.example import Example


class DistinctPrompts:
    """Draws examples from any number of files, and counts what `--samples` left unused."""

    def __init__(self) -> None:
        self.unused: float = 0
        """How many more examples a larger `--samples` would add. It is infinite if unknown."""
        self._seen: set[tuple[str, ...]] = set()

    def take(self, task: str, examples: Sequence[Example], samples: int | None) -> list[Example]:
        """Returns the first `samples` examples whose prompts are new, case and spacing aside."""
        # Rows that share a long document then share one folded copy of it.
        folded = cache(lambda text: " ".join(text.casefold().split()))
        new = []
        for example in examples:
            history = (part for message in example.history for part in message)
            prompt = tuple(map(folded, (*history, example.context, example.question)))
            if prompt not in self._seen:
                self._seen.add(prompt)
                new.append(example)
        if repeats := len(examples) - len(new):
            left_out = f"Left out {repeats} of the {len(examples)} prompts of {task}"
            warnings.warn(f"{left_out}, as repeats of earlier ones.", stacklevel=2)
        self.unused += len(new) - len(new[:samples])
        return new[:samples]

    def note_generated(self, count: int, samples: int | None) -> None:
        """Notes a task that makes its examples on demand, and so may have any number more."""
        if count == samples:
            self.unused = math.inf
