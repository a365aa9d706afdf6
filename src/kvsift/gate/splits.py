"""A corpus into three splits of token sequences. No document is in two of them."""

import hashlib
import random
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from kvsift.errors import KvsiftError
from kvsift.gate.corpus import SECTION, Corpus, sections
from kvsift.gate.recipe import LONGEST_SEQUENCE, SHORTEST_SEQUENCE, Recipe
from kvsift.gate.shards import Shard, intact, write_tensors
from kvsift.text.prompts import Prompts

SHARD_TOKENS = 8192
_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 100_000


@dataclass
class Split:
    folder: Path
    quota: int
    share: float
    shards: list[Shard] = field(default_factory=list)
    tokens: int = 0
    documents: int = 0
    characters: int = 0
    _waiting: list[tuple[int, list[int]]] = field(default_factory=list)

    def add(self, sequences: list[list[int]]) -> None:
        """One document's sequences, as far as the quota."""
        self.documents += 1
        for ids in sequences:
            if self.tokens >= self.quota:
                break
            self.tokens += len(ids) - 1
            self._waiting.append((self.documents, ids))
            if sum(len(ids) for _, ids in self._waiting) >= SHARD_TOKENS:
                self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        name = hashlib.sha256(str(self._waiting).encode()).hexdigest()[:16]
        documents, sequences = zip(*self._waiting, strict=True)
        parts = {
            "ids": list(chain.from_iterable(sequences)),
            "lengths": [len(ids) for ids in sequences],
            "documents": documents,
        }
        shard = Shard(self.folder, name, sum(len(ids) - 1 for ids in sequences))
        if not intact(shard.path("ids")):
            write_tensors(shard.path("ids"), {k: torch.tensor(part) for k, part in parts.items()})
        self.shards.append(shard)
        self._waiting = []


def split_corpus(
    corpus: Corpus, tokenizer: Any, context: int | None, recipe: Recipe, folder: Path
) -> dict[str, Split]:
    """Validation stops the training and picks the layer. Test is only reported."""
    held_out = min(int(recipe.tokens * _HELD_OUT_SHARE), _MOST_HELD_OUT)
    splits = {"train": Split(folder, recipe.tokens, 1)}
    splits |= {name: Split(folder, held_out, _HELD_OUT_SHARE) for name in ("validation", "test")}
    prompts = Prompts(tokenizer)
    opening = [t for t in tokenizer.encode("a")[:1] if t == tokenizer.bos_token_id]
    longest = min(LONGEST_SEQUENCE, context or LONGEST_SEQUENCE) - len(opening)
    for digest, text in _distinct(_at_least_three(corpus.documents())):
        hungry = [split for split in splits.values() if split.tokens < split.quota]
        if not hungry:
            break
        lengths = random.Random(f"{recipe.seed} {digest}")
        if sequences := [opening + ids for ids in _cut(prompts.plain(text), longest, lengths)]:
            # By characters, so that models with different tokenizers hold out the same documents.
            split = min(hungry, key=lambda split: split.characters / split.share)
            split.characters += len(text)
            split.add(sequences)
    for split in splits.values():
        split.flush()
        if not split.shards:
            raise KvsiftError(
                "The corpus is too small: training, stopping and testing each need a different "
                f"text of at least {SHORTEST_SEQUENCE} tokens."
            )
    return splits


def _at_least_three(documents: Iterator[str]) -> Iterator[str]:
    first = list(islice(documents, 3))
    if len(first) == 3:
        return chain(first, documents)
    warnings.warn(
        "The corpus has fewer than three documents, so sections of them are held out, and the "
        "recall may read higher than on new text.",
        stacklevel=2,
    )
    size = max(128, min(SECTION, sum(map(len, first)) // 12))
    return chain.from_iterable(sections(text, size) for text in first)


def _distinct(documents: Iterator[str]) -> Iterator[tuple[int, str]]:
    """A document that came twice could be both trained on and held out."""
    seen: set[int] = set()
    for text in documents:
        digest = int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8])
        if digest not in seen:
            seen.add(digest)
            yield digest, text


def _cut(ids: list[int], longest: int, lengths: random.Random) -> Iterator[list[int]]:
    start = 0
    while len(ids) - start >= SHORTEST_SEQUENCE:
        stop = start + lengths.randint(SHORTEST_SEQUENCE, longest)
        yield ids[start:stop]
        start = stop
