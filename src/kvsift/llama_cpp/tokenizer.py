"""A GGUF file's own tokenizer and chat template, with the interface of transformers' tokenizers."""

import ctypes
import re
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from tokenizers import AddedToken
from transformers.utils.chat_template_utils import render_jinja_template

from kvsift.errors import KvsiftError
from kvsift.llama_cpp.gguf import GgufFile
from kvsift.llama_cpp.library import api

# Some pre-tokenisers recurse for each character of a word, and overflow the stack on a long one.
LONGEST_WORD = 4096
_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")
_LAST_WORD_END = re.compile(r"(?s).*\w(?=\W)")
_SPECIAL = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _SPECIAL | api.LLAMA_TOKEN_ATTR_USER_DEFINED
_ORDINARY = api.LLAMA_TOKEN_ATTR_NORMAL | api.LLAMA_TOKEN_ATTR_BYTE


class GgufTokenizer:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._vocabulary = file, file.vocabulary
        self._size: int = api.llama_vocab_n_tokens(self._vocabulary)
        kinds = [api.llama_vocab_get_attr(self._vocabulary, id) for id in range(self._size)]
        control = file.control_tokens
        self.added_tokens_decoder = {
            id: AddedToken(text, special=bool(kind & _SPECIAL) or id in control)
            for id, kind in enumerate(kinds)
            if kind & _ADDED and (text := self.convert_ids_to_tokens(id))
        }
        added = self.added_tokens_decoder
        self._added_ids = {token.content: id for id, token in added.items()}
        self._special_ids = {id for id, token in added.items() if token.special}
        self.all_special_tokens = [added[id].content for id in sorted(self._special_ids)]
        self.vocab_size = 1 + max((id for id, k in enumerate(kinds) if k & _ORDINARY), default=0)
        """The size of the vocabulary without the tokens added after it, as far as that shows."""
        first, last = api.llama_vocab_bos(self._vocabulary), api.llama_vocab_eos(self._vocabulary)
        self.bos_token_id: int | None = first if first >= 0 else None
        self.eos_token_id: int | None = last if last >= 0 else None
        self.chat_template: str | dict[str, str] | None = file.metadata.get(
            "tokenizer.chat_template"
        )
        if for_tools := file.metadata.get("tokenizer.chat_template.tool_use"):
            self.chat_template = {"default": self.chat_template or for_tools, "tool_use": for_tools}
        self.token_bytes = cache(self._token_bytes)
        self._adds_a_space = b"".join(map(self.token_bytes, self.encode("a", False)))[:1] == b" "

    def __len__(self) -> int:
        return self._size

    @cached_property
    def stop_tokens(self) -> list[int]:
        return [id for id in range(self._size) if api.llama_vocab_is_eog(self._vocabulary, id)]

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        ids = []
        for piece in self._pieces(text):
            data = piece.encode(errors="replace")
            # A byte is at most a token, except that SentencePiece spells a space in three.
            tokens = (ctypes.c_int32 * (3 * len(data) + 8))()
            count = api.llama_tokenize(
                self._vocabulary, data, len(data), tokens, len(tokens), False, True
            )
            if count < 0:
                raise KvsiftError("llama.cpp could not tokenise this text.")
            ids += tokens[:count]
        first = self.bos_token_id
        if add_special_tokens and self._adds_bos and first is not None and ids[:1] != [first]:
            ids.insert(0, first)
        return ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **_: Any) -> str:
        # `llama_detokenize` would remove the space before punctuation, in some vocabularies.
        shown = [id for id in ids if not (skip_special_tokens and id in self._special_ids)]
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self._adds_a_space else text

    def convert_ids_to_tokens(self, id: int) -> str:
        return api.llama_vocab_get_text(self._vocabulary, self._known(id)).decode(errors="replace")

    def convert_tokens_to_ids(self, added_tokens: list[str]) -> list[int]:
        return [self._added_ids[token] for token in added_tokens]

    def get_chat_template(self, tools: Any = None) -> str:
        template = self.chat_template or ""
        return (
            template["tool_use" if tools else "default"] if isinstance(template, dict) else template
        )

    def apply_chat_template(
        self,
        messages: Any,
        chat_template: str | None = None,
        tokenize: bool = False,
        **options: Any,
    ) -> str:
        """Renders the template as transformers does. llama.cpp's own function is not Jinja."""
        first, last = (
            "" if id is None else self.convert_ids_to_tokens(id)
            for id in (self.bos_token_id, self.eos_token_id)
        )
        template = chat_template or self.get_chat_template(options.get("tools"))
        options = {"bos_token": first, "eos_token": last} | options
        text = render_jinja_template([messages], chat_template=template, **options)[0][0]
        # A file that asks for a BOS token gets exactly one, whether or not its template has it.
        return first + text.removeprefix(first) if self._adds_bos else text

    @property
    def _adds_bos(self) -> bool:
        return api.llama_vocab_get_add_bos(self._vocabulary)

    def _token_bytes(self, id: int) -> bytes:
        id = self._known(id)
        size = -api.llama_token_to_piece(self._vocabulary, id, None, 0, 0, True)
        buffer = ctypes.create_string_buffer(size)
        api.llama_token_to_piece(self._vocabulary, id, buffer, size, 0, True)
        return buffer.raw

    def _known(self, id: int) -> int:
        if not 0 <= id < self._size:  # llama.cpp would abort.
            raise KvsiftError(f"There is no token {id}: the model has {self._size:,}.")
        return id

    def _pieces(self, text: str) -> Iterator[str]:
        """Yields the text whole, but for a split in each stretch that could be one long word."""
        start = 0
        # SentencePiece has no pre-tokeniser, and would add a space to each piece.
        if api.llama_vocab_type(self._vocabulary) == api.LLAMA_VOCAB_TYPE_BPE:
            word = 0
            while len(text) - word > LONGEST_WORD:
                limit = word + LONGEST_WORD
                if between := _BETWEEN_WORDS.search(text, word + LONGEST_WORD // 2, limit):
                    word = between.start()
                    continue
                word = self._split_before(text, limit)
                yield text[start:word]
                start = word
        yield text[start:]

    def _split_before(self, text: str, limit: int) -> int:
        """Returns a place shortly before `limit`, at a word's end if it can, and in no marker."""
        earliest = limit - LONGEST_WORD // 4
        word_end = _LAST_WORD_END.match(text, earliest, limit)
        place = word_end.end() if word_end else limit
        starts = (
            text.find(marker, place - len(marker) + 1, place + len(marker) - 1)
            for marker in self._added_ids
            if len(marker) < LONGEST_WORD // 4
        )
        return min((start for start in starts if start > 0), default=place)
