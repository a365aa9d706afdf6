"""Decide which tokens deserve KV-cache memory.

The names in `__all__` are the public interface. Submodules are private, but for `harness`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvsift.errors import KvsiftError as KvsiftError
    from kvsift.hf.cache import Cache as Cache
    from kvsift.hf.cache import Stats as Stats
    from kvsift.hf.sift import sift as sift
    from kvsift.keep.graphkv import GraphKV as GraphKV
    from kvsift.keep.scorer import Layer as Layer
    from kvsift.keep.scorer import Scorer as Scorer
    from kvsift.keep.scorers import CAKE as CAKE
    from kvsift.keep.scorers import H2O as H2O
    from kvsift.keep.scorers import TOVA as TOVA
    from kvsift.keep.scorers import ExpectedAttention as ExpectedAttention
    from kvsift.keep.scorers import KeyDiff as KeyDiff
    from kvsift.keep.scorers import KNorm as KNorm
    from kvsift.keep.scorers import KVzip as KVzip
    from kvsift.keep.scorers import PyramidKV as PyramidKV
    from kvsift.keep.scorers import Random as Random
    from kvsift.keep.scorers import Recital as Recital
    from kvsift.keep.scorers import SnapKV as SnapKV
    from kvsift.keep.scorers import Streaming as Streaming
    from kvsift.keep.scorers import Trail as Trail
    from kvsift.keep.unequal import AdaKV as AdaKV
    from kvsift.keep.unequal import Global as Global
    from kvsift.reader.answer import Answer as Answer
    from kvsift.reader.chat import Chat as Chat
    from kvsift.reader.document import Document as Document
    from kvsift.reader.reader import Reader as Reader
    from kvsift.repeat.methods import PartRep as PartRep
    from kvsift.repeat.rewrite import rewrite as rewrite

_EXPORTS = {
    "errors": ("KvsiftError",),
    "hf.cache": ("Cache", "Stats"),
    "hf.sift": ("sift",),
    "keep.graphkv": ("GraphKV",),
    "keep.scorer": ("Layer", "Scorer"),
    "keep.scorers": (
        "CAKE",
        "H2O",
        "KNorm",
        "PyramidKV",
        "Random",
        "SnapKV",
        "Streaming",
        "TOVA",
        "KeyDiff",
        "KVzip",
        "ExpectedAttention",
        "Trail",
        "Recital",
    ),
    "keep.unequal": ("AdaKV", "Global"),
    "reader.answer": ("Answer",),
    "reader.chat": ("Chat",),
    "reader.document": ("Document",),
    "reader.reader": ("Reader",),
    "repeat.methods": ("PartRep",),
    "repeat.rewrite": ("rewrite",),
}

if not TYPE_CHECKING:
    __all__ = [name for names in _EXPORTS.values() for name in names]

    def __getattr__(name: str) -> Any:
        # Imported on first use, so that `kvsift --help` does not wait for torch.
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"kvsift.{module}"), name)
        raise AttributeError(f"module 'kvsift' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
