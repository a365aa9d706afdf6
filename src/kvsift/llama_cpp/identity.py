"""Identifies a GGUF model, so that a gate of the model that it was made from fits it."""

import hashlib
import json
import math
from dataclasses import replace

from kvsift.identity.model import Identity, embedding_sample, sampled_ids
from kvsift.llama_cpp.gguf import GgufFile
from kvsift.llama_cpp.tokenizer import GgufTokenizer

# Rounding to b bits moves the unit sample by about 4 / 2**b. Another model's is 1.4 away.
_TOLERANCE_AT_NO_BITS, _LARGEST_TOLERANCE = 8, 0.7


class GgufIdentity(Identity):
    """It is stored as a plain `Identity`. Only a comparison needs the file."""

    _file: GgufFile
    _sizes: dict[str, int]

    @classmethod
    def of_file(cls, file: GgufFile, tokenizer: GgufTokenizer) -> "GgufIdentity":
        sizes = _sizes_by_digest(tokenizer)
        identity = cls(
            name=file.name,
            architecture=file.architecture,
            layers=file.layers,
            width=file.setting("embedding_length"),
            tokenizer=next(iter(sizes)),
            embeddings=_sample(file, tokenizer.vocab_size),
        )
        vars(identity).update(_file=file, _sizes=sizes)
        return identity

    def as_seen_by(self, recorded: Identity) -> Identity:
        """Takes the recorded names and embeddings, if those are this file's before quantisation.

        llama.cpp names architectures and spells some tokens in its own way. Embeddings that match
        at the same ids show that the model and its vocabulary are the same.
        """
        size = self._sizes.get(recorded.tokenizer, next(iter(self._sizes.values())))
        sample, plain = (
            _sample(self._file, size),
            Identity(**{n: getattr(self, n) for n in vars(recorded) if n[0] != "_"}),
        )
        if not (sample and recorded.embeddings and len(sample) == len(recorded.embeddings)):
            return plain
        stored = self._file.tensors["token_embd.weight"]
        bits = min(10, 8 * stored.row_bytes // stored.shape[0])
        if math.dist(sample, recorded.embeddings) > min(
            _LARGEST_TOLERANCE, _TOLERANCE_AT_NO_BITS / 2**bits
        ):
            return plain
        return replace(recorded, layers=self.layers, width=self.width)


def _sample(file: GgufFile, vocab_size: int) -> list[float] | None:
    stored = file.tensors.get("token_embd.weight")
    return stored and embedding_sample(stored.rows(sampled_ids(vocab_size)))


def _sizes_by_digest(tokenizer: GgufTokenizer) -> dict[str, int]:
    """Maps `Identity`'s digest of the vocabulary to its size, for each size that it may have had.

    A file does not say which of its last special tokens were added on top of the vocabulary.
    """
    words = [(id, tokenizer.convert_ids_to_tokens(id)) for id in range(len(tokenizer))]
    digest = hashlib.sha256(json.dumps(words[: tokenizer.vocab_size])[:-1].encode())
    sizes = {}
    for size in range(tokenizer.vocab_size, len(words) + 1):
        (closed := digest.copy()).update(b"]")
        sizes[closed.hexdigest()] = size
        digest.update(f", {json.dumps(words[size : size + 1])[1:-1]}".encode())
    return sizes
