"""Tokenizers that need converting before kvsift can build prompts with them."""

from functools import cache
from pathlib import Path
from typing import Any

from kvsift.errors import KvsiftError


def with_markers(tokenizer: Any) -> Any:
    """mistral-common's tokenizer has no chat template, and reads no marker from text."""
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    return _converted(tokenizer._tokenizer_path)


@cache
def _converted(path: Path) -> Any:
    from transformers.integrations.mistral import convert_tekken_tokenizer

    if path.suffix != ".json":
        raise KvsiftError("Load this tokenizer with mistral_format=False.")
    return convert_tekken_tokenizer(str(path))
