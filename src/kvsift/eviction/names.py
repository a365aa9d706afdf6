"""Parses and prints the text that names a policy, such as `graphkv(rounds=2):snapkv(window=64)`."""

import inspect
import re
from collections.abc import Callable

from kvsift.errors import KvsiftError, require_choice
from kvsift.eviction.graphkv import GraphKV
from kvsift.eviction.scorer import Refined, Scorer, as_scorer
from kvsift.eviction.scorers import BUILT_IN
from kvsift.eviction.spelling import OPTIONS, unwrapped
from kvsift.eviction.unequal import AdaKV, Even, Global
from kvsift.io import own_code
from kvsift.io.option_text import build

LARGEST_REQUESTED_OPTION = 256  # A scorer's work and memory grow with its window and kernel.

_MAX_WRAPPERS = 64
_WRAPPERS: dict[str, type[Scorer]] = {
    "graphkv": GraphKV,
    "ada": AdaKV,
    "global": Global,
    "even": Even,
}
_SCORER = re.compile(rf"\s*(?P<name>[\w.:-]+){OPTIONS}")


def parse_policy(text: str) -> Scorer | None:
    """Builds the scorer that `text` names. `full` gives None."""
    return _parsed(text, _find)


def built_in_policy(text: str) -> Scorer | None:
    """Parses a policy from a file or a request, which must not cause any import."""

    def find(_: str, name: str) -> object:
        require_choice("policy", name.lower(), ["full", *BUILT_IN])
        return BUILT_IN.get(name.lower())

    return _parsed(text, find)


def requested_policy(text: str) -> Scorer | None:
    """Parses a client's policy, which may neither import anything nor ask for unbounded work."""
    scorer = built_in_policy(text)
    numbers = re.findall(r"(?<!seed)=(\d[\d.e+-]*)", policy_text(scorer) or "")
    if any(float(number) > LARGEST_REQUESTED_OPTION for number in numbers):
        raise KvsiftError(
            f"A request may set a policy's options to at most {LARGEST_REQUESTED_OPTION}."
        )
    return scorer


def policy_text(scorer: Scorer | None, spells_defaults: bool = True) -> str | None:
    """Returns a scorer's text, or None if it is not built in."""
    if scorer is None:
        return "full"
    name = {kind: name for name, kind in (BUILT_IN | _WRAPPERS).items()}.get(type(scorer))
    if name is None:
        return None
    defaults = {n: p.default for n, p in inspect.signature(type(scorer)).parameters.items()}
    options = {n: getattr(scorer, n) for n in defaults}
    if not spells_defaults:
        options = {n: value for n, value in options.items() if value != defaults[n]}
        # An option whose default is None was filled in by the scorer, unless the user set it.
        unfilled = {n: value for n, value in options.items() if defaults[n] is not None}
        options = unfilled if type(scorer)(**unfilled) == scorer else options
    base = options.pop("base", None)
    text = name + (f"({','.join(f'{n}={v}' for n, v in options.items())})" if options else "")
    if base is None:
        return text
    return (inner := policy_text(base, spells_defaults)) and f"{text}:{inner}"


def _parsed(text: str, find: Callable[[str, str], object]) -> Scorer | None:
    if text.count(":") > _MAX_WRAPPERS:
        raise KvsiftError(f"A policy may have at most {_MAX_WRAPPERS} wrappers.")
    if text.strip().lower() == "full":
        return None
    if wrapped := unwrapped(text):
        name, base = wrapped.name, wrapped.base and _parsed(wrapped.base, find)
        if not base:
            raise KvsiftError(f"{name} needs a scorer to refine, as in '{name}:snapkv'.")
        if wrapped.is_built_in:
            return build(name, _WRAPPERS[name], wrapped.options, base=base)
        source = find("refinement", name)
        return Refined(base, own_code.with_options(name, source, wrapped.options, arguments=2))
    plain = _SCORER.fullmatch(text)
    if plain is None:
        raise KvsiftError(
            f"Cannot read the policy {text!r}. Write it as 'snapkv', 'graphkv:snapkv' or "
            "'graphkv(rounds=2):snapkv(window=64,kernel=5)'."
        )
    name, source = plain["name"], find("scorer", plain["name"])
    if isinstance(source, type) and issubclass(source, Scorer):
        return build(name, source, plain["options"])
    return build(name, lambda: as_scorer(source), plain["options"])


def _find(kind: str, name: str) -> object:
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    names = ["full", *BUILT_IN, *sorted(own_code.installed(kind))]
    if not own_code.is_import_path(name):
        require_choice("policy", name, names)
    try:
        return own_code.imported(kind, name)
    except KvsiftError as error:
        # A module that does not exist, before a known scorer, is likely a misspelt wrapper.
        module, _, attribute = name.rpartition(":")
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and cause.name == module and attribute in names:
            require_choice("policy", name, [f"{wrapper}:{attribute}" for wrapper in _WRAPPERS])
        raise
