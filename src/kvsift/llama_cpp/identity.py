"""Identifies a GGUF model, so that a gate of the model that it was made from fits it."""

import hashlib
import json
import math
from dataclasses import asdict, replace

from kvsift.identity.model import Identity, embedding_sample, sampled_ids
from kvsift.llama_cpp.gguf import GgufFile, StoredTensor
from kvsift.llama_cpp.tokenizer import GgufTokenizer

# Rounding to b bits moves the unit sample by about 4 / 2**b. Another model's is 1.4 away.
_TOLERANCE_AT_NO_BITS, _LARGEST_TOLERANCE = 8, 0.7
_MOST_BITS = 10  # The recorded sample may itself have been rounded to 16 bits.


class GgufIdentity(Identity):
    """It is stored as a plain `Identity`. Only a comparison reads the file again."""

    _table: StoredTensor | None
    _sizes: dict[str, int]

    @classmethod
    def of_file(cls, file: GgufFile, tokenizer: GgufTokenizer) -> "GgufIdentity":
        sizes, table = _sizes_by_digest(tokenizer), file.tensors.get("token_embd.weight")
        identity = cls(
            name=file.name,
            architecture=file.architecture,
            layers=file.layers,
            width=file.setting("embedding_length"),
            tokenizer=next(iter(sizes)),
            embeddings=None if table is None else _sample(table, tokenizer.vocab_size),
        )
        vars(identity).update(_table=table, _sizes=sizes)
        return identity

    def as_seen_by(self, recorded: Identity) -> Identity:
        """Takes the recorded names and embeddings, if those are this file's before quantisation.

        llama.cpp names architectures and spells some tokens in its own way. Embeddings that match
        at the same ids show that the model and its vocabulary are the same.
        """
        if (table := self._table) is None or not recorded.embeddings:
            return self
        sample = _sample(table, self._sizes.get(recorded.tokenizer, self._sizes[self.tokenizer]))
        bits = min(_MOST_BITS, 8 * table.row_bytes // table.shape[0])
        tolerance = min(_LARGEST_TOLERANCE, _TOLERANCE_AT_NO_BITS / 2**bits)
        if (
            len(sample) != len(recorded.embeddings)
            or math.dist(sample, recorded.embeddings) > tolerance
        ):
            return self
        return replace(Identity(**asdict(recorded)), layers=self.layers, width=self.width)


def _sample(table: StoredTensor, vocab_size: int) -> list[float]:
    return embedding_sample(table.rows(sampled_ids(vocab_size)))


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
