"""Log-probabilities in OpenAI's two forms."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvsift.models.capture import Logprobs
from kvsift.serve.bodies import Json
from kvsift.text.output_stream import OutputStream

_LEAST = -9999.0  # As OpenAI reports a token with no chance. JSON has no infinity.
_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class Scored(NamedTuple):
    logprobs: Logprobs
    text: str | None = None
    """What the token adds to the answer. None stands for the token's own spelling."""
    keeps_its_bytes: bool = True
    """If not, its bytes are those of `text`."""


class TextScores:
    """Picks the tokens that spell a stream's text, and cuts those that lie partly outside it.

    That leaves out reasoning, calls, delimiters, the stop text and the end marker.
    """

    def __init__(self, stream: OutputStream, special_tokens: Collection[int]) -> None:
        self._stream, self._special_tokens = stream, special_tokens
        self._written: list[Logprobs] = []
        self._scored = 0  # How many characters of the text have been accounted for.

    def put(self, latest: Logprobs, is_last: bool) -> list[Scored]:
        """Takes the token that the stream has just read, and returns those that are now settled."""
        self._written.append(latest)
        text, origins, ends = self._stream.text, self._stream.origins, self._stream.token_ends
        settled: list[Scored] = []
        while (start := self._scored) < len(text):
            last = bisect_right(ends, origins[start])
            stop = bisect_left(origins, ends[last], start, len(text))
            if stop == len(text) and origins[stop - 1] + 1 < ends[last] and not is_last:
                break  # The rest of this token is held back, and may yet be sent.
            # The tokens just before it that completed no character hold its first bytes.
            before = ends[last - 1] if last else 0
            first = bisect_left(ends, before) + 1 if before else 0
            group = self._written[first : last + 1]
            *leading, final = [t for t in group if t.token not in self._special_tokens] or group[
                -1:
            ]
            is_whole = stop - start == ends[last] - before
            # A lone token's bytes are those of its text, unless they make no character.
            keeps_bytes = is_whole and (bool(leading) or "\ufffd" in text[start:stop])
            settled += [Scored(token, "", keeps_bytes) for token in leading]
            settled.append(Scored(final, text[start:stop], keeps_bytes))
            self._scored = stop
        return settled


class TokenScores:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self.text = lru_cache(2**16)(self._text)

    def in_chat(self, found: list[Scored]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {
                "token": self.text(token),
                "logprob": _finite(logprob),
                "bytes": self._bytes(token),
            }

        content = []
        for scored in found:
            token, logprob, top = scored.logprobs
            chosen = entry(token, logprob) | {"token": self._spelling(scored)}
            if not scored.keeps_its_bytes:
                chosen["bytes"] = list(chosen["token"].encode())
            content.append(chosen | {"top_logprobs": [entry(*other) for other in top]})
        return {"content": content, "refusal": None}

    def in_completion(self, found: list[Scored], offset: int, first: int | None = None) -> Json:
        """The `first` token of a prompt comes before `found`, and has no log-probability."""
        tokens = list(map(self._spelling, found))
        scores: list[float | None] = [_finite(scored.logprobs.logprob) for scored in found]
        tops: list[Json | None] = list(map(self._top, found))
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

    def _spelling(self, scored: Scored) -> str:
        return self.text(scored.logprobs.token) if scored.text is None else scored.text

    def _top(self, scored: Scored) -> Json:
        chosen, top = scored.logprobs, dict[str, float]()
        for token, logprob in [*chosen.top, (chosen.token, chosen.logprob)]:
            text = self._spelling(scored) if token == chosen.token else self.text(token)
            top.setdefault(text, _finite(logprob))  # Of two that read alike, the likelier stays.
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
