"""Takes a policy's text apart, without importing torch or any code that it names."""

import re
from typing import NamedTuple

from kvsift.io import own_code

DEFAULT_COEFFICIENT = 0.1
GRAPHKV_READING = f"coefficient={DEFAULT_COEFFICIENT}"
"""The options that `graphkv` stands for, when it names no `combine` and no `coefficient`."""
FIRST_GRAPHKV_READING = "combine=product"
"""What it stands for in older files, which do not record that."""

OPTIONS = r"\s*(?:\((?P<options>[^()]*)\))?\s*"
_BUILT_IN = re.compile(rf"(?i)\s*(?P<name>graphkv|ada|global|even){OPTIONS}(?::(?P<base>.*))?")
_SHORT_NAME = re.compile(rf"\s*(?P<name>[\w-]+){OPTIONS}:(?P<base>.*)")
_IMPORT_PATH = re.compile(rf"\s*(?P<name>[\w.]+:[\w.]+){OPTIONS}:(?P<base>.*)")


class Wrapped(NamedTuple):
    """The outermost wrapper of a policy, and the text of what it wraps."""

    name: str
    options: str | None
    base: str | None
    is_built_in: bool

    @property
    def changes_scores(self) -> bool:
        """Whether it is a refinement. The other wrappers only divide the budget differently."""
        return self.name == "graphkv" or not self.is_built_in


def unwrapped(policy: str) -> Wrapped | None:
    """Returns None if the policy is a plain scorer."""
    if match := _BUILT_IN.fullmatch(policy):
        return Wrapped(match["name"].lower(), match["options"], match["base"], is_built_in=True)
    match = _SHORT_NAME.fullmatch(policy)
    if not (match and match["name"] in own_code.installed("refinement")):
        match = _IMPORT_PATH.fullmatch(policy)
    if match is None:
        return None
    return Wrapped(match["name"], match["options"], match["base"], is_built_in=False)


def unrefined(policy: str) -> str | None:
    """Returns the policy without its outermost refinement, or None if it has none."""
    wrapped = unwrapped(policy)
    if not (wrapped and wrapped.base):
        return None
    if wrapped.changes_scores:
        return wrapped.base.strip()
    inner = unrefined(wrapped.base)
    return inner and policy.removesuffix(wrapped.base) + inner


def with_graphkv_reading(policy: str, reading: str) -> str:
    """Returns the policy with the options `reading` in each `graphkv` that has no reading."""
    wrapped = unwrapped(policy)
    if not (wrapped and wrapped.base):
        return policy
    wrapper, options = policy.removesuffix(wrapped.base), (wrapped.options or "").strip(" ,")
    if wrapped.name == "graphkv" and not re.search(r"\b(combine|coefficient)\b", options):
        wrapper = f"graphkv({','.join(filter(None, (reading, options)))}):"
    return wrapper + with_graphkv_reading(wrapped.base, reading)


def with_auto_as(policy: str, scorer: str) -> str:
    """Returns the policy with `scorer` in the place of `auto`, alone or behind wrappers."""
    wrapped = unwrapped(policy)
    if wrapped and wrapped.base:
        return policy.removesuffix(wrapped.base) + with_auto_as(wrapped.base, scorer)
    return scorer if policy.strip().lower().removesuffix("()") == "auto" else policy
