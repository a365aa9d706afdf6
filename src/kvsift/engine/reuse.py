"""What a later turn continues from."""

from typing import Literal, get_args

from kvsift.errors import require_choice

Reuse = Literal["wide", "cut", "none"]
"""The cache from before the answer's own cut, the one after it, or nothing.

The first two differ only under a policy that cuts late.
"""


def require_reuse(reuse: str) -> None:
    require_choice("kind of reuse", reuse, get_args(Reuse))
