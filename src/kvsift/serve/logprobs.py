"""Aligns log-probabilities with an answer's text, and formats them for chats and completions."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvsift.models.capture import Logprobs
from kvsift.protocol.bodies import Json
from kvsift.text.output_stream import OutputStream
from kvsift.text.tokenizer import token_text

_MIN_LOGPROB = -9999.0  # OpenAI reports this for a probability of 0, since JSON has no infinity.
_BYTE_OF = {symbol: byte for byte, symbol in bytes_to_unicode().items()}


class TokenLogprobs(NamedTuple):
    logprobs: Logprobs
    text: str | None = None
    """What the token adds to the answer. None stands for the token's own spelling."""
    keeps_token_bytes: bool = True
    """Whether to report the token's bytes, rather than those of `text`."""


class TextLogprobs:
    """Picks the tokens that spell a stream's text, and trims those that lie partly outside it.

    That leaves out reasoning, calls, delimiters, the stop text and the end marker.
    """

    def __init__(self, stream: OutputStream, special_tokens: Collection[int]) -> None:
        self._stream, self._special_tokens = stream, special_tokens
        self._written: list[Logprobs] = []
        self._covered = 0  # How many characters of the text have been accounted for.

    def put(self, latest: Logprobs, is_last: bool) -> list[TokenLogprobs]:
        """Takes the token that the stream has just read, and returns those that are now settled."""
        self._written.append(latest)
        text, origins, ends = self._stream.text, self._stream.origins, self._stream.token_ends
        settled: list[TokenLogprobs] = []
        while (start := self._covered) < len(text):
            last = bisect_right(ends, origins[start])
            stop = bisect_left(origins, ends[last], start, len(text))
            if stop == len(text) and origins[stop - 1] + 1 < ends[last] and not is_last:
                break  # The rest of this token is held back, and may yet be sent.
            # A character's first bytes may be in earlier tokens, which added no text.
            before = ends[last - 1] if last else 0
            first = bisect_left(ends, before) + 1 if before else 0
            group = self._written[first : last + 1]
            ordinary = [t for t in group if t.token not in self._special_tokens]
            *leading, final = ordinary or group[-1:]
            is_whole = stop - start == ends[last] - before
            # A lone token's bytes are those of its text, unless they make no character.
            keeps_bytes = is_whole and (bool(leading) or "\ufffd" in text[start:stop])
            settled += [TokenLogprobs(token, "", keeps_bytes) for token in leading]
            settled.append(TokenLogprobs(final, text[start:stop], keeps_bytes))
            self._covered = stop
        return settled


class LogprobsFormatter:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        dummy_prefix = tokenizer.encode("a", add_special_tokens=False)
        self.text = lru_cache(2**16)(partial(token_text, tokenizer, dummy_prefix))

    def for_chat(self, items: list[TokenLogprobs]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, data = self.text(token), self._bytes(token)
            return {"token": text, "logprob": _finite(logprob), "bytes": data}

        content = []
        for item in items:
            token, logprob, top = item.logprobs
            chosen = entry(token, logprob) | {"token": self._spelling(item)}
            if not item.keeps_token_bytes:
                chosen["bytes"] = list(chosen["token"].encode())
            content.append(chosen | {"top_logprobs": [entry(*other) for other in top]})
        return {"content": content, "refusal": None}

    def for_completion(
        self, items: list[TokenLogprobs], offset: int, first: int | None = None
    ) -> Json:
        """Returns a completion's `logprobs`. `first`, an echoed prompt's first token, has none."""
        tokens = list(map(self._spelling, items))
        scores: list[float | None] = [_finite(item.logprobs.logprob) for item in items]
        tops: list[Json | None] = list(map(self._top, items))
        if first is not None:
            tokens.insert(0, self._tokenizer.decode([first]))
            scores, tops = [None, *scores], [None, *tops]
        return {
            "tokens": tokens,
            "token_logprobs": scores,
            "top_logprobs": tops,
            "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
        }

    def _spelling(self, item: TokenLogprobs) -> str:
        return self.text(item.logprobs.token) if item.text is None else item.text

    def _top(self, item: TokenLogprobs) -> Json:
        chosen, top = item.logprobs, dict[str, float]()
        for token, logprob in [*chosen.top, (chosen.token, chosen.logprob)]:
            text = self._spelling(item) if token == chosen.token else self.text(token)
            top.setdefault(text, _finite(logprob))  # For equal texts, the likelier token stays.
        return top

    def _bytes(self, token: int) -> list[int]:
        if "\ufffd" not in (text := self.text(token)):
            return list(text.encode())
        # The token is part of a character, spelled by byte fallback or the byte-level alphabet.
        symbol = self._tokenizer.convert_ids_to_tokens(token)
        if symbol.startswith("<0x"):
            return [int(symbol[1:-1], 16)]
        is_byte_level = _BYTE_OF.keys() >= set(symbol)
        return [_BYTE_OF[char] for char in symbol] if is_byte_level else list(text.encode())


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
