"""Log-probabilities in OpenAI's two forms."""

from functools import lru_cache
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvsift.models.logprobs import Logprobs
from kvsift.serve.protocol import Json

_LEAST = -9999.0  # As OpenAI reports a token with no chance. JSON has no infinity.
_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class TokenScores:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self.text = lru_cache(2**16)(self._text)

    def in_chat(self, found: list[Logprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self.text(token),
                "logprob": _finite(logprob),
                "bytes": self._bytes(token),
            }

        content = [
            entry(own.token, own.logprob) | {"top_logprobs": [entry(*each) for each in own.top]}
            for own in found
        ]
        return {"content": content, "refusal": None}

    def in_completion(self, found: list[Logprobs], offset: int, first: int | None = None) -> Json:
        """The `first` token of a prompt comes before `found`, and has no log-probability."""
        tokens = [self.text(own.token) for own in found]
        scores: list[float | None] = [_finite(own.logprob) for own in found]
        tops: list[Json | None] = [self._top(own) for own in found]
        if first is not None:
            tokens, scores, tops = (
                [self._tokenizer.decode([first]), *tokens],
                [None, *scores],
                [None, *tops],
            )
        offsets = []
        for text in tokens:
            offsets.append(offset)
            offset += len(text)
        return {
            "tokens": tokens,
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _top(self, own: Logprobs) -> Json:
        top: Json = {}
        for token, logprob in [*own.top, (own.token, own.logprob)]:
            top.setdefault(
                self.text(token), _finite(logprob)
            )  # Of two that read alike, the likelier.
        return top

    def _text(self, token: int) -> str:
        """Behind another token, since SentencePiece drops a first token's space."""
        alone, together = (
            self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._lead, [*self._lead, token])
        )
        return together[len(alone) :]

    def _bytes(self, token: int) -> list[int]:
        if "\ufffd" not in (text := self.text(token)):
            return list(text.encode())
        # Part of a character, spelled by byte fallback or in the byte-level alphabet.
        symbol = self._tokenizer.convert_ids_to_tokens(token)
        if symbol.startswith("<0x"):
            return [int(symbol[1:-1], 16)]
        return (
            [_BYTE_OF[own] for own in symbol]
            if _BYTE_OF.keys() >= set(symbol)
            else list(text.encode())
        )


def _finite(logprob: float) -> float:
    return logprob if logprob > _LEAST else _LEAST
