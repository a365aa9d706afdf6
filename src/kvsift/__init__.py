"""Decide which tokens deserve KV-cache memory.

The names in `__all__` are the public interface. Of submodules, only `harness` and `vllm` are.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvsift.engine.stats import Stats as Stats
    from kvsift.errors import KvsiftError as KvsiftError
    from kvsift.eviction.graphkv import GraphKV as GraphKV
    from kvsift.eviction.scorer import Layer as Layer
    from kvsift.eviction.scorer import Scorer as Scorer
    from kvsift.eviction.scorers import CAKE as CAKE
    from kvsift.eviction.scorers import H2O as H2O
    from kvsift.eviction.scorers import TOVA as TOVA
    from kvsift.eviction.scorers import ExpectedAttention as ExpectedAttention
    from kvsift.eviction.scorers import KeyDiff as KeyDiff
    from kvsift.eviction.scorers import KNorm as KNorm
    from kvsift.eviction.scorers import KVzip as KVzip
    from kvsift.eviction.scorers import Linger as Linger
    from kvsift.eviction.scorers import PyramidKV as PyramidKV
    from kvsift.eviction.scorers import Random as Random
    from kvsift.eviction.scorers import Recital as Recital
    from kvsift.eviction.scorers import SnapKV as SnapKV
    from kvsift.eviction.scorers import Streaming as Streaming
    from kvsift.eviction.scorers import Trail as Trail
    from kvsift.eviction.unequal import AdaKV as AdaKV
    from kvsift.eviction.unequal import Global as Global
    from kvsift.integrations.transformers.cache import Cache as Cache
    from kvsift.integrations.transformers.sift import sift as sift
    from kvsift.reader.answer import Answer as Answer
    from kvsift.reader.chat import Chat as Chat
    from kvsift.reader.document import Document as Document
    from kvsift.reader.reader import Reader as Reader
    from kvsift.repeat.methods import PartRep as PartRep
    from kvsift.repeat.rewrite import rewrite as rewrite

_EXPORTS = {
    "errors": ("KvsiftError",),
    "integrations.transformers.cache": ("Cache",),
    "engine.stats": ("Stats",),
    "integrations.transformers.sift": ("sift",),
    "eviction.graphkv": ("GraphKV",),
    "eviction.scorer": ("Layer", "Scorer"),
    "eviction.scorers": (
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
        "Linger",
        "Trail",
        "Recital",
    ),
    "eviction.unequal": ("AdaKV", "Global"),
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
