"""Training data on disk: a corpus split into shards of tokens, and their losses and states."""

import hashlib
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from kvsift.errors import KvsiftError
from kvsift.gate.corpus import SECTION, Corpus, sections
from kvsift.gate.recipe import LONGEST_SEQUENCE, SHORTEST_SEQUENCE, Recipe, share_of
from kvsift.io.disk import write_atomically
from kvsift.io.tensor_file import header_of
from kvsift.text.prompts import Prompts

SHARD_TOKENS = 8192
_HELD_OUT_SHARE = 0.1
_MAX_HELD_OUT_TOKENS = 100_000
_HEADER = {"kvsift_shard": "1"}


def intact(path: Path) -> bool:
    return _HEADER.items() <= header_of(path).items()


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    write_atomically(path, safetensors.torch.save(tensors, _HEADER | metadata))


@dataclass(frozen=True)
class Shard:
    """Token sequences in a file that is named by its content, so that runs can share it.

    A sequence's first token has no loss, and is left out of everything but `sequences`.
    """

    folder: Path
    name: str
    tokens: int
    model: str = ""
    """A digest of the weights of the model that labels the shard."""

    @property
    def ids_path(self) -> Path:
        return self.folder / f"{self.name}.ids.safetensors"

    def path(self, part: str | int) -> Path:
        """Returns the path of one part of the labels, such as a layer's states or the losses."""
        return self.folder / f"{self.name}.{self.model}.{part}.safetensors"

    def sequences(self) -> list[list[int]]:
        stored = safetensors.torch.load_file(self.ids_path)
        return [ids.tolist() for ids in stored["ids"].split(stored["lengths"].tolist())]

    def documents(self) -> list[int]:
        """Returns the number of the document that each sequence came from."""
        return safetensors.torch.load_file(self.ids_path)["documents"].tolist()

    def lengths(self) -> list[int]:
        return (safetensors.torch.load_file(self.ids_path)["lengths"] - 1).tolist()

    def states(self, layer: int) -> Tensor:
        """Returns a layer's hidden states: [tokens, width], bfloat16."""
        return safetensors.torch.load_file(self.path(layer))["states"]

    def labels(self, tau: float) -> Tensor:
        """Returns [tokens], bool: whether each token's loss is in its sequence's top `tau`."""
        losses = safetensors.torch.load_file(self.path("losses"))["losses"]
        return top_of_each(losses.split(self.lengths()), tau)


def top_of_each(sequences: Iterable[Tensor], tau: float) -> Tensor:
    """Returns [tokens], bool: whether each score is in the top `tau` of its sequence."""
    ranks = [scores.argsort(descending=True, stable=True).argsort() for scores in sequences]
    return torch.cat([rank < share_of(len(rank), tau) for rank in ranks])


@dataclass
class Split:
    folder: Path
    quota: int
    share: float
    shards: list[Shard] = field(default_factory=list)
    tokens: int = 0
    documents: int = 0
    characters: int = 0
    _pending: list[tuple[int, list[int]]] = field(default_factory=list)

    def add(self, sequences: list[list[int]]) -> None:
        """Adds one document's sequences, until the quota of tokens is reached."""
        self.documents += 1
        for ids in sequences:
            if self.tokens >= self.quota:
                break
            self.tokens += len(ids) - 1
            self._pending.append((self.documents, ids))
            if sum(len(ids) for _, ids in self._pending) >= SHARD_TOKENS:
                self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        name = hashlib.sha256(str(self._pending).encode()).hexdigest()[:16]
        documents, sequences = zip(*self._pending, strict=True)
        ids, lengths = list(chain.from_iterable(sequences)), list(map(len, sequences))
        parts = {"ids": ids, "lengths": lengths, "documents": documents}
        shard = Shard(self.folder, name, len(ids) - len(sequences))
        if not intact(shard.ids_path):
            write_tensors(shard.ids_path, {k: torch.tensor(part) for k, part in parts.items()})
        self.shards.append(shard)
        self._pending = []


def split_corpus(
    corpus: Corpus, tokenizer: Any, context: int | None, recipe: Recipe, folder: Path
) -> dict[str, Split]:
    """Returns the train, validation and test splits, with no document in two of them.

    Validation stops training and picks the layer. The test split is only reported on.
    """
    held_out = min(int(recipe.tokens * _HELD_OUT_SHARE), _MAX_HELD_OUT_TOKENS)
    splits = {"train": Split(folder, recipe.tokens, 1)}
    splits |= {name: Split(folder, held_out, _HELD_OUT_SHARE) for name in ("validation", "test")}
    prompts = Prompts(tokenizer)
    bos = [t for t in tokenizer.encode("a")[:1] if t == tokenizer.bos_token_id]
    longest = min(LONGEST_SEQUENCE, context or LONGEST_SEQUENCE) - len(bos)
    for digest, text in _distinct(_at_least_three(corpus.documents())):
        unfilled = [split for split in splits.values() if split.tokens < split.quota]
        if not unfilled:
            break
        rng = random.Random(f"{recipe.seed} {digest}")
        if sequences := [bos + ids for ids in _random_slices(prompts.plain(text), longest, rng)]:
            # Counting characters makes different tokenizers hold out the same documents.
            split = min(unfilled, key=lambda split: split.characters / split.share)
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
    """Yields (digest, text) without duplicates, which could be both trained on and held out."""
    seen: set[int] = set()
    for text in documents:
        digest = int.from_bytes(hashlib.sha256(text.strip().encode()).digest()[:8])
        if digest not in seen:
            seen.add(digest)
            yield digest, text


def _random_slices(ids: list[int], longest: int, rng: random.Random) -> Iterator[list[int]]:
    start = 0
    while len(ids) - start >= SHORTEST_SEQUENCE:
        stop = start + rng.randint(SHORTEST_SEQUENCE, longest)
        yield ids[start:stop]
        start = stop
