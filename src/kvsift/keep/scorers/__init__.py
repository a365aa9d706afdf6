"""The base scorers, one to a file."""

from kvsift.keep.scorer import Scorer
from kvsift.keep.scorers.auto import Auto
from kvsift.keep.scorers.cake import CAKE
from kvsift.keep.scorers.expected_attention import ExpectedAttention
from kvsift.keep.scorers.h2o import H2O
from kvsift.keep.scorers.keydiff import KeyDiff
from kvsift.keep.scorers.knorm import KNorm
from kvsift.keep.scorers.kvzip import KVzip
from kvsift.keep.scorers.pyramidkv import PyramidKV
from kvsift.keep.scorers.random import Random
from kvsift.keep.scorers.recital import Recital
from kvsift.keep.scorers.snapkv import SnapKV
from kvsift.keep.scorers.streaming import Streaming
from kvsift.keep.scorers.tova import TOVA
from kvsift.keep.scorers.trail import Trail

BUILT_IN: dict[str, type[Scorer]] = {
    "auto": Auto,
    "trail": Trail,
    "recital": Recital,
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
