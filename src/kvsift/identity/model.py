"""Identifies a model regardless of its folder, precision or quantisation."""

import hashlib
import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvsift.models.running import input_device, running

_SAMPLED_TOKENS = 16
_SAMPLED_DIMS = 8
_TOLERANCE = 0.005  # Rounding to bfloat16 moves a unit vector by about 0.002.


@dataclass(frozen=True, kw_only=True)
class Identity:
    name: str
    architecture: str
    layers: int
    width: int
    tokenizer: str
    """A digest of the vocabulary, without tokens added on top of it."""
    embeddings: list[float] | None
    """A sample of the input embeddings, normalised. It is None before the weights load."""

    @classmethod
    def of(cls, config: Any, tokenizer: Any, model: Any = None) -> "Identity":
        """Identifies a model. Its tokenizer, or the loaded model, may be None."""
        text_config = config.get_text_config()
        digest, size = "", text_config.vocab_size
        if tokenizer is not None:
            size = tokenizer.vocab_size
            words = sorted((id, word) for word, id in tokenizer.get_vocab().items() if id < size)
            digest = hashlib.sha256(json.dumps(words).encode()).hexdigest()
        size = min(size, text_config.vocab_size)
        return cls(
            name=config.name_or_path or config.model_type,
            architecture=text_config.model_type,
            layers=text_config.num_hidden_layers,
            width=text_config.hidden_size,
            tokenizer=digest,
            embeddings=None if model is None else _sample_embeddings(model, size),
        )

    def difference(self, other: "Identity") -> str | None:
        """Describes the first way in which `other` is a different model, if any."""
        other = other.as_seen_by(self)
        for field in ("architecture", "layers", "width"):
            if getattr(self, field) != getattr(other, field):
                return f"{field} {getattr(self, field)}, not {getattr(other, field)}"
        if self.tokenizer != other.tokenizer:
            return "another tokenizer"
        ours, theirs = self.embeddings, other.embeddings
        if ours and theirs and (len(ours) != len(theirs) or math.dist(ours, theirs) > _TOLERANCE):
            return "other weights"
        return None

    def as_seen_by(self, recorded: "Identity") -> "Identity":
        """Returns this identity in the terms of `recorded`, which another format may have made."""
        return self


def sampled_ids(vocab_size: int) -> list[int]:
    return [(2 * n + 1) * vocab_size // (2 * _SAMPLED_TOKENS) for n in range(_SAMPLED_TOKENS)]


def embedding_sample(rows: Tensor) -> list[float]:
    """Returns the sample of the [tokens, width] embeddings of `sampled_ids`."""
    sample = rows[:, :_SAMPLED_DIMS].float().flatten()
    return [round(number, 6) for number in (sample / sample.norm()).tolist()]


def _sample_embeddings(model: Any, vocab_size: int) -> list[float]:
    # Quantisers leave embeddings alone. The module is called, since its weight may be offloaded.
    ids = torch.tensor([sampled_ids(vocab_size)], device=input_device(model))
    with running(model):
        return embedding_sample(model.get_input_embeddings()(ids)[0])


def weights_digest(model: Any) -> str:
    """Returns a digest that changes with any fine-tuning, adapter, precision or quantisation."""
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        start = [] if weight.is_meta else weight.detach().flatten()[:64].float().tolist()
        digest.update(f"{name} {weight.dtype} {start}".encode())
    return digest.hexdigest()
