"""One reading of a prompt, from which any number of policies each take their own cut."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvsift.attention.params import AttentionParams
from kvsift.cache.packed import PackedKV
from kvsift.cache.sequence import Row
from kvsift.engine.prefill import Reading
from kvsift.engine.prefill_pass import PromptPass
from kvsift.engine.prompt import Prompt
from kvsift.eviction.evictor import Evictor, window_attention
from kvsift.eviction.policy import Policy
from kvsift.eviction.query_stats import Observed, Observer
from kvsift.eviction.scorer import Scorer
from kvsift.integrations.transformers.cache import Cache
from kvsift.models.capture import Activations, CaptureSpec
from kvsift.models.probe import LayerSpec
from kvsift.models.runner import ModelRunner

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Sharing:
    scorers: Sequence[Scorer]
    """All that will cut, so that what they need is observed."""
    wanted: CaptureSpec = dataclasses.field(default_factory=CaptureSpec)
    """All that any selector will ask to see."""
    on_host: bool = False
    """Keep each layer in host memory, but for the moments that it is worked on."""


class SharedPass(PromptPass):
    """Cuts nothing itself, and keeps what it observed."""

    def __init__(self, sharing: Sharing, shapes: list[LayerSpec]) -> None:
        super().__init__(None, Policy.of("full", 1), shapes)
        self._observer = Observer(
            max((scorer.window for scorer in sharing.scorers), default=0),
            {need for scorer in sharing.scorers for need in scorer.needs},
        )
        self._on_host = sharing.on_host
        self._homes: dict[int, torch.device] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        index, layers = self._layer, self.row.layers
        self._homes[index] = key.device
        if index < len(layers):
            layers[index], self.observed[index] = self._moved(index, key.device)
        output = super().__call__(query, key, value, rule)
        # The window is a view of all the queries, which would otherwise stay alive.
        self.observed[index] = {name: t.clone() for name, t in self.observed[index].items()}
        if self._on_host:
            layers[index], self.observed[index] = self._moved(index, HOST)
        return output

    def fork(self) -> "SharedPass":
        """Reading on replaces tensors and writes to none, so the two can share them."""
        twin = copy.copy(self)
        twin.row = Row([], 0, list(self.row.layers))
        twin.observed = [{n: t for n, t in own.items() if n != "replayed"} for own in self.observed]
        return twin

    def cut(self, prompts: Sequence[Prompt], policies: Sequence[Policy]) -> list[Row]:
        """Layer by layer, so that each moves once and policies share its window's attention."""
        cuts = [
            Evictor(Row(p.ids, len(p.ids), []), policy, self._shapes, forget=p.forget)
            for p, policy in zip(prompts, policies, strict=True)
        ]
        for index, device in self._homes.items():
            lanes, observed = self._moved(index, device)
            entries, rule = lanes.entries(), self._rules[index]
            attention = window_attention(observed, entries, rule)
            for cut in cuts:
                cut.row.layers.append(lanes)
                cut.settle(index, entries, rule, observed, attention)
        return [cut.row for cut in cuts]

    def _moved(self, index: int, device: torch.device) -> tuple[PackedKV, Observed]:
        observed = {name: part.to(device) for name, part in self.observed[index].items()}
        return self.row.layers[index].to(device), observed


class _Passed(NamedTuple):
    ids: list[int]
    visitor: SharedPass
    seen: Activations
    output: Any


class SharedReading(Reading):
    """Whatever begins with something that was looked at goes on from there."""

    _pass: SharedPass

    def __init__(
        self, seam: ModelRunner, device: torch.device, cache: Cache, sharing: Sharing
    ) -> None:
        super().__init__(seam, device, cache, lambda _: None)
        self._sharing = sharing
        self._looks: list[_Passed] = []
        self._latest: _Passed | None = None

    def prefill_start(
        self, ids: list[int], wanted: CaptureSpec, reuse: int = 0, last: bool = False
    ) -> Activations:
        known = self._longest_start_of(ids)
        if known is None or known.ids != ids:
            seen = super().prefill_start(ids, self._sharing.wanted)
            if known is not None:
                seen = known.seen.followed_by(seen, ids)
                # The shorter becomes a view of the longer, so that it takes no memory.
                known.visitor.row.layers = [
                    lanes.without_last(len(ids) - len(known.ids)) for lanes in self._pass.row.layers
                ]
            self._looks.append(known := _Passed(ids, self._pass, seen, self._output))
        return known.seen if wanted.attention else dataclasses.replace(known.seen, attention=None)

    def cut(self, prompts: Sequence[Prompt]) -> tuple[list[Row], Tensor]:
        """For prompts of the same ids: a row for each, and the [1, vocabulary] logits."""
        ids = prompts[0].ids
        if self._latest is None or self._latest.ids != ids:
            self._latest = self._longest_start_of(ids)  # This also frees the one before.
        if self._latest is None or self._latest.ids != ids:
            visitor = self._begin(prompts[0], None)
            output = self._run(visitor, ids[visitor.position :], 1, False)
            self._latest = _Passed(ids, visitor, Activations(0), output)
        visitor = self._latest.visitor
        policies = [self._cache._policy_for(prompt) for prompt in prompts]
        replays = any(policy.replays(len(ids), self._cache._token_bytes) for policy in policies)
        if replays and "replayed" not in visitor.observed[0]:
            self._replay(visitor, ids)
        return visitor.cut(prompts, policies), self._latest.output.logits[:, -1]

    def _longest_start_of(self, ids: list[int]) -> _Passed | None:
        starts = [known for known in self._looks if ids[: len(known.ids)] == known.ids]
        return max(starts, key=lambda known: len(known.ids), default=None)

    def _begin(self, prompt: Prompt, past: Row | None) -> SharedPass:
        known = self._longest_start_of(prompt.ids)
        return known.visitor.fork() if known else SharedPass(self._sharing, self._cache._shapes)
