"""The built-in scorers, one to a file."""

from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers.auto import Auto
from kvsift.eviction.scorers.cake import CAKE
from kvsift.eviction.scorers.expected_attention import ExpectedAttention
from kvsift.eviction.scorers.h2o import H2O
from kvsift.eviction.scorers.hunch import Hunch
from kvsift.eviction.scorers.keydiff import KeyDiff
from kvsift.eviction.scorers.knorm import KNorm
from kvsift.eviction.scorers.kvzip import KVzip
from kvsift.eviction.scorers.linger import Linger
from kvsift.eviction.scorers.pyramidkv import PyramidKV
from kvsift.eviction.scorers.random import Random
from kvsift.eviction.scorers.recital import Recital
from kvsift.eviction.scorers.snapkv import SnapKV
from kvsift.eviction.scorers.streaming import Streaming
from kvsift.eviction.scorers.tova import TOVA
from kvsift.eviction.scorers.trail import Trail

BUILT_IN: dict[str, type[Scorer]] = {
    "auto": Auto,
    "linger": Linger,
    "trail": Trail,
    "recital": Recital,
    "hunch": Hunch,
    "snapkv": SnapKV,
    "pyramidkv": PyramidKV,
    "h2o": H2O,
    "knorm": KNorm,
    "cake": CAKE,
    "tova": TOVA,
    "keydiff": KeyDiff,
    "expected-attention": ExpectedAttention,
    "kvzip": KVzip,
    "streaming": Streaming,
    "random": Random,
}
