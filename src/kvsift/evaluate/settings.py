"""A setting is one policy, budget, repetition and mode. Parses the options that list them."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from kvsift.errors import KvsiftError
from kvsift.eviction.names import parse_policy
from kvsift.eviction.options import DEFAULT_BUDGET, PLAIN, Mode
from kvsift.eviction.policy import DEFAULT_POLICY
from kvsift.eviction.spelling import GRAPHKV_READING, unrefined, with_graphkv_reading
from kvsift.reader.plan import Plan
from kvsift.repeat.methods import parse_method

_BRACKETS = r"""\((?:=\s*"[^"]*"|=\s*'[^']*'|\([^()]*\)|[^()])*\)"""
_ITEM = re.compile(rf"(?:{_BRACKETS}|[^,])+")
_ALTERNATIVES = re.compile(r"""=\s*(?:"[^"]*"|'[^']*'|(?P<values>[^,()|]*(?:\|[^,()|]*)+))""")
_PICKER = re.compile(rf"(?P<method>[\w-]+\s*(?:{_BRACKETS})?)@(?P<picker>.+)", re.DOTALL)
_SPACES = re.compile(r"""("[^"]*"|'[^']*')|\s*([(),=])\s*""")


@dataclass(frozen=True)
class Setting:
    policy: str = "full"
    budget: str | None = None
    repeat: str = "none"
    mode: Mode = PLAIN
    graphkv: str = GRAPHKV_READING
    """The options that `graphkv` stands for. A run keeps those that it began with."""

    @property
    def label(self) -> str:
        eviction = "" if self.budget is None else f"{self.policy}@{self.budget}"
        repetition = "" if self.repeat == "none" else f"repeat:{self.repeat}"
        options = [f"{name}={getattr(self.mode, name)}".lower() for name in self.mode.in_use]
        label = f"{eviction} {repetition}".strip() or "full"
        return f"{label} with({','.join(options)})" if options else label

    @property
    def picker(self) -> str | None:
        """The name of another model, whose selector picks the tokens to repeat."""
        return match["picker"] if (match := _PICKER.fullmatch(self.repeat)) else None

    @cached_property
    def plan(self) -> Plan:
        match = _PICKER.fullmatch(self.repeat)
        method = match["method"] if match else self.repeat
        plan = Plan.of(
            with_graphkv_reading(self.policy, self.graphkv), self.budget, method, self.mode
        )
        if match and not plan.method.partrep:
            raise KvsiftError(f"Only partrep can have another model pick, not {self.repeat!r}.")
        return plan

    def __reduce__(self) -> tuple[type, tuple[str, str | None, str, Mode, str]]:
        # A worker builds its own scorer.
        return Setting, (self.policy, self.budget, self.repeat, self.mode, self.graphkv)


FULL = Setting()


def listed(texts: Sequence[str]) -> list[str]:
    """Splits and expands lists, so that `a,b(n=1|2)` gives `a`, `b(n=1)` and `b(n=2)`."""
    items = [item.strip() for text in texts for item in _ITEM.findall(text) if item.strip()]
    tidy = (_SPACES.sub(lambda match: match[1] or match[2], item) for item in items)
    return list(dict.fromkeys(variant for item in tidy for variant in _alternatives(item)))


def _alternatives(item: str) -> list[str]:
    match = next((match for match in _ALTERNATIVES.finditer(item) if match["values"]), None)
    if match is None:
        return [item]
    before, after = item[: match.start("values")], item[match.end() :]
    values = [value.strip() for value in match["values"].split("|")]
    return [variant for value in values for variant in _alternatives(before + value + after)]


def with_bases(policies: Sequence[str]) -> list[str]:
    """Lists the policies, with each refinement's base before it, so the two can be compared."""

    def chain(policy: str) -> list[str]:
        return [*chain(base), policy] if (base := unrefined(policy)) else [policy]

    for policy in (policies := listed(policies)):
        parse_policy(policy)  # This refuses an invalid one, whose chain could be of any length.
    return [member for policy in policies for member in chain(policy)]


def modes(
    chunks: Sequence[str], cache_bits: Sequence[str], hold: bool, renumber: bool = False
) -> list[Mode]:
    def numbers(option: str, texts: Sequence[str]) -> list[int | None]:
        items = listed(texts) or ["none"]
        if invalid := [item for item in items if not (item.isdecimal() or item == "none")]:
            raise KvsiftError(f"{option} takes whole numbers or none, not {invalid[0]!r}.")
        return [None if item == "none" else int(item) for item in items]

    pairs = product(numbers("--chunk", chunks), numbers("--cache-bits", cache_bits))
    return [
        Mode(chunk=chunk, cache_bits=bits, hold=hold, renumber=renumber) for chunk, bits in pairs
    ]


def sweep(
    policies: Sequence[str],
    budgets: Sequence[str],
    repeats: Sequence[str],
    modes: Sequence[Mode] = (PLAIN,),
    graphkv: str = GRAPHKV_READING,
) -> list[Setting]:
    """Returns the full cache's setting, then every combination. Refuses an invalid one."""
    policies, budgets, repeats = map(listed, (policies, budgets, repeats))
    policies = policies or ["full" if repeats and not budgets else DEFAULT_POLICY]
    settings = [FULL]
    repeats, budgets = repeats or ["none"], budgets or [str(DEFAULT_BUDGET)]
    for repeat, policy, budget, mode in product(repeats, policies, budgets, modes):
        repeat = "none" if repeat.lower() == "none" else repeat
        has_picker = _PICKER.fullmatch(repeat)
        cuts_itself = not has_picker and parse_method(repeat).without_its_cut().evicts
        if Plan.of(policy, budget, None).evicts and not cuts_itself:
            settings.append(Setting(policy, budget, repeat, mode, graphkv))
        else:
            uncut = PLAIN if cuts_itself else dataclasses.replace(mode, hold=False, renumber=False)
            settings.append(Setting(repeat=repeat, mode=uncut))
    return [setting for setting in dict.fromkeys(settings) if setting.plan]
