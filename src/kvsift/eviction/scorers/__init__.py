"""The built-in scorers, by the names that a policy gives them."""

from kvsift.eviction.scorer import Scorer
from kvsift.eviction.scorers.auto import Auto, Hunch, Linger, Recital, Trail
from kvsift.eviction.scorers.published import (
    CAKE,
    H2O,
    TOVA,
    ExpectedAttention,
    KeyDiff,
    KNorm,
    KVzip,
    PyramidKV,
    Random,
    SnapKV,
    Streaming,
)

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
